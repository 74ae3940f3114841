"""The only part of inference that needs PyTorch."""
