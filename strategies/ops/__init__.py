"""Autograd functions and kernels on local tensors: matrix products, attention and cross-entropy."""
