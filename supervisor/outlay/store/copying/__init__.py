"""Copies a journal in SQLite into one in Postgres, which may be in use and have others in it.

The target notes what it has had, so a second copy adds only what is new.
"""
