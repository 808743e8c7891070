"""Backends for replicas that start quickly, since they need no torch. The `model` is a folder that they share."""

import asyncio
import os
from pathlib import Path

from echo_engine import EchoEngine

from framework import Backend, Capabilities, EngineInfo, LoadError, hookimpl
from framework.backend import AsyncEngine, EngineOptions, LoopThread


class Speller:
    """Spells the prompt. At a `_` it waits for the file `go`; `?` is its process's id; and `!` ends its process."""

    running = 0

    def __init__(self, folder):
        self.folder = folder

    async def generate(self, generation, index):
        self.running += 1
        try:
            for letter in generation.request.source.messages[-1]["content"]:
                while letter == "_" and not (self.folder / "go").exists():
                    await asyncio.sleep(0.01)
                if letter == "!":
                    os._exit(1)
                generation.emit_text(index, str(os.getpid()) if letter == "?" else letter)
            generation.finish(index, "stop")
        finally:
            self.running -= 1


class SpellingEngine(AsyncEngine):
    def __init__(self, model, dtype="auto"):
        folder = Path(model)
        if (folder / "broken").exists():
            raise LoadError("the model is broken")
        if dtype == "auto":  # as if each replica had other hardware
            dtype = f"float{os.getpid()}"
        info = EngineInfo(backend="speller", version="1", model=model, dtype=dtype, max_model_len=0)
        super().__init__(LoopThread("speller"), Speller(folder), info, Capabilities.everything(), None, EngineOptions())
        (folder / f"{os.getpid()}.dtype").write_text(dtype)


@hookimpl
def register_backends(register):
    register(Backend(name="speller", engine=SpellingEngine))
    register(Backend(name="echo", engine=EchoEngine))
