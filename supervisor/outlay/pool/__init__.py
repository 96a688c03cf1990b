"""The processes, or tasks, in which workers' tools run, and the sharing of them."""
