"""Requests to the model, and what comes back."""
