"""Which part of each parameter a rank holds, and how the parts' gradients are completed and clipped."""
