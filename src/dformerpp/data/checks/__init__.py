"""Finding what is wrong with a dataset's frames."""
