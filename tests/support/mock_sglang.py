"""SGLang's native routes, in 0.5 or 1.0: its validation, its order of sampling, and both of its kinds of stream."""

import mock_model as model
import numpy as np
import tiny
from mock_server import MockServer, Reply

DEFAULTS = {
    "max_new_tokens": 128,
    "min_new_tokens": 0,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "stop_token_ids": None,
    "ignore_eos": False,
    "logit_bias": None,
    "sampling_seed": None,
    "stream_interval": 1,
    "regex": None,
    "json_schema": None,
    "ebnf": None,
}
MAX_INPUT = tiny.CONTEXT - 6


class MockSGLang(MockServer):
    def __init__(
        self, name, *, deterministic=True, incremental=False, images=False, port=0, version="0.5.23", draft_slots=0
    ):
        super().__init__(port)
        self.name, self.deterministic, self.incremental, self.images = str(name), deterministic, incremental, images
        self.version, self.is_old, self.draft_slots = version, version < "1", draft_slots
        self.live, self.aborted = set(), set()
        self.adapters, self.weight_version, self.enforces = {}, "default", True
        self.script = None  # ids to write where they are allowed, less those that the prompt ends with

    def route_model_info(self, _):
        return {"model_path": self.name, "served_model_name": self.name, "has_image_understanding": self.images}

    def route_server_info(self, _):
        flags = {"enable_deterministic_inference": self.deterministic, "context_length": None, "dtype": "float32"}
        limits = {"max_req_len": tiny.CONTEXT, "max_req_input_len": MAX_INPUT - self.draft_slots}
        return {"version": self.version, **({"max_req_input_len": MAX_INPUT} if self.is_old else limits), **flags}

    def route_detokenize(self, body):
        return {"text": model.TOKENIZER.decode(body["tokens"])}

    def route_abort_request(self, body):
        self.aborted.add(body["rid"])
        return b""

    def route_flush_cache(self, _):
        return Reply(b"Flush cache failed.\n", 400) if self.live else b"Cache flushed.\n"

    def route_load_lora_adapter(self, body):
        if body["lora_name"] in self.adapters or not body["lora_path"].startswith("/adapters/"):
            return Reply({"success": False, "error_message": "Failed to load LoRA adapter"}, 400)
        self.adapters[body["lora_name"]] = body["lora_path"]
        return {"success": True}

    def route_unload_lora_adapter(self, body):
        return {"success": True} if self.adapters.pop(body["lora_name"], None) else Reply({"success": False}, 400)

    def route_generate(self, body):
        if "lora_path" in body and body["lora_path"] not in self.adapters:
            return Reply({"error": {"message": "Got LoRA adapter that has never been loaded"}}, 400)
        given = body["sampling_params"]
        if unknown := given.keys() - DEFAULTS.keys():
            return Reply({"error": f"unknown field {min(unknown)}"}, 400)
        settings = DEFAULTS | given
        if problem := self._problem(body["input_ids"], settings, body.get("image_data")):
            error = {"error": {"message": problem, "type": "invalid_request_error", "code": 400}}
            return iter([error, "[DONE]"]) if body["stream"] else Reply({"error": {"message": problem}}, 400)
        events = self._events(body, settings)
        return events if body["stream"] else list(events)[-2]

    def _problem(self, prompt, settings, images):
        length = settings["max_new_tokens"]
        rules = {
            "temperature": settings["temperature"] >= 0,
            "top_p": 0 < settings["top_p"] <= 1,
            "top_k": settings["top_k"] == -1 or settings["top_k"] >= 1,
            "min_p": 0 <= settings["min_p"] <= 1 and not (settings["min_p"] and self.deterministic and self.is_old),
            "penalties": max(abs(settings["frequency_penalty"]), abs(settings["presence_penalty"])) <= 2,
            "repetition_penalty": 0 < settings["repetition_penalty"] <= 2,
            "min_new_tokens": length is None or 0 <= settings["min_new_tokens"] <= length,
            "logit_bias": all(0 <= int(key) < tiny.VOCAB for key in settings["logit_bias"] or ()),
            "sampling_seed": -(2**63) <= (settings["sampling_seed"] or 0) < 2**63,
            "input length": 0 < len(prompt) <= MAX_INPUT - (1 if self.is_old else self.draft_slots),
            "total length": self._prompt_tokens(prompt, images) + (length + self.draft_slots if length else 0)
            <= tiny.CONTEXT,
        }
        return next((f"{name} is out of range" for name, holds in rules.items() if not holds), None)

    def _prompt_tokens(self, prompt, images):
        return len(prompt) + 15 * len(images or ())

    def _script_after(self, prompt):
        script = self.script or []
        done = next((count for count in range(len(script), 0, -1) if prompt[-count:] == script[:count]), 0)
        return script[done:]

    def _events(self, body, settings):
        prompt, top, rid = body["input_ids"], body["top_logprobs_num"], body["rid"]
        prompt_tokens = self._prompt_tokens(prompt, body.get("image_data"))
        length = min(settings["max_new_tokens"] or tiny.CONTEXT, MAX_INPUT + (4 if self.is_old else 6) - prompt_tokens)
        seed = 42 if settings["sampling_seed"] is None else settings["sampling_seed"]
        random = np.random.default_rng(seed if self.deterministic else None)
        stops = {tiny.EOS, *(settings["stop_token_ids"] or ())}
        output, own, candidates, sent, finish = [], [], [], 0, None
        kinds = {"json_schema": "json_schema", "regex": "regex", "ebnf": "gbnf"}
        given = [(kind, settings[name]) for name, kind in kinds.items() if settings[name] and self.enforces]
        grammar = model.Grammar(*given[0]) if given else None
        script = self._script_after(prompt)
        self.live.add(rid)
        try:
            while not finish:
                wish = script[len(output) : len(output) + 1]
                token, logprobs = _sample(prompt, output, settings, stops, random, grammar, wish)
                output.append(token)
                own.append([logprobs[token], token, None])
                candidates.append(_triples(logprobs, top))
                if rid in self.aborted:
                    finish = {"type": "abort", "message": "Aborted", "status_code": None}
                elif token in stops and not settings["ignore_eos"]:
                    finish = {"type": "stop", "matched": token}
                elif len(output) == length:
                    finish = {"type": "length", "length": length}
                elif (len(output) - 1) % settings["stream_interval"]:
                    continue
                start, sent = sent if self.incremental and body["stream"] else 0, len(output)
                meta = {"id": rid, "finish_reason": finish, "prompt_tokens": prompt_tokens, "completion_tokens": sent}
                meta["weight_version"] = self.weight_version
                if body["return_logprob"]:
                    meta |= {"output_token_logprobs": own[start:], **_scored_prompt(body)}
                    meta |= {"output_top_logprobs": candidates[start:]} if top else {}
                ids = output[start:]
                yield {"text": model.TOKENIZER.decode(ids), "output_ids": ids, "meta_info": meta | {"cached_tokens": 0}}
        finally:
            self.live.discard(rid)
        yield "[DONE]"


