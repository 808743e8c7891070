"""Finds the processes of this process's tensor-parallel engines."""

import contextlib

import psutil


def rank_processes():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if any("framework-ranks-" in argument for argument in child.cmdline()):
                found.append(child)
    return sorted(found, key=lambda child: int(child.cmdline()[-5]))
