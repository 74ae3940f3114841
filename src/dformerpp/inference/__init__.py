"""From frames to labels. Evaluation goes through the same code."""
