"""One worker: its loop, its turn with the model, and its turn with the tools."""
