"""Model calls that an outside program makes, on the same meter as a worker's own."""
