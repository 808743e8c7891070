"""What the race needs from one engine at one set of settings."""

from typing import Protocol


class Runner(Protocol):
    def version(self) -> str: ...

    def generate(self, prompts: list[list[int]], output_tokens: int) -> tuple[float, list[int]]:
        """Returns the seconds taken and the length of each output, once the engine has stopped using the CPU."""

    def close(self) -> None: ...
