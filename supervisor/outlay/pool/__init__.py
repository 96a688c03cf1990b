"""Where workers run, and the pool that shares them out."""
