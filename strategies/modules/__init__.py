"""Finding one's way in a user's model, and changing it: its layers, our patches and our hooks."""
