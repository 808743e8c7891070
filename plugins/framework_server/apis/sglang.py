"""SGLang's /generate: its requests. `sglang_outputs` formats the responses."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field

from framework import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
    InferRequest,
    InvalidRequestError,
    RequestConfig,
    UnsupportedError,
)
from framework.backend import NEUTRAL_VALUES
from framework.bodies import Fields, checked, read_cache_salt, read_schema
from framework_server.apis.logprob_modes import before_cuts
from framework_server.apis.prompts import as_batch, prompt_fields, require_shareable
from framework_server.apis.sglang_outputs import OutputOptions, SGLangOutput
from framework_server.handler import EngineCall, Handler, RequestContext, RequestName

_DEFAULT_LENGTH = 128
# Unset, these are neutral, whatever the checkpoint says.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SAME_NAME = (*_SAMPLING, "stop", "stop_token_ids", "n", "regex", "ignore_eos", "skip_special_tokens", "logit_bias")
_RENAMED = {
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
    "ebnf": "grammar",
    "beam_width": "num_beams",
}
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("session_params", "input_embeds", "custom_logit_processor"), ()),
    **dict.fromkeys(("token_ids_logprob", "audio_data", "video_data"), ([],)),
    "modalities": ([], ["image"]),
}
# A batch may give each of these once, or as a list with one for each prompt.
_EACH: dict[str, Any] = {
    "sampling_params": dict,
    "rid": RequestName,
    "return_logprob": bool,
    "logprob_start_len": Annotated[int, Field(ge=-1)],
    "top_logprobs_num": int,
    "return_hidden_states": bool,
    "lora_path": str,
    "cache_salt": str,
    "extra_key": str,  # SGLang's own name for a salt
    "image_data": Any,
}
_Interval = Annotated[int, Field(ge=1)]


class SGLangHandler(Handler):
    is_cumulative = True

    def __init__(self, fields: Fields, context: RequestContext) -> None:
        model = context.model
        if ("text" in fields) == ("input_ids" in fields):
            raise InvalidRequestError("give exactly one of text and input_ids (SGLang), or inputs (TGI)")
        name = "text" if "text" in fields else "input_ids"
        prompts, is_batch = as_batch(name, fields.get(name), model)
        if isinstance(shared_settings := fields.get("sampling_params"), dict):
            require_shareable(shared_settings, prompts, model)
        columns = {field: _column(field, fields.get(field), len(prompts), is_batch) for field in _EACH}
        if is_batch and isinstance(prefix := fields.get("rid"), str):
            columns["rid"] = [f"{prefix}_{number}" for number in range(len(prompts))]
        self._streams = fields.get("stream", bool, False)
        self._with_text = fields.get("return_text_in_logprobs", bool, False)
        self._with_prompt = fields.get("return_prompt_token_ids", bool, False)
        fields.allow("text", "input_ids", "log_metrics", "priority")
        fields.refuse_unless(_REFUSED)
        fields.finish()

        self._model, self._policy = model, context.policy
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        requests = [self._request(prompt_fields(name, prompt), row) for prompt, row in zip(prompts, rows, strict=True)]
        configs, options = zip(*map(self._config, requests, rows), strict=True)
        if isinstance(fields.get("sampling_params"), list):
            seeded = [model.config_for(request, own) for request, own in zip(requests, configs, strict=True)]
        else:
            seeded = model.configs_for(requests, configs[0])

        self.calls = []
        self._outputs: list[list[SGLangOutput]] = []
        self._is_list = is_batch or configs[0].n > 1
        for request, config, shared, own_options in zip(requests, configs, seeded, options, strict=True):
            self.calls.append(EngineCall(request, config.model_copy(update={"seed": shared.seed}), own_options.rid))
            first = sum(map(len, self._outputs))
            places = range(first, first + config.n)
            self._outputs.append(
                [SGLangOutput(model, self.calls[-1], own_options, at if self._is_list else None) for at in places]
            )

    def _request(self, prompt: dict[str, Any], row: dict[str, Any]) -> InferRequest:
        adapter = self._model.adapter_for(None, row["lora_path"])
        salt = read_cache_salt(Fields({"cache_salt": row["cache_salt"], "prompt_cache_key": row["extra_key"]}))
        return InferRequest(
            **prompt, **salt, images=self._policy.read_images(row["image_data"]), adapter=adapter, id=row["rid"]
        )

    def _config(self, request: InferRequest, row: dict[str, Any]) -> tuple[RequestConfig, OutputOptions]:
        given = row["sampling_params"] or {}
        sampling = Fields(given, "sampling_params")
        config = {name: NEUTRAL_VALUES[name] for name in _SAMPLING} | sampling.pick(_SAME_NAME)
        config |= {_RENAMED[name]: value for name, value in sampling.pick(_RENAMED).items()}
        # Only a null that is written out fills the context.
        config["max_tokens"] = sampling.get("max_new_tokens") if "max_new_tokens" in given else _DEFAULT_LENGTH
        config["json_schema"] = read_schema(sampling.get("json_schema"))
        interval = sampling.get("stream_interval", _Interval, 1)
        sampling.allow("max_new_tokens", "spaces_between_special_tokens")
        sampling.refuse_unless({"stop_regex": ([],), "structural_tag": (), "custom_params": ({},)})
        sampling.finish()

        start = row["logprob_start_len"] if row["return_logprob"] and row["logprob_start_len"] != -1 else None
        # A chunk does not have the prompt, and the engine has to be told where scoring starts.
        prompt = self._model.prompt_ids(request) if self._streams or start is not None else None
        if row["return_logprob"]:
            config |= {"logprobs": True, "top_logprobs": row["top_logprobs_num"]}
        elif row["top_logprobs_num"] or (row["logprob_start_len"] or 0) > 0:
            raise InvalidRequestError("top_logprobs_num and logprob_start_len apply only with return_logprob")
        if start is not None:
            if prompt is None or self._model.vocabulary is None:
                raise UnsupportedError("logprob_start_len needs an engine with a tokenizer")
            if start > len(prompt):
                raise InvalidRequestError(f"logprob_start_len is {start}, but the prompt has {len(prompt)} tokens")
            if start + 1 < len(prompt):  # the first position that it reports has no logprob
                config |= {"prompt_logprobs": row["top_logprobs_num"] or 0, "prompt_logprobs_start": start + 1}
        options = OutputOptions(
            rid=row["rid"] or uuid.uuid4().hex,
            prompt=prompt,
            scores_from=start,
            with_text=self._with_text,
            with_prompt=self._with_prompt,
            interval=interval,
        )
        whole = RequestConfig(**config, stream=self._streams, return_hidden_states=row["return_hidden_states"])
        if whole.stream and whole.n > 1 and whole.prompt_logprobs is not None:  # only the last choice would have them
            raise UnsupportedError("logprob_start_len with n above 1 cannot be streamed")
        return before_cuts(whole), options

    def response_body(self, responses: Sequence[ChatCompletionResponse | None]) -> Any:
        for outputs, response in zip(self._outputs, responses, strict=True):
            for choice in response.choices if response else ():
                outputs[choice.index].add(response, choice, choice.message.content)
        bodies = [output.body(aborted=not output.ended) for outputs in self._outputs for output in outputs]
        return bodies if self._is_list else bodies[0]

    def events(self, number: int, chunks: Sequence[ChatCompletionStreamResponse]) -> Iterable[Any]:
        """Each event repeats all that came before, so chunks that are ready together make one."""
        outputs, touched = self._outputs[number], set()
        for chunk in chunks:
            for choice in chunk.choices:
                outputs[choice.index].add(chunk, choice, choice.delta.content or "")
                touched.add(choice.index)
        return [outputs[index].body() for index in sorted(touched) if outputs[index].is_due]

    def abort_events(self, number: int) -> Iterable[Any]:
        return [output.body(aborted=True) for output in self._outputs[number] if not output.ended]


def _column(name: str, value: Any, count: int, is_batch: bool) -> list[Any]:
    """A field's value for each prompt."""
    if not (is_batch and isinstance(value, list)):
        return [None if value is None else checked(name, value, _EACH[name])] * count
    if len(value) != count:
        raise InvalidRequestError(f"there are {count} prompts, but {name} has {len(value)} entries")
    return [None if each is None else checked(name, each, _EACH[name]) for each in value]
