"""TGI 3.3's native routes: its validation, its processed logprobs, and its errors inside a stream."""

import json

import mock_model as model
import numpy as np
import tiny
from mock_server import MockServer, Reply

MAX_INPUT = tiny.CONTEXT - 32


class MockTGI(MockServer):
    def __init__(self, name, *, tokenizer=model.TOKENIZER, prefill_logprobs=True, pipeline="text-generation"):
        super().__init__()
        self.name, self.tokenizer, self.prefill_logprobs, self.pipeline = (
            str(name),
            tokenizer,
            prefill_logprobs,
            pipeline,
        )

    def route_info(self, _):
        limits = {"max_input_tokens": MAX_INPUT, "max_total_tokens": tiny.CONTEXT, "max_stop_sequences": 4}
        return {"model_id": self.name, "model_pipeline_tag": self.pipeline, "version": "3.3.7", **limits}

    def route_tokenize(self, body):
        return [
            {"id": token_id, "text": "", "start": 0, "stop": 0} for token_id in self.tokenizer.encode(body["inputs"])
        ]

    def route_generate(self, body):
        if error := self._error(body, stream=False):
            return Reply(error, 422)
        events, settings = list(self._events(body)), body["parameters"]
        reply = {"generated_text": events[-1]["generated_text"]}
        if settings.get("details") or settings.get("decoder_input_details"):
            details = {name: value for name, value in events[-1]["details"].items() if name != "input_length"}
            details |= {"tokens": [each["token"] for each in events], "prefill": self._prefill(body)}
            if settings.get("top_n_tokens"):
                details["top_tokens"] = [each["top_tokens"] for each in events]
            reply["details"] = details
        return reply

    def route_generate_stream(self, body):
        error = self._error(body, stream=True)
        return iter([error]) if error else self._events(body)

    def _error(self, body, stream):
        get, length = body["parameters"].get, len(self.tokenizer.encode(body["inputs"]))
        grammar = get("grammar") or {"type": None}
        rules = {
            "`inputs` cannot be empty": body["inputs"],
            "`temperature` must be strictly positive": get("temperature", 1) > 0,
            "`repetition_penalty` must be strictly positive": get("repetition_penalty", 1) > 0,
            "`frequency_penalty` is out of range": abs(get("frequency_penalty", 0)) <= 2,
            "`top_p` must be > 0.0 and < 1.0": 0 < np.float32(get("top_p", 0.5)) < 1,
            "`top_k` must be strictly positive": get("top_k", 1) > 0,
            "`max_new_tokens` must be strictly positive": get("max_new_tokens", 1) > 0,
            "`seed` is not a u64": 0 <= get("seed", 0) < 2**64,
            "`stop` supports up to 4 stop sequences": len(get("stop", ())) <= 4,
            "`top_n_tokens` must be >= 0 and <= 5": get("top_n_tokens", 0) <= 5,
            "`inputs` has too many tokens": length <= MAX_INPUT,
            "`inputs` tokens + `max_new_tokens` are too many": length + get("max_new_tokens", 0) <= tiny.CONTEXT,
            "Grammar must have a 'properties' field": grammar["type"] != "json" or "properties" in grammar["value"],
            "`decoder_input_details` cannot be streamed": not (stream and get("decoder_input_details")),
        }
        problem = next((message for message, holds in rules.items() if not holds), None)
        return problem and {"error": f"Input validation error: {problem}", "error_type": "validation"}

    def _prefill(self, body):
        if not (self.prefill_logprobs and body["parameters"].get("decoder_input_details")):
            return []
        prompt = self.tokenizer.encode(body["inputs"])
        scored = (model.log_softmax(model.logits_after(prompt[:at]))[prompt[at]] for at in range(1, len(prompt)))
        return [self._token(*pair) for pair in zip(prompt, [None, *scored], strict=True)]

    def _token(self, token_id, logprob):
        return {"id": token_id, "text": self.tokenizer.decode([token_id]), "logprob": logprob, "special": token_id < 3}

    def _events(self, body):
        prompt, settings, output, finish = self.tokenizer.encode(body["inputs"]), body["parameters"], [], None
        random = np.random.default_rng(settings.get("seed"))
        grammar = None
        if given := settings.get("grammar"):
            kinds = {"json": ("json_schema", json.dumps(given["value"])), "regex": ("regex", given["value"])}
            grammar = model.Grammar(*kinds[given["type"]])
        while not finish:
            token, logprobs = _sample(prompt, output, settings, random, grammar)
            output.append(token)
            if len(output) == settings.get("max_new_tokens", tiny.CONTEXT - len(prompt)):
                finish = "length"
            elif token == tiny.EOS:
                finish = "eos_token"
            top = [pair for pair in model.best(logprobs, settings.get("top_n_tokens", 0)) if pair[1] > -np.inf]
            details = {"finish_reason": finish, "generated_tokens": len(output), "input_length": len(prompt)}
            yield {
                "index": len(output),
                "token": self._token(token, logprobs[token]),
                **({"top_tokens": [self._token(*pair) for pair in top]} if top else {}),
                "generated_text": self.tokenizer.decode(output, skip_special_tokens=True) if finish else None,
                "details": details if finish and settings.get("details") else None,
            }


def _sample(prompt, output, settings, random, grammar):
    scores = model.logits_after(token_ids := prompt + output)
    if grammar:
        grammar.mask(scores, output)
    model.penalise_repeats(scores, token_ids, settings.get("repetition_penalty", 1))
    scores -= np.bincount(token_ids, minlength=len(scores)) / len(token_ids) * settings.get("frequency_penalty", 0)
    scores /= settings.get("temperature", 1)
    if "top_k" in settings:
        scores[model.outside_top_k(scores, settings["top_k"])] = -np.inf
    if "top_p" in settings:
        scores[model.outside_top_p(scores, settings["top_p"])] = -np.inf
    samples = settings.get("do_sample") or settings.get("temperature", 1) != 1 or settings.keys() & {"top_k", "top_p"}
    return model.draw(scores, random) if samples else int(scores.argmax()), model.log_softmax(scores)
