"""The worker loop, the tool contract, and the built-in tools."""
