"""A GGUF file as a model by itself: what transformers would have saved is worked out from its header."""
