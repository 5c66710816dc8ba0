"""Tensors that stand for others, the tokens that a rank holds, and copies between host and device."""
