"""Checks a layout before a real run: on a small model against one process, or as a dry run at full size."""
