"""Constraints, forced calls and thinking budgets for any engine that takes ids and can constrain an answer."""

from collections.abc import AsyncGenerator

from framework import Capabilities, UnsupportedError
from framework.backend import PreparedRequest, Vocabulary
from framework_remote.relay.constraints import must_call, with_bare_calls
from framework_remote.relay.thinking import Generate, has_thinking_phase, in_two_phases, require_two_phases
from framework_remote.relay.types import ChildRequest, OutputDelta
from framework_remote.relay.validation import require_enforceable, validated


def adapt_request(
    request: PreparedRequest, capabilities: Capabilities, *, needs_properties: bool = False
) -> PreparedRequest:
    """The request as `structured` takes it, or a refusal. `needs_properties` is of any schema that the engine gets."""
    if has_thinking_phase(request):
        require_two_phases(request)
    if not request.reply.constrained:
        return request
    if request.reply.calling is not None:
        if not must_call(request.source):
            raise UnsupportedError("this backend cannot choose between a tool call and a constrained answer")
        as_sent = request.config.model_copy(update={"json_schema": {}, "logprobs": True})
        masks_logprobs = any(each.option == "logprobs" and each.applies(as_sent) for each in capabilities.caveats)
        if masks_logprobs and (request.config.logprobs or request.config.best_of):
            raise UnsupportedError("this backend has no raw logprobs for a forced tool call")
    request = with_bare_calls(request, needs_properties=needs_properties)
    require_enforceable(request)
    return request


def structured(ask: Generate, child: ChildRequest, vocabulary: Vocabulary | None) -> AsyncGenerator[OutputDelta]:
    def held_to_constraint(each: ChildRequest) -> AsyncGenerator[OutputDelta]:
        return ask(each) if each.constraint is None else validated(ask(each), each, vocabulary)

    if vocabulary is not None and has_thinking_phase(child.request):
        return in_two_phases(held_to_constraint, child, vocabulary)
    return held_to_constraint(child)
