"""Constraints, forced calls and thinking budgets for any engine that takes ids and can constrain an answer."""

from collections.abc import AsyncGenerator

from framework import Capabilities, UnsupportedError
from framework.backend import PreparedRequest, Vocabulary
from framework_remote.constraints import must_call, with_bare_calls
from framework_remote.dialect import Call, Piece
from framework_remote.stages import Ask, has_stages, in_stages, require_stageable
from framework_remote.verifying import require_enforceable, verified


def steerable(request: PreparedRequest, capabilities: Capabilities) -> PreparedRequest:
    """The request as `steered` takes it, or a refusal."""
    if has_stages(request):
        require_stageable(request)
    if not request.reply.constrained:
        return request
    require_enforceable(request)
    if request.reply.calling is not None:
        if not must_call(request.source):
            raise UnsupportedError("this backend cannot choose between a tool call and a constrained answer")
        as_sent = request.config.model_copy(update={"json_schema": {}, "logprobs": True})
        masks_logprobs = any(each.option == "logprobs" and each.applies(as_sent) for each in capabilities.caveats)
        if masks_logprobs and (request.config.logprobs or request.config.best_of):
            raise UnsupportedError("this backend has no raw logprobs for a forced tool call")
    return with_bare_calls(request)


def steered(ask: Ask, call: Call, vocabulary: Vocabulary | None) -> AsyncGenerator[Piece]:
    def held_to_constraint(each: Call) -> AsyncGenerator[Piece]:
        return ask(each) if each.constraint is None else verified(ask(each), each, vocabulary)

    if vocabulary is not None and has_stages(call.request):
        return in_stages(held_to_constraint, call, vocabulary)
    return held_to_constraint(call)
