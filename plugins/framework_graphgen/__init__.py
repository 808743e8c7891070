"""GraphGen's LLM wrapper interface on any backend. It needs no GraphGen install."""

from framework_graphgen.tokens import Token
from framework_graphgen.wrapper import FrameworkWrapper

__all__ = ["FrameworkWrapper", "Token"]
