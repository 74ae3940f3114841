"""The kernels for CUDA."""
