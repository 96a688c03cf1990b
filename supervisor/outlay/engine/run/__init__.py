"""One run: plan, work, close, verify, and resume."""
