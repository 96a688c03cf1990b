"""Runs commands that a model may have written, with only what they need let in."""