def _triples(logprobs, count):
    return [[logprob, token_id, None] for token_id, logprob in model.best(logprobs, count)]


def _scored_prompt(body):
    prompt, start, top = body["input_ids"], body["logprob_start_len"], body["top_logprobs_num"]
    if start < 0:
        return {"input_token_logprobs": []}
    rows = {at: model.log_softmax(model.logits_after(prompt[:at])) for at in range(start + 1, len(prompt))}
    own = [[None, prompt[start], None], *([row[prompt[at]], prompt[at], None] for at, row in rows.items())]
    candidates = {"input_top_logprobs": [None, *(_triples(row, top) for row in rows.values())]} if top else {}
    return {"input_token_logprobs": own, **candidates}


def _sample(prompt, output, settings, stops, random, grammar, wish):
    scores = model.logits_after(prompt + output)
    scores[wish] += 1000
    if grammar:
        grammar.mask(scores, output)
    model.penalise_counts(scores, output, settings["presence_penalty"], settings["frequency_penalty"])
    if len(output) < settings["min_new_tokens"]:
        scores[sorted(stops)] = -1e30
    model.penalise_repeats(scores, output, settings["repetition_penalty"])
    for key, bias in (settings["logit_bias"] or {}).items():
        scores[int(key)] += bias
    greedy = settings["temperature"] < 1e-6
    logprobs = model.log_softmax(scores / (1 if greedy else settings["temperature"]))
    cut = model.outside_top_p(logprobs, settings["top_p"]) | (np.exp(logprobs - logprobs.max()) < settings["min_p"])
    if greedy or settings["top_k"] > 0:
        cut |= model.outside_top_k(logprobs, 1 if greedy else settings["top_k"])
    return model.draw(np.where(cut, -np.inf, logprobs), random), logprobs
