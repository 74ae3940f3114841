"""Varying frames and photos for training."""
