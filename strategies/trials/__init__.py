"""Trials: small runs at start-up that show whether a split or a faster path keeps a model's result."""
