"""Launching, process groups, the watchdog and RNG state."""
