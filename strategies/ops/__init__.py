"""What runs on every layout: products, weight gradients, and the head with its loss."""
