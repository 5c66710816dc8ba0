"""Chooses the strategies for a transformers model and a layout, and refuses what cannot work."""
