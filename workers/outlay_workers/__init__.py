"""What runs in a worker process: its loop, the tool contract, and the built-in tools."""
