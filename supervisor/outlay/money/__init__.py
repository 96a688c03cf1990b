"""Accounts, prices, and the rules that move budget about. Nothing here does I/O."""
