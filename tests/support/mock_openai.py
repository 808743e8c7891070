"""A hosted chat API that says the last message back, and like OpenAI's refuses any field it does not know."""

import re

from mock_server import MockServer, Reply

FIELDS = {
    *("model", "messages", "prompt", "max_tokens", "max_completion_tokens", "temperature", "top_p", "seed", "stop"),
    *("presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs", "stream", "stream_options"),
    *("reasoning_effort", "response_format", "tools", "tool_choice", "parallel_tool_calls", "prompt_cache_key"),
}
CHAT = "/v1/chat/completions"


def usage(completion_tokens, prompt_tokens=7):
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}


def chunk(finish_reason=None, logprobs=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}]}


def whole(text, finish_reason="stop", logprobs=None, tokens=1, **fields):
    message = {"role": "assistant", "content": text, **fields}
    choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": usage(tokens), "system_fingerprint": "fp_1"}


def logprobs_of(words):
    entries = [{"token": word, "bytes": None, "logprob": -0.5} for word in words]
    other = {"token": "?", "bytes": [63], "logprob": -2.0}
    return {"content": [{**entry, "top_logprobs": [other, entry]} for entry in entries]}


class MockOpenAI(MockServer):
    owner = "someone"

    def route_v1_models(self, _):
        return {"data": [{"id": "echo", "owned_by": self.owner}]}

    def route_v1_chat_completions(self, body):
        if unknown := body.keys() - FIELDS:
            return Reply({"error": {"message": f"Unrecognized request argument: {min(unknown)}"}}, 400)
        if len(body.get("stop", ())) > 4 or ("stream_options" in body and not body["stream"]):
            return Reply({"error": {"message": "Invalid stop or stream_options"}}, 400)
        content = body["messages"][-1]["content"]
        text = content if isinstance(content, str) else content[-1]["text"]
        for stop in body.get("stop", ()):
            text = text.partition(stop)[0]
        words = re.findall(r"\s*\S+|\s+", text)
        kept = words[: body.get("max_tokens") or body.get("max_completion_tokens")]
        finish, scored = "stop" if kept == words else "length", body.get("logprobs")
        if not body["stream"]:
            return whole("".join(kept), finish, scored and logprobs_of(kept), len(kept))
        # The last chunk holds text, logprobs and the reason at once, as some servers' do.
        chunks = [
            chunk(finish if at == len(kept) else None, scored and logprobs_of([word]), content=word)
            for at, word in enumerate(kept, 1)
        ]
        counted = [{"choices": [], "usage": usage(len(kept))}] if "stream_options" in body else []
        return iter([chunk(role="assistant", content=""), *(chunks or [chunk(finish)]), *counted, "[DONE]"])
