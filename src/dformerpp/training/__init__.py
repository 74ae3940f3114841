"""One training loop, the objectives that it minimises, and recipes as data."""
