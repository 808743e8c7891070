"""What a job needs to know of how an engine prepares requests. A bare engine prepares its own."""

from dataclasses import dataclass
from typing import Self

from framework.contract.requests import RequestConfig
from framework.runtime.bare import BareEngine
from framework.runtime.engine import InferEngine
from framework.runtime.fingerprint import digest


@dataclass(frozen=True, kw_only=True)
class EngineFacts:
    config: RequestConfig  # with the checkpoint's defaults, where they are known
    resolves_defaults: bool = False
    model: str | None = None
    context: int | None = None
    chat_template: str | None = None
    takes_chats: bool = True
    takes_seeds: bool = True
    takes_extra_body: bool = False

    @property
    def template_digest(self) -> str | None:
        return self.chat_template and digest(self.chat_template)

    @classmethod
    def of(cls, engine: InferEngine, config: RequestConfig) -> Self:
        """Raises if the engine would refuse `config` whatever the prompt."""
        if isinstance(engine, BareEngine):
            return cls(config=config)
        preparer = engine.preparer
        probe = preparer.prepare("Hi", config.model_copy(update={"prompt_logprobs_start": 0})).config
        by_prompt = ("max_tokens", "min_tokens", "prompt_logprobs_start")
        return cls(
            config=probe.model_copy(update={name: getattr(config, name) for name in by_prompt}),
            resolves_defaults=preparer.text is not None,
            model=engine.info.model,
            context=engine.info.max_model_len or None,
            chat_template=preparer.chat_template,
            takes_chats=preparer.chat_template is not None or preparer.text is None,
            takes_seeds=probe.seed is not None,
            takes_extra_body=engine.capabilities.honours("extra_body"),
        )
