"""Finds how to split a model that has no tensor plan, by recording one forward and replaying it."""
