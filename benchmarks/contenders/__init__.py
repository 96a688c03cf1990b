"""One module for each contender. Its `start(trial)` gives a function from task to answer."""
