"""What a family's description is built from."""

from framework_native.models.architecture import Architecture, Experts
from framework_native.models.rotary import rotary_decoder
from framework_native.models.settings import Settings

__all__ = ["Architecture", "Experts", "Settings", "rotary_decoder"]
