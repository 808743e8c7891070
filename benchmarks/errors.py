"""The failures that the commands report in one line."""


class BenchmarkError(Exception):
    """A measurement could not be made, or cannot be trusted."""


class NotInstalledError(BenchmarkError):
    """A peer, or its copy of the model, is absent."""
