"""The GPU benchmark. It needs no network: the models have random weights."""
