"""`Trainer`'s steps, data, callbacks and optimizer on a layout."""
