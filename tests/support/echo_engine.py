"""An engine with only the two methods that every engine has. It says back the prompt and the seed."""

import asyncio

from framework import BaseInferEngine, ChatCompletionResponse


class EchoEngine(BaseInferEngine):
    def __init__(self, model="echo", before=None, **options):
        self.before = before or (lambda text: None)  # it may raise, or give seconds to wait
        self.seen = []

    def fingerprint(self):
        return {"model": "echo"}

    def infer(self, infer_requests, request_config=None, metrics=None, *, use_tqdm=None):
        return [asyncio.run(self.infer_async(request, request_config)) for request in infer_requests]

    async def infer_async(self, infer_request, request_config=None):
        self.seen.append((infer_request, request_config))
        text = infer_request.prompt or infer_request.messages[-1]["content"]
        await asyncio.sleep(self.before(text) or 0)
        choice = {"message": {"content": f"{text}|{request_config.seed}"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        return ChatCompletionResponse(model="echo", choices=[choice], usage=usage)

    @property
    def texts(self):
        return [request.prompt or request.messages[-1]["content"] for request, _ in self.seen]
