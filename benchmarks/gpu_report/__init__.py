"""Checks kernels and results on a GPU, and then measures speed and memory. It takes ten minutes on one H100.

It needs no network, and installs nothing. With several GPUs it also measures the split layouts.
"""
