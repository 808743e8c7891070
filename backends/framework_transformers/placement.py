"""Where a transformers model's weights go: on one device, or spread by a `device_map`."""

import importlib.util
from typing import Any, Literal, TypeAlias

import torch

from framework import InvalidRequestError, UnsupportedError
from framework.backend import one_line

DeviceMap: TypeAlias = Literal["auto", "balanced", "balanced_low_0", "sequential"] | dict[str, int | str]


def choose_device(name: str, device_map: DeviceMap | None) -> torch.device:
    """With a map, the kind of device that computes."""
    if device_map is not None:
        if name != "auto":
            raise InvalidRequestError("give device or device_map, not both")
        if not importlib.util.find_spec("accelerate"):
            raise UnsupportedError("device_map needs pip install accelerate")
    if isinstance(device_map, dict):
        places = [f"cuda:{each}" if isinstance(each, int) else each for each in device_map.values() if each != "disk"]
        devices = [choose_device(each, None) for each in dict.fromkeys(places)]
        return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # torch raises several kinds, AssertionError among them
        raise InvalidRequestError(f"device {name!r} cannot be used: {one_line(error)}") from None


def input_device(model: Any) -> torch.device:
    """Offloaded weights are on the meta device, and their modules move the inputs themselves."""
    device: torch.device = model.device
    return torch.device("cpu") if device.type == "meta" else device
