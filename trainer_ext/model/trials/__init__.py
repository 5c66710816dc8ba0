"""The small model and the tiny input that trials run on."""
