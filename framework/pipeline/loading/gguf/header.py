"""The metadata and the list of tensors of a GGUF file or its splits, checked before any tensor is read."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from framework.contract.errors import one_line
from framework.pipeline.loading.gguf.tensor import GgufTensor

_ARRAY, _STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING
_LENGTH = struct.Struct("<Q")
_LONGEST = 1 << 26  # array or string: more than any vocabulary, or a whole tokenizer.json
_OTHER_STARTS = {
    b"vers": "is a Git LFS pointer, and not the file itself; run git lfs pull",
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "is in the GGML format that came before GGUF; convert it again"),
    b"": "is empty",
}


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(paths: Sequence[Path]) -> Header:
    """Raises ValueError with what is wrong."""
    splits = [_read_file(path) for path in paths]
    metadata, tensors = splits[0].metadata, dict[str, GgufTensor]()
    for number, (path, split) in enumerate(zip(paths, splits, strict=True)):
        own, count = split.metadata.get("split.no", 0), split.metadata.get("split.count") or 1
        if (own, count) != (number, len(paths)):
            raise ValueError(f"{path.name} is split {own + 1} of {count}, and must be named so, beside the others")
        tensors |= split.tensors
    total = sum(len(split.tensors) for split in splits)
    if {len(tensors), *(split.metadata.get("split.tensors.count", total) for split in splits)} != {total}:
        raise ValueError("its splits are not all of one model")
    return Header(metadata, tensors)


def _read_file(path: Path) -> Header:
    with path.open("rb") as file:
        if (start := file.read(4)) != b"GGUF":
            raise ValueError(f"{path.name} {_OTHER_STARTS.get(start, 'is not a GGUF file')}")
    try:
        reader = _Reader(path)
        metadata = {name: _value(field) for name, field in reader.fields.items()}
    except (EOFError, struct.error) as error:
        raise ValueError(f"{path.name} is cut short or damaged; download or copy it again") from error
    except (ValueError, KeyError, OverflowError) as error:
        raise ValueError(f"{path.name} is damaged, or too new for the gguf package ({one_line(error)})") from error
    tensors = {
        each.name: GgufTensor(path, each.data_offset, each.n_bytes, each.tensor_type.name, _shape(each.shape))
        for each in reader.tensors
    }
    # llama.cpp too takes only tensors that follow one another, which catches a damaged type, shape or offset.
    end, alignment = int(reader.data_offset), int(reader.alignment)
    for name, tensor in tensors.items():
        if tensor.offset != end or not tensor.size:
            raise ValueError(f"{path.name} is damaged: its tensor {name} is not where the others leave room for it")
        end += tensor.size + -tensor.size % alignment
    return Header(metadata, tensors)


def _value(field: gguf.ReaderField) -> Any:
    """A float32 becomes the shortest decimal that rounds to it, which is what the original config held."""
    is_float32 = field.types == [gguf.GGUFValueType.FLOAT32]
    return float(str(np.float32(field.contents()))) if is_float32 else field.contents()


def _shape(dimensions: Any) -> tuple[int, ...]:
    return tuple(reversed(dimensions.tolist()))


class _Reader(gguf.GGUFReader):
    """The package's own reads past a file's end without a word, and takes many seconds over a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_str(self, offset: int) -> Any:
        self._length(offset)
        return super()._get_str(offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0]), self._length(orig_offs + 4)
        end, parts = orig_offs + 12, []
        if kind == _STRING:
            data = self.data.data
            for _ in range(count):
                start = end + 8
                end = start + _LENGTH.unpack_from(data, end)[0]
                parts.append(data[start:end])
        else:
            parts.append(self._get(end, self.gguf_scalar_to_np[kind], count))
            end += parts[0].nbytes
        return end - orig_offs, parts, [*range(len(parts))], [_ARRAY, kind]

    def _length(self, offset: int) -> int:
        if (length := int(self._get(offset, np.uint64)[0])) > _LONGEST:
            raise EOFError
        return length
