"""Keeps tensors in host memory while the device doesn't need them."""
