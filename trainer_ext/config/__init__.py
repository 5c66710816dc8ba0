"""The layout's options, and the arguments that it rules out."""
