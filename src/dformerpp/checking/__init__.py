"""Looking over a dataset before time is spent on it."""
