"""Refuses what would take one rank's part of a model for all of it."""
