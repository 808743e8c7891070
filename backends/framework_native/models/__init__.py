"""The decoder, and how each family's checkpoints map onto it."""
