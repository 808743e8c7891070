"""The blocks that models are made of. Each owns its tensors' names, shapes and sharding, and declares its cache."""
