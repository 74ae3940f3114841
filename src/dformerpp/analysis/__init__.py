"""Cost, speed, and the paper's diagnostics."""
