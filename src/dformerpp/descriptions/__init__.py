"""Plain values that describe a model. Weights store them, and reading them needs no PyTorch."""
