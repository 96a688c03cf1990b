"""Serves the Messages API to outside programs."""
