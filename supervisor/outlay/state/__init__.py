"""What is known of a run: a fold over its events. Nothing here does I/O."""
