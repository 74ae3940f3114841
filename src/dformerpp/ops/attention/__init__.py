"""Depth-guided attention: its maths in plain PyTorch, and the choice of a kernel in its place."""
