"""Settles how a request's output is read and constrained: its thinking, its tool calls and its grammar."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

from framework.contract.errors import InvalidRequestError
from framework.contract.requests import InferRequest, RequestConfig
from framework.contract.seeds import request_key
from framework.pipeline.constraints.compiler import Compiled, GrammarCompiler
from framework.pipeline.constraints.grammars import constraint_name, must_call, whole_grammar
from framework.pipeline.constraints.guide import Guidance
from framework.pipeline.constraints.schemas import schema_of
from framework.pipeline.constraints.thought_tokens import ThoughtTokens
from framework.pipeline.output.message_reader import Reply
from framework.pipeline.output.thinking import KNOWN_TAGS, Thinking
from framework.pipeline.prepare.prompts import Encoded, PromptEncoder
from framework.pipeline.prepare.support import Support
from framework.pipeline.tools.formats import Hermes, find_format
from framework.pipeline.tools.reader import Calling
from framework.pipeline.vocabulary import Vocabulary


def check_constraint(request: InferRequest, config: RequestConfig) -> str | None:
    """Returns the name of the option that constrains the output, if one does."""
    name = constraint_name(config)
    if must_call(request):
        if name is not None:
            raise InvalidRequestError(f"tool_choice leaves no answer for {name} to apply to")
        name = "tool_choice"
    elif name in ("regex", "grammar") and request.tools and request.tool_choice == "auto":
        raise InvalidRequestError(f"an answer to {name} could look like a call; with tools, use json_schema or choices")
    if name is not None and (config.min_tokens or config.ignore_eos):
        other = "min_tokens" if config.min_tokens else "ignore_eos"
        raise InvalidRequestError(f"{name} decides where the output ends, so it cannot go with {other}")
    if config.thinking_token_budget is not None and config.split_reasoning is False:
        raise InvalidRequestError("thinking_token_budget cannot go with split_reasoning=False")
    return name


def splits_reasoning(request: InferRequest, config: RequestConfig) -> bool:
    if config.split_reasoning is not None:
        return config.split_reasoning
    return request.messages is not None or config.thinking_token_budget is not None


def plain_reply(request: InferRequest, config: RequestConfig) -> Reply:
    """Where the server has the template, and reads the tool calls itself."""
    constrained = check_constraint(request, config) is not None
    thinks = splits_reasoning(request, config) and not constrained
    return Reply(thinking=Thinking(KNOWN_TAGS[0]) if thinks else None, constrained=constrained)


class ReplyPlan(NamedTuple):
    reply: Reply
    guidance: Guidance | None  # only for a backend that is steered
    inexact: list[str]  # the options that it only comes near


class ReplyPlanner:
    def __init__(
        self,
        encoder: PromptEncoder,
        vocabulary: Vocabulary,
        eos_ids: Collection[int],
        tool_format: str | None,
        support: Support,
        steered: bool,
    ) -> None:
        self._steered = steered
        self._vocabulary = vocabulary
        self._eos_ids = sorted(eos_ids)
        self._support = support
        self._compiler = GrammarCompiler(vocabulary, eos_ids)
        self._format = find_format(tool_format, encoder.template_for(tools=True) or "")
        template = encoder.template_for(tools=False) or ""
        self._tags = next(
            (tags for tags in KNOWN_TAGS if tags.close in template or vocabulary.is_added(tags.close)), None
        )
        self._thought_tokens = ThoughtTokens(self._tags or KNOWN_TAGS[0], vocabulary, eos_ids)

    def plan(self, request: InferRequest, config: RequestConfig, prompt: Encoded, starts_text: bool) -> ReplyPlan:
        reply, inexact = self._reply(request, config, prompt)
        budget = config.thinking_token_budget if reply.thinking else None
        if not self._steered or not (reply.constrained or budget is not None):
            return ReplyPlan(reply, None, inexact)
        grammar, reply = self._grammar(request, config, reply, starts_text) if reply.constrained else (None, reply)
        if budget is not None:
            self._require_closing_tag(config, budget)
        if reply.thinking is not None:
            _ = self._thought_tokens.masks  # made once, and not on the engine's thread
        guidance = Guidance(
            vocabulary=self._vocabulary,
            eos_ids=self._eos_ids,
            grammar=grammar,
            thinking=reply.thinking,
            thought_tokens=self._thought_tokens,
            budget=budget,
        )
        return ReplyPlan(reply, guidance, inexact)

    def _reply(self, request: InferRequest, config: RequestConfig, prompt: Encoded) -> tuple[Reply, list[str]]:
        constrained = check_constraint(request, config) is not None
        thinking = self._thinking(request, config, prompt, constrained) if splits_reasoning(request, config) else None
        marks: list[str] = [] if thinking is None else [thinking.tags.open, thinking.tags.close]
        calling, inexact = None, []
        if request.tools and request.tool_choice != "none":
            if self._format is None and not constrained:
                reason = "the chat template shows no known format for calls, so Hermes's is read; set tool_format"
                inexact.append(self._support.comes_near("tools", reason))
            named = [request.tool_choice] if isinstance(request.tool_choice, dict) else []
            calling = Calling(
                format=self._format or Hermes(),
                names=frozenset(tool["function"]["name"] for tool in named or request.tools),
                parallel=request.parallel_tool_calls and not named,
                key=request_key(config.seed or 0, prompt.ids),
            )
            marks += [*calling.format.openers, *calling.format.marks]
        ids = frozenset(token for mark in marks if (token := self._vocabulary.special_id(mark)) is not None)
        return Reply(thinking=thinking, calling=calling, marks=ids, constrained=constrained), inexact

    def _grammar(
        self, request: InferRequest, config: RequestConfig, reply: Reply, starts_text: bool
    ) -> tuple[Callable[[], Compiled], Reply]:
        schema = schema_of(config)
        if isinstance(config.json_schema, type):  # so that pydantic builds it only once
            config = config.model_copy(update={"json_schema": schema})
        is_object = (schema or {}).get("type") == "object"
        self._require_tokens_for("".join(config.choices or ()) + "{}" * is_object)
        name, vocabulary = constraint_name(config) or "tool_choice", self._vocabulary
        grammar = self._compiler.check(name, whole_grammar(request, config, reply, vocabulary.special_id))
        # Such a model starts a text with a hidden space. Denied that, it could only spell its answer out.
        wants_space = starts_text and reply.thinking is None and vocabulary.hides_first_space
        if wants_space and not grammar().matcher.deep_copy().validate_tokens(vocabulary.spell(" ")):
            reply = dataclasses.replace(reply, spaced=True)
            grammar = self._compiler.check(name, whole_grammar(request, config, reply, vocabulary.special_id))
        return grammar, reply

    def _require_closing_tag(self, config: RequestConfig, budget: int) -> None:
        if config.min_tokens > budget and not set(config.stop_token_ids).isdisjoint(self._thought_tokens.ending):
            raise InvalidRequestError("thinking_token_budget writes one of stop_token_ids, which min_tokens rules out")

    def _require_tokens_for(self, text: str) -> None:
        for character in sorted(set(text)):
            if character.isascii() and not self._vocabulary.spell(character):
                raise InvalidRequestError(f"the constraint needs {character!r}, for which this model has no token")

    def _thinking(
        self, request: InferRequest, config: RequestConfig, prompt: Encoded, constrained: bool
    ) -> Thinking | None:
        tags = self._tags or KNOWN_TAGS[0]
        rendered = prompt.text if request.messages is not None else None
        text = (rendered or self._vocabulary.decode(prompt.ids, skip_special_tokens=False)).rstrip()
        begun = request.messages[-1]["content"] if request.messages and request.continue_final_message else ""
        own = text if request.messages is None else str(begun)  # a chat's other messages may only mention a tag
        opened = text.endswith(tags.open) or own.rfind(tags.open) > own.rfind(tags.close)
        asked = bool(config.split_reasoning) or config.thinking_token_budget is not None
        expected = (self._tags is not None or asked) and not (text.endswith(tags.close) or begun)
        return Thinking(tags, opened, expected) if opened or expected or not constrained else None
