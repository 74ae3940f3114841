"""Trained weights: our folder format, the authors' checkpoint files, and finding either by name."""
