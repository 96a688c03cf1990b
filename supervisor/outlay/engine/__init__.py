"""Drives one run. Everything that it knows comes from the run's events."""
