"""Settles how a request's output is read and constrained: its thinking, its tool calls and its grammar."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from framework.contract.errors import InvalidRequestError
from framework.contract.requests import InferRequest, RequestConfig
from framework.contract.seeds import request_key
from framework.pipeline.constraints.compiler import Compiled, GrammarCompiler
from framework.pipeline.constraints.grammars import arguments_schema, constraint_name, must_call, whole_grammar
from framework.pipeline.constraints.guide import Guidance
from framework.pipeline.constraints.thought_tokens import ThoughtTokens
from framework.pipeline.output.message_reader import Reply
from framework.pipeline.output.response_template import Templated
from framework.pipeline.output.thinking import KNOWN_TAGS, Thinking
from framework.pipeline.prepare.effort import effort_for, effort_variables
from framework.pipeline.prepare.prompts import Encoded, PromptEncoder
from framework.pipeline.prepare.reply_format import ReplyFormat
from framework.pipeline.prepare.support import Support
from framework.pipeline.schemas.classes import schema_of
from framework.pipeline.tools.bundled import HERMES
from framework.pipeline.tools.calls import Calling
from framework.pipeline.tools.layouts import CallLayout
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


def _require_closing_tag(config: RequestConfig, budget: int, tokens: ThoughtTokens) -> None:
    if config.min_tokens > budget and not set(config.stop_token_ids).isdisjoint(tokens.ending):
        raise InvalidRequestError("thinking_token_budget writes one of stop_token_ids, which min_tokens rules out")


class ReplyPlan(NamedTuple):
    reply: Reply
    guidance: Guidance | None  # only for a backend that is steered
    inexact: list[str]  # the options that it only comes near


class ReplyPlanner:
    def __init__(
        self,
        tokenizer: Any,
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
        self._encoder = encoder
        self._format = ReplyFormat(tokenizer, encoder, vocabulary, eos_ids, tool_format)
        self._thought_tokens = functools.cache(lambda tags: ThoughtTokens(tags, vocabulary, eos_ids))

    def plan(self, request: InferRequest, config: RequestConfig, prompt: Encoded, starts_text: bool) -> ReplyPlan:
        reply = self._reply(request, config, prompt)
        holds_calls = self._holds_strict_calls(config, reply)
        near = self._shortfalls(request, reply, holds_calls)
        inexact = [self._support.comes_near(name, reason) for name, reason in near.items()]
        thinking = reply.thinking
        budget = config.thinking_token_budget if thinking else None
        if not self._steered or not (reply.constrained or holds_calls or budget is not None):
            return ReplyPlan(reply, None, inexact)
        grammar = None
        if reply.constrained:
            grammar, reply = self._grammar(request, config, reply, starts_text)
        elif holds_calls:
            grammar = self._compiler.check("strict", whole_grammar(request, config, reply, self._vocabulary.special_id))
            if thinking and not reply.channels:  # free text may begin with whatever gap the model likes
                thinking = dataclasses.replace(thinking, tags=self._format.written_tags._replace(gap=""))
        thought_tokens = self._thought_tokens(thinking.tags if thinking else KNOWN_TAGS[0])
        if budget is not None:
            _require_closing_tag(config, budget, thought_tokens)
        if thinking is not None:
            _ = thought_tokens.masks  # made once, and not on the engine's thread
        guidance = Guidance(
            vocabulary=self._vocabulary,
            eos_ids=self._eos_ids,
            grammar=grammar,
            thinking=thinking,
            thought_tokens=thought_tokens,
            budget=budget,
        )
        return ReplyPlan(reply, guidance, inexact)

    def _reply(self, request: InferRequest, config: RequestConfig, prompt: Encoded) -> Reply:
        constrained = check_constraint(request, config) is not None
        splits, calls = splits_reasoning(request, config), bool(request.tools) and request.tool_choice != "none"
        if not (splits or calls):
            return Reply(constrained=constrained)
        model = self._format
        thinking = self._thinking(request, config, prompt, constrained) if splits else None
        template = None if constrained or request.messages is None else model.template_for(calls=calls)
        calling = self._calling(request, config, prompt, is_templated=template is not None) if calls else None
        channels = model.channels if thinking or calls else None
        marks: list[str] = [thinking.tags.open, thinking.tags.close] if thinking else []
        marks += [*(channels.marks if channels else ()), *(template.marks if template else ())]
        if calling and calling.format:
            marks += [*calling.format.openers, *calling.format.marks]
        return Reply(
            thinking=thinking,
            calling=calling,
            channels=channels,
            templated=Templated(template, template.begun(prompt.text or ""), request.tools) if template else None,
            marks=model.mark_ids(tuple(marks)),
            constrained=constrained,
        )

    def _calling(self, request: InferRequest, config: RequestConfig, prompt: Encoded, is_templated: bool) -> Calling:
        named = request.tool_choice["function"]["name"] if isinstance(request.tool_choice, dict) else None
        functions = [tool["function"] for tool in request.tools if named in (None, tool["function"]["name"])]
        is_forced = must_call(request) or constraint_name(config) is not None
        has_own = self._format.template_reads_calls
        return Calling(
            format=None if is_templated and has_own else self._format.calls or (None if has_own else HERMES),
            names=frozenset(each["name"] for each in functions),
            schemas={each["name"]: arguments_schema(each) for each in functions},
            strict=frozenset(each["name"] for each in functions if is_forced or each.get("strict")),
            parallel=request.parallel_tool_calls and not named,
            key=request_key(config.seed or 0, prompt.ids),
        )

    def _holds_strict_calls(self, config: RequestConfig, reply: Reply) -> bool:
        """Whether a grammar holds the calls of strict tools in a reply that is otherwise free."""
        if reply.constrained or reply.calling is None or not reply.calling.strict:
            return False
        can_end = not (config.min_tokens or config.ignore_eos)
        return self._steered and can_end and isinstance(reply.calling.format, CallLayout) and not reply.templated

    def _shortfalls(self, request: InferRequest, reply: Reply, holds_calls: bool) -> dict[str, str]:
        """The options that are only come near, and why."""
        near = {}
        if reply.calling and reply.calling.format is HERMES and self._format.calls is None:
            near["tools"] = "the chat template shows no known format for calls, so Hermes's is used; set tool_format"
        if reply.calling and reply.calling.strict and not (reply.constrained or holds_calls):
            near["strict"] = "no grammar can hold this reply's calls, so one that does not fit is flagged as malformed"
        template = self._encoder.template_for(tools=bool(request.tools)) or ""
        effort = effort_for(request, template)
        if (effort != "none" or self._format.tags) and (shortfall := effort_variables(effort, template).shortfall):
            near["reasoning_effort"] = shortfall
        return near

    def _grammar(
        self, request: InferRequest, config: RequestConfig, reply: Reply, starts_text: bool
    ) -> tuple[Callable[[], Compiled], Reply]:
        schema = schema_of(config)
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

    def _require_tokens_for(self, text: str) -> None:
        for character in sorted(set(text)):
            if character.isascii() and not self._vocabulary.spell(character):
                raise InvalidRequestError(f"the constraint needs {character!r}, for which this model has no token")

    def _thinking(
        self, request: InferRequest, config: RequestConfig, prompt: Encoded, constrained: bool
    ) -> Thinking | None:
        known = self._format.tags
        tags = self._format.written_tags if constrained else known or KNOWN_TAGS[0]
        rendered = prompt.text if request.messages is not None else None
        text = (rendered or self._vocabulary.decode(prompt.ids, skip_special_tokens=False)).rstrip()
        own = text if request.messages is None else prompt.reply_start  # a chat's other messages may only mention a tag
        opened = own.rfind(tags.open) > own.rfind(tags.close) or (known not in KNOWN_TAGS and text.endswith(tags.open))
        begun = request.messages and request.continue_final_message and request.messages[-1]["content"]
        asked = bool(config.split_reasoning) or config.thinking_token_budget is not None
        expected = (known is not None or asked) and not (text.endswith(tags.close) or begun)
        return Thinking(tags, opened, expected) if opened or expected or not constrained else None
