"""The rules that a worker's tool calls must pass. Nothing here does I/O."""
