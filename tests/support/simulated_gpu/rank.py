"""A tensor-parallel rank on a simulated GPU, with gloo for NCCL."""

import runpy

import torch

import simulated_gpu

join_group = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, **rest: join_group({"nccl": "gloo"}[backend], **rest)
torch.cuda.set_device = lambda index: None

with simulated_gpu.installed():
    runpy.run_module("framework_native.parallel.worker", run_name="__main__")
