"""From a text, a pair or a conversation to the ids that an embedding model or a classifier was trained on."""

import functools
from typing import Any

from framework.contract.errors import InvalidRequestError, LoadError, UnsupportedError, unknown_name
from framework.contract.pooling import PoolingConfig, PoolingInput, is_pair
from framework.contract.requests import InferRequest, RequestConfig
from framework.pipeline.pooling.pooler import Pooler, PoolingRequest, wrong_task
from framework.pipeline.prepare.chat_template import ChatTemplate
from framework.pipeline.prepare.preparer import MAX_UNTOKENISED_CHARACTERS, PreparedRequest, TokenPreparer
from framework.pipeline.prepare.prompts import require_unicode, to_request

_READ_ONLY = RequestConfig(
    max_tokens=0,
    temperature=0,
    top_k=0,
    top_p=1,
    min_p=0,
    repetition_penalty=1,
    presence_penalty=0,
    frequency_penalty=0,
    top_logprobs=0,
)


class _FinishedChats(ChatTemplate):
    def render_finished(self, request: InferRequest, is_judged: bool) -> str:
        """With no generation prompt. An answer that `is_judged` may no more write a turn than a user may."""
        self._check_variables(request)
        request, messages = self._escaped(request)
        if is_judged:
            escape = functools.partial(self.controls.escape, keep_tags=True)
            messages = [escape(each) if each["role"] == "assistant" else each for each in messages]
        self._require_shown(request, messages, add_generation_prompt=False)
        if request.continue_final_message:
            return self._up_to_end(request, messages)
        return str(self._apply(request, messages, add_generation_prompt=False))


