"""The operations that a model is made of: in plain torch, compiled for the CPU, and for the GPU."""
