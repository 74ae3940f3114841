"""Depth from colour."""
