"""Runs the trainer's steps, evaluation and generation through a pipeline's stages."""
