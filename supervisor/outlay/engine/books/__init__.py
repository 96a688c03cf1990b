"""A run's books: the meter, the treasury, the recorder and the clock."""
