"""Runs a user's optimizer on a rank's part of the weights, on the device or offloaded."""
