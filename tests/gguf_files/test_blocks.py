"""Native's decoding of each type of block, beside the gguf package's."""

import gguf
import numpy as np
import pytest
import torch

from framework_native.models.formats.gguf_blocks import PACKED_TYPES, decode_blocks


@pytest.mark.parametrize("name", sorted(PACKED_TYPES))
@pytest.mark.parametrize("shape", [(37, 8), (1, 1)])
def test_any_bytes_decode_to_the_packages_values(name, shape):
    kind, (outputs, blocks) = gguf.GGMLQuantizationType[name], shape
    rows = np.random.default_rng(0).integers(0, 256, (outputs, blocks * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if name == "MXFP4":
        rows[:, ::17] = np.arange(outputs * blocks).reshape(shape) % 255  # the last exponent is no number
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(rows, kind))

    weight = decode_blocks(name, torch.from_numpy(rows))

    assert int(weight.codes.max()) < 2**weight.bits
    torch.testing.assert_close(weight.values(), expected, atol=0, rtol=0, equal_nan=True)
