"""Generation for trainers that make their own batches, by an engine that holds the whole model."""
