"""What a server says that it runs."""

import logging
import re
from dataclasses import dataclass

logger = logging.getLogger("framework.remote")

OWN_KIND = "framework-infer"  # this project's server, as it names itself in /models


@dataclass(frozen=True, kw_only=True)
class Server:
    kind: str
    model: str  # its own name for the model
    checkpoint: str | None = None  # the hub id or folder that it loaded
    context: int = 0  # 0 where it does not say
    max_prompt_tokens: int = 0
    takes_images: bool = False
    deterministic: bool = False
    template_takes_tools: bool = True  # unless it says otherwise
    answers_in_ids: bool = True  # where its kind can
    version: str = "unknown"
    revision: str | None = None
    dtype: str | None = None

    def difference_from(self, other: "Server") -> str | None:
        """What would make an answer depend on which of the two gave it."""
        for name in ("kind", "model", "revision", "dtype", "context", "max_prompt_tokens", "deterministic"):
            if getattr(self, name) != getattr(other, name):
                return f"its {name} is {getattr(self, name)!r:.80}, not {getattr(other, name)!r:.80}"
        return None

    def name_for(self, asked: str) -> str:
        """What to report as the model. Many servers answer whatever name they are given, with the model they have."""
        if any(names_match(asked, name) for name in (self.model, self.checkpoint) if name):
            return asked
        logger.warning("%r was asked for, but the server runs %.200r", asked, self.model)
        return self.model


def names_match(asked: str, served: str) -> bool:
    """Whether a served name or path, such as `/models/Name-7B-f16.gguf`, can be the model `owner/Name-7B`."""
    stem = re.escape(asked.rstrip("/").rpartition("/")[2])
    return bool(re.search(rf"(^|/|--){stem}($|/|:|[-._].*gguf$)", served, re.IGNORECASE))
