"""Repairs Triton's interpreter where it differs from a GPU, and makes it check every address."""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.language.semantic import TritonSemantic
from triton.runtime import driver, interpreter


def _widened(handle):
    """The interpreter holds bfloat16 as integers, and would multiply those."""
    is_bfloat16 = handle.dtype.scalar == tl.bfloat16
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else handle.data


def _dot(builder, left, right, sums, *settings):
    """Like a tensor core, it rounds after each 16 inputs, and not by where a row lies, as NumPy's float32 would."""
    rows, columns = _widened(left).astype(np.float64), _widened(right).astype(np.float64)
    total = sums.data
    for first in range(0, len(columns), 16):
        total = (total + rows[:, first : first + 16] @ columns[first : first + 16]).astype(sums.data.dtype)
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel())


def _hasten(patch):
    """Most of the interpreter's time goes to building the same types again, and to a check whose result it drops."""
    numpy_type, new_tensor = interpreter._get_np_dtype, tl.tensor.__init__
    numpy_types, block_types, fields = {}, {}, {}

    def known_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    def known_block_type(element, shape):
        if (key := (element.name, *shape)) not in block_types:
            block_types[key] = tl.block_type(element, shape)
        return block_types[key]

    def known_tensor(self, handle, type):
        if type.name not in fields:
            new_tensor(self, handle, type)
            fields[type.name] = dict(vars(self), handle=None)
        vars(self).update(fields[type.name], handle=handle)

    patch.setattr(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
    patch.setattr(interpreter, "_get_np_dtype", known_numpy_type)
    patch.setattr(interpreter.InterpreterBuilder, "get_block_ty", lambda _, *block: known_block_type(*block))
    patch.setattr(tl.block_type, "with_element_ty", lambda self, element: known_block_type(element, self.shape))
    patch.setattr(tl.tensor, "__init__", known_tensor)


def install(patch, cuda):
    _hasten(patch)
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    cast, launch, patch_tensor = builder.cast_impl, executor.__call__, interpreter._patch_lang_tensor
    patch_language, patched_modules, extents = interpreter._patch_lang, set(), []

    def patch_language_once(function):  # it would for every call within a kernel, which doubles the time
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def cast_to_nearest(self, source, kind):  # it truncates to bfloat16
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16).numpy()
            return interpreter.TensorHandle(rounded, tl.bfloat16)
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle(_widened(source), tl.float32)
        return cast(self, source, kind)

    def with_index(tensor, scope):  # NumPy 2.4 refuses its int() of a loop's loaded bound
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def checked(access, mask_place):
        def call(self, *arguments):
            pointers, mask = arguments[0].data, np.asarray(arguments[mask_place].data, dtype=bool)
            if isinstance(arguments[mask_place], interpreter.TensorHandle):  # a scalar comparison spreads as integers
                arguments[mask_place].data = mask
            addresses = pointers[np.broadcast_to(mask, pointers.shape)]
            if addresses.size:
                lowest, highest = int(addresses.min()), int(addresses.max())
                assert any(start <= lowest and highest < end for start, end in extents), "outside every argument"
            return access(self, *arguments)

        return call

    def run(self, *arguments, **keywords):
        patched_modules.clear()
        cuda.counts[self.fn.__name__] += 1
        extents[:] = [_extent(each) for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
        with np.errstate(all="ignore"):
            launch(self, *arguments, **keywords)

    patch.setattr(driver, "_active", SimpleNamespace(get_current_target=lambda: None))
    patch.setattr(builder, "create_dot", _dot)
    patch.setattr(builder, "cast_impl", cast_to_nearest)
    patch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 1))
    patch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 2))
    patch.setattr(interpreter, "_patch_lang_tensor", with_index)
    patch.setattr(interpreter, "_patch_lang", patch_language_once)
    patch.setattr(executor, "__call__", cuda.recorded(run))
    patch.setattr(executor, "_init_args_hst", lambda self, arguments, keywords: (arguments, keywords))
    patch.setattr(executor, "_restore_args_dev", lambda *arguments: None)
