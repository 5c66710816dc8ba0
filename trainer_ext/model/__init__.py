"""Planning a layout for a model, applying it, and running the result."""
