"""Which tokens run in each step, and which blocks hold them. No tensors."""
