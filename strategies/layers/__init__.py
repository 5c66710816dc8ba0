"""What takes the place of a module's `forward` on every layout: linear layers, the head, norms and DoRA."""
