"""The quantised formats of safetensors checkpoints. Each turns saved tensors into entries of the same model."""
