"""A GGUF file's tensors as entries."""

import functools
import logging
import math
from dataclasses import replace

from framework.backend import GgufTensor, GgufWeights
from framework_native.kernels.quantised import QuantisedWeight
from framework_native.models.architecture import Architecture
from framework_native.models.entry import Entry
from framework_native.models.formats.gguf_blocks import PACKED_TYPES, decode_blocks
from framework_native.models.weights import Weights

logger = logging.getLogger("framework.native")


def gguf_weights(name: str, stored: GgufWeights, architecture: Architecture) -> Weights:
    if rare := sorted({each.type for each in stored.tensors.values() if each.is_quantised} - PACKED_TYPES):
        logger.warning("the %s tensors of %s are widened to float32, and take more memory", ", ".join(rare), name)
    entries = (_entry(key, tensor) for key, tensor in stored.tensors.items())
    return Weights(name, entries, architecture, stored.quantization)


def _entry(key: str, tensor: GgufTensor) -> Entry:
    if tensor.type not in PACKED_TYPES or len(tensor.shape) != 2 or tensor.restore:
        return Entry(tensor.values, key, tensor.dtype, tensor.shape)
    reader, bits = functools.partial(_read_packed, tensor), 8 * tensor.size / math.prod(tensor.stored_shape)
    return Entry(reader, key, tensor.dtype, tensor.shape, stored_bits=bits, transposed=tensor.transposed)


def _read_packed(tensor: GgufTensor) -> QuantisedWeight:
    weight = decode_blocks(tensor.type, tensor.blocks())
    return weight if tensor.columns is None else replace(weight, order=tensor.columns.argsort())
