"""What the file tools, the sandbox and snapshots must all agree on about a workspace."""
