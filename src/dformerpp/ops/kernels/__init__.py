"""Fused forms of depth-guided attention, in one folder for each back end."""
