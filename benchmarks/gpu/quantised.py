"""Checks and times one matmul in each quantised format, beside the same weights in bfloat16."""

import argparse
import functools
import sys
from collections.abc import Sequence

import torch

from benchmarks.gpu.quantised_forms import FORMS, random_weight
from framework_native.kernels.cuda.gpu import Gpu
from framework_native.kernels.cuda.matmul_choice import Matmuls
from framework_native.kernels.cuda.tuning import tune
from framework_native.kernels.cuda.weights import CudaKernels
from framework_native.kernels.weights import Weight

SHAPE = 14_336, 4096  # Llama-3-8B's up projection
ROW_COUNTS = (1, 16, 256)


def compare(gpu: Gpu, form: str, shape: tuple[int, int], counts: Sequence[int]) -> bool:
    """Prints a line, and returns whether the results are right and repeat."""
    weight, kernels = random_weight(form, *shape), CudaKernels(gpu.device, torch.bfloat16)
    matrices = kernels.matrix([weight]), kernels.matrix([Weight.of(weight.values())])
    rows = torch.randn(max(counts), shape[1], generator=torch.Generator().manual_seed(0)).to(gpu.device, torch.bfloat16)
    matmuls = Matmuls(may_use_cublas=False)

    def run(count: int) -> list[torch.Tensor]:
        return [matmuls.linear(rows[:count], matrix, in_float32=True) for matrix in matrices]

    def microseconds(count: int) -> str:
        works = [functools.partial(matmuls.linear, rows[:count], matrix, in_float32=True) for matrix in matrices]
        return "/".join(f"{1000 * gpu.milliseconds(work):.0f}" for work in works)

    tune(gpu, matmuls, functools.partial(run, 1), max(counts))
    found, expected = run(max(counts))
    is_right = torch.allclose(found, expected, atol=1e-2, rtol=0)  # an activation order changes the order of a sum
    repeats = all(torch.equal(run(count)[0], found[:count]) for count in counts)
    verdicts = "".join(f"{'yes' if holds else 'NO':>11}" for holds in (is_right, repeats))
    print(f"{form:14}{verdicts}{''.join(f'{microseconds(count):>12}' for count in counts)}", flush=True)
    return is_right and repeats


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.gpu.quantised", description=__doc__).parse_args()
    print(f"A matrix of {SHAPE[0]} by {SHAPE[1]}. Microseconds, packed/bfloat16, by the number of rows.")
    print(f"{'':14}{'right':>11}{'same bits':>11}{''.join(f'{count:>12}' for count in ROW_COUNTS)}")
    gpu = Gpu(0)
    with gpu.active():
        failed = [form for form in FORMS if not compare(gpu, form, SHAPE, ROW_COUNTS)]
    if failed:
        sys.exit(f"error: these formats' results on this GPU are not what they should be: {', '.join(failed)}")


if __name__ == "__main__":
    main()
