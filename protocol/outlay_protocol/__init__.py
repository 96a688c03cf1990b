"""What a supervisor and the processes that run its tools say to each other, and how it travels."""
