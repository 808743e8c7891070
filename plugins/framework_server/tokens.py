"""/tokenize and /detokenize: vLLM's and SGLang's bodies, and for /tokenize also TGI's."""

from typing import Annotated, Any

from pydantic import Field

from framework import InferRequest, UnsupportedError
from framework.bodies import Fields, read_conversation
from framework_server.handler import RequestContext
from framework_server.model import ServedModel

_TokenIds = Annotated[list[int], Field(fail_fast=True)]


def tokenize(fields: Fields, context: RequestContext) -> Any:
    model = context.model
    if "inputs" in fields:
        return _with_offsets(fields, model)
    model.adapter_for(fields.get("model", str))
    wants_strings = fields.get("return_token_strs", bool)
    prompt: InferRequest | str
    if "messages" in fields:
        prompt = InferRequest(**read_conversation(fields, context.policy))
    else:
        text = fields.require("prompt", str)
        prompt = InferRequest(prompt=text) if fields.get("add_special_tokens", bool, True) else text
    fields.finish()
    token_ids = model.tokenize(prompt)
    strings = {"token_strs": model.tokenizer.convert_ids_to_tokens(token_ids)} if wants_strings else {}
    return {"tokens": token_ids, "count": len(token_ids), "max_model_len": model.context, **strings}


def _with_offsets(fields: Fields, model: ServedModel) -> list[dict[str, Any]]:
    text = fields.require("inputs", str)
    fields.inner("parameters").refuse_unless({"truncate": ()})  # the others bear only on generation
    fields.finish()
    model.check_text_size(text)
    encoded = model.tokenizer(text, return_offsets_mapping=model.tokenizer.is_fast, verbose=False)
    if "offset_mapping" not in encoded:
        raise UnsupportedError("this model's tokenizer has no offsets; send prompt, not inputs")
    return [
        {"id": token_id, "text": text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]


def detokenize(fields: Fields, context: RequestContext) -> dict[str, str]:
    model = context.model
    model.adapter_for(fields.get("model", str))
    token_ids, skips = (
        fields.require("tokens", _TokenIds),
        fields.get("skip_special_tokens", bool, False),
    )
    fields.finish()
    text = model.detokenize(token_ids, skip_special_tokens=skips)
    return {"prompt": text, "text": text}  # vLLM's name, and SGLang's
