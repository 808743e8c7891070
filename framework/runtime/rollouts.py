"""A conversation of several turns that stays in token ids, as the model read and wrote them."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.image_parts import IMAGE_PART, with_image_parts
from framework.contract.requests import InferRequest, RequestLike
from framework.contract.responses import ChatCompletionResponse
from framework.pipeline.prepare.preparer import TokenPreparer
from framework.runtime.engine import InferEngine


class Rollout:
    """Earlier turns are never tokenised again, so they keep the model's own ids, and all of its thinking.

    `mask` is 1 where the model wrote the token. The other lists are as long, and have None elsewhere, or where the
    response did not have the value.
    """

    def __init__(self, engine: InferEngine, request: RequestLike) -> None:
        if not isinstance(engine.preparer, TokenPreparer) or engine.preparer.text.encoder_decoder:
            raise UnsupportedError("a rollout needs a decoder-only model, on an engine that has its tokenizer")
        self._preparer = engine.preparer
        self._request = first = self._preparer.encoder.to_request(request)
        self.token_ids: list[int] = []
        self.mask: list[int] = []
        self.logprobs: list[float | None] = []
        self.weight_versions: list[int | None] = []
        self.sampling_mask: list[list[int] | None] = []
        self.messages = _with_places(first)  # empty after a raw prompt
        self._extend(self._preparer.encoder.encode(first, self._preparer.text.context).ids)
        self._awaits_reply = True
        self._has_replied = False

    @property
    def request(self) -> InferRequest:
        """For the model's next turn."""
        self._require_turn(of_model=True)
        if not self._has_replied:
            return InferRequest.snapshot(self._request)
        if not self.messages:
            return self._changed(prompt=None, prompt_token_ids=[*self.token_ids])
        return self._changed(messages=[*self.messages], rendered_token_ids=[*self.token_ids])

    def add(self, response: ChatCompletionResponse, choice: int = 0) -> None:
        """Takes one choice of the response to `request`."""
        self._require_turn(of_model=True)
        if not 0 <= choice < len(response.choices):
            raise InvalidRequestError(f"the response has {len(response.choices)} choices, and none numbered {choice}")
        chosen = response.choices[choice]
        if chosen.token_ids is None:
            raise UnsupportedError("a rollout needs a backend that answers in token ids")
        if response.prompt_token_ids != self.token_ids:
            raise InvalidRequestError("the response is to another prompt than this rollout's request")
        count = len(chosen.token_ids)
        version = response.weight_version if isinstance(response.weight_version, int) else None
        if self.messages:
            (message,) = _with_places(InferRequest([chosen.message]))
            if self._request.continue_final_message and not self._has_replied:
                message["content"] = self.messages.pop()["content"] + message["content"]
            self.messages.append(message)
        self.token_ids += chosen.token_ids
        self.mask += [1] * count
        self.logprobs += [each.logprob for each in chosen.logprobs.content] if chosen.logprobs else [None] * count
        self.weight_versions += chosen.weight_versions or [version] * count
        self.sampling_mask += chosen.sampling_mask or [None] * count
        self._awaits_reply, self._has_replied = False, True

    def append(self, turns: str | Mapping[str, Any] | Sequence[Any]) -> None:
        """Takes all that comes before the model's next turn: messages, such as tools' results, or a user's text.

        After a raw prompt it takes raw text or ids.
        """
        self._require_turn(of_model=False)
        encoder = self._preparer.encoder
        if not self.messages:
            given = encoder.encode_sequel(turns) if isinstance(turns, str) else turns
            ids = InferRequest(prompt_token_ids=given).prompt_token_ids or []
            self._preparer.check_ids("the appended ids", ids)
        else:
            turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
            # Images go with a user's message, and these may all be a tool's.
            new = InferRequest([{"role": "user", "content": ""}, *([turns] if isinstance(turns, Mapping) else turns)])
            if not (added := _with_places(new)[1:]):
                raise InvalidRequestError("there are no messages to append")
            whole = self._changed(messages=self.messages + added, images=self._request.images + new.images)
            ids = encoder.encode_turns(whole, len(added), new.images, self.token_ids[-1], self._preparer.eos_ids)
            self._request, self.messages = whole, self.messages + added
        self._extend(ids)
        self._awaits_reply = True

    def _changed(self, **fields: Any) -> InferRequest:
        later = {"continue_final_message": False, "rendered_token_ids": None}
        return self._request.model_copy(update=later | fields)

    def _extend(self, ids: Sequence[int]) -> None:
        self.token_ids += ids
        self.mask += [0] * len(ids)
        for values in (self.logprobs, self.weight_versions, self.sampling_mask):
            values.extend([None] * len(ids))

    def _require_turn(self, *, of_model: bool) -> None:
        if of_model and not self._awaits_reply:
            raise InvalidRequestError("the model has just replied; append() what follows first")
        if self._awaits_reply and not of_model:
            raise InvalidRequestError(
                "it is the model's turn; add() its response first, and append all messages at once"
            )


def _with_places(request: InferRequest) -> list[dict[str, Any]]:
    """With its images' places written out, so that they stay where they are as messages follow."""
    return [dict(each) for each in with_image_parts(request.messages or [], [IMAGE_PART] * len(request.images))]
