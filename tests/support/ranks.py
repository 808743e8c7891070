"""Finds the processes of this process's tensor-parallel engines."""

import contextlib

import psutil


def rank_processes():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            command = child.cmdline()  # read once, since a rank may be dying
            if any("framework-ranks-" in argument for argument in command):
                found.append((int(command[-5]), child))
    return [child for _, child in sorted(found, key=lambda each: each[0])]
