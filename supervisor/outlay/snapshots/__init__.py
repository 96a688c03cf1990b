"""The workspace's history: what a run changed, shown as a patch or put back."""
