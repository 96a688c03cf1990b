"""Copies a journal in SQLite into one in Postgres, which may be in use and have others in it.

The target notes what it has had from each source, so a second copy adds only what is new. A source
has no name that lasts, so it is known again by any of its runs.
"""
