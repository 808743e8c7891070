"""Facts about the GPU that belong beside every figure."""

import torch


def describe_gpu(device: str) -> tuple[str, float | None]:
    """Its name, and its rated bytes a second: two transfers a clock, over the whole bus."""
    if device == "cpu":
        return "no GPU", None
    gpu = torch.cuda.get_device_properties(0)
    return gpu.name, 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
