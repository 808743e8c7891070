"""Tools: how they are described, and how a model's calls to them are read."""