def _shares(one: int, two: int, room: int) -> tuple[int, int]:
    """The room for texts of these lengths. The longer is cut first, by the rule of the tokenizers library."""
    shorter = min(one, two, room // 2)
    return (shorter, room - shorter) if one <= two else (room - shorter, shorter)


class PoolingPreparer:
    """It frames and cuts inputs itself, since a tokenizer keeps such settings as state, and threads share it."""

    def __init__(self, preparer: TokenPreparer, pooler: Pooler) -> None:
        self._preparer = preparer
        self._encoder = preparer.encoder
        self._pooler = pooler
        self._text = preparer.text
        self._chats = _FinishedChats(self._text.tokenizer, preparer.chat_template)
        self._single, _ = self._frame("a")
        self._pair, self._pair_types = self._frame("a", "b")

    def check(self, config: PoolingConfig) -> None:
        pooler = self._pooler
        if config.task not in {"embed": ["embed"], "classify": ["classify", "rerank"]}.get(pooler.task, ["classify"]):
            raise wrong_task(pooler.task, config.task)
        if config.task == "rerank" and len(pooler.labels) > 2:
            raise UnsupportedError(f"a reranker has one or two labels, and this has {len(pooler.labels)}; use classify")
        if config.prompt_name is not None and config.prompt_name not in pooler.prompts:
            raise InvalidRequestError(unknown_name("prompt_name", config.prompt_name, pooler.prompts))
        if (config.dimensions or 0) > pooler.size:
            raise InvalidRequestError(
                f"dimensions is {config.dimensions}, but this model's embeddings have {pooler.size}"
            )

    def prepare(self, value: PoolingInput, config: PoolingConfig) -> PreparedRequest:
        given: Any = value
        types, skipped = None, 0
        if config.task == "rerank" and not is_pair(given):
            raise InvalidRequestError("a reranker reads pairs of texts: a query and a document")
        if is_pair(given) and self._preparer.chat_template:
            given = self._pair_chat(self._fitted(given, config) if config.truncate else given)
        request = InferRequest(prompt=given[0]) if is_pair(given) else to_request(given, chat=False)
        if request.images or request.prompt_embeds is not None:
            raise UnsupportedError("embedding models and classifiers read no images or prompt_embeds here")
        if (request.prompt is None or is_pair(given)) and (config.prompt or config.prompt_name):
            raise InvalidRequestError("prompt and prompt_name apply only to single texts")

        if is_pair(given):
            ids, types = self._encode_pair(given, config)
        elif request.prompt is not None:
            ids, skipped = self._encode_text(request.prompt, config)
        elif request.messages is not None:
            ids = self._encode_chat(request, config)
        else:
            ids = request.prompt_token_ids or []
        ids = self._cut(ids, self._text.context, config)
        if not ids:
            raise InvalidRequestError("the input is empty")
        if len(ids) > self._text.context:
            raise InvalidRequestError(
                f"the input has {len(ids)} tokens, but the model reads {self._text.context} "
                f"(set by {self._text.context_option}); truncate=True cuts it"
            )
        self._preparer.check_ids("the input", ids)
        request.cache_salt = request.cache_salt or config.cache_salt
        first = self._first_row(ids, skipped)
        return PreparedRequest(
            id=request.id,
            prompt_token_ids=ids,
            continues_prompt=True,
            config=_READ_ONLY,
            stream=False,
            stop_ids=frozenset(),
            ids_without_token=(),
            length_reason=None,
            inexact=(),
            source=request,
            pooling=PoolingRequest(pooler=self._pooler, config=config, given=value, first=first, token_type_ids=types),
        )

    def _first_row(self, ids: list[int], skipped: int) -> int:
        if self._pooler.task == "classify":
            return next((at for at in reversed(range(len(ids))) if ids[at] != self._pooler.pad_token_id), 0)
        return len(ids) - 1 if self._pooler.modes == ("lasttoken",) else min(skipped, len(ids) - 1)

    def _pair_chat(self, texts: list[str]) -> list[dict[str, str]]:
        return [{"role": role, "content": text} for role, text in zip(self._pair_roles(), texts, strict=True)]

    def _fitted(self, texts: list[str], config: PoolingConfig) -> list[str]:
        """A pair whose chat fits. Cutting the chat itself would drop the answer, and the end that the head reads."""
        while True:
            excess = len(self._encode_chat(InferRequest(self._pair_chat(texts)), config)) - self._text.context
            if excess <= 0:
                return texts
            encoded = [self._chats.controls.encode(self._chats.controls.escape(text)) for text in texts]
            if (room := sum(map(len, encoded)) - excess) < 2:
                raise InvalidRequestError(f"the chat template leaves a pair no room in {self._text.context} tokens")
            rooms = _shares(len(encoded[0]), len(encoded[1]), room)
            texts = [self._cut_text(*each, config) for each in zip(texts, encoded, rooms, strict=True)]

    def _cut_text(self, text: str, ids: list[int], room: int, config: PoolingConfig) -> str:
        if len(ids) <= room:
            return text
        tokenizer = self._text.tokenizer
        kept = tokenizer.decode(self._cut(ids, room, config), clean_up_tokenization_spaces=False)
        length = min(len(kept), len(text) - 1)
        return text[len(text) - length :] if tokenizer.truncation_side == "left" else text[:length]

    def _pair_roles(self) -> tuple[str, str]:
        """A template that was written for a reranker names its own."""
        roles, template = ("query", "document"), (self._preparer.chat_template or "").replace("'", '"')
        return roles if all(f'"{role}"' in template for role in roles) else ("user", "assistant")

    def _encode_text(self, text: str, config: PoolingConfig) -> tuple[list[int], int]:
        """The ids, and how many of the first ones pooling leaves out."""
        pooler, (prefix, suffix) = self._pooler, self._single
        prompt = config.prompt
        if prompt is None:
            prompt = pooler.prompts.get(config.prompt_name or pooler.default_prompt_name or "", "")
        ids = self._encoder.encode_text(self._checked(prompt + text, config))
        if prefix == ids[:1] == [self._text.tokenizer.bos_token_id]:
            ids = ids[1:]
        ids = [*prefix, *self._cut(ids, self._text.context - len(prefix) - len(suffix), config), *suffix]
        if pooler.include_prompt or not prompt:
            return ids, 0
        return ids, len(prefix) + len(self._encoder.encode_text(self._checked(prompt, config)))

    def _encode_chat(self, request: InferRequest, config: PoolingConfig) -> list[int]:
        if (count := len(request.messages or ())) > self._text.context:
            raise InvalidRequestError(f"{count} messages cannot fit the context of {self._text.context} tokens")
        # The steps that a process reward model rates are marked with a control token.
        text = self._chats.render_finished(request, is_judged=self._pooler.task != "token_classify")
        return self._chats.controls.encode(self._checked(text, config))

    def _encode_pair(self, texts: list[str], config: PoolingConfig) -> tuple[list[int], list[int] | None]:
        """Neither text can write the separator."""
        controls = self._chats.controls
        one, two = (controls.encode(controls.escape(self._checked(text, config))) for text in texts)
        room = self._text.context - sum(map(len, self._pair))
        if len(one) + len(two) > room:
            rooms = _shares(len(one), len(two), room)
            one, two = self._cut(one, rooms[0], config), self._cut(two, rooms[1], config)
        prefix, middle, suffix = self._pair
        ids = [*prefix, *one, *middle, *two, *suffix]
        if self._pair_types is None:
            return ids, None
        before, first, between, second, after = self._pair_types
        return ids, [*before, *first[:1] * len(one), *between, *second[:1] * len(two), *after]

    def _checked(self, text: str, config: PoolingConfig) -> str:
        if len(text) > MAX_UNTOKENISED_CHARACTERS:
            raise InvalidRequestError(
                f"the input has {len(text)} characters; the limit is {MAX_UNTOKENISED_CHARACTERS}"
            )
        require_unicode(text)
        if not config.truncate:
            self._encoder.refuse_hopeless(text, self._text.context)
        return text.lower() if self._pooler.lowercase else text

    def _cut(self, ids: list[int], room: int, config: PoolingConfig) -> list[int]:
        if not config.truncate or len(ids) <= room or room < 0:
            return ids
        return ids[len(ids) - room :] if self._text.tokenizer.truncation_side == "left" else ids[:room]

    def _frame(self, *texts: str) -> tuple[list[list[int]], list[list[int]] | None]:
        """The ids that the tokenizer puts around and between the texts, and the token types of those and the texts."""
        encoded = self._text.tokenizer(*texts, verbose=False)
        whole, edges = list(encoded["input_ids"]), [0]
        for ids in map(self._encoder.encode_text, texts):
            start = next((at for at in range(edges[-1], len(whole)) if whole[at : at + len(ids)] == ids), None)
            if start is None:
                raise LoadError("cannot tell which special tokens this tokenizer puts around a text")
            edges += [start, start + len(ids)]
        spans = [slice(start, end) for start, end in zip(edges, [*edges[1:], len(whole)], strict=True)]
        types = encoded.get("token_type_ids")
        return [whole[span] for span in spans[::2]], types and [list(types[span]) for span in spans]
