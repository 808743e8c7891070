"""vLLM's completions route, with a scripted reply."""

import tiny
from mock_server import MockServer, Reply

RAW = {"token_id:7": -1.0, "token_id:8": -2.0}


class MockVLLM(MockServer):
    def __init__(self, folder, port=0, names=("served",)):
        super().__init__(port)
        self.folder, self.names, self.first_row, self.versions = str(folder), names, RAW, ["default"]

    def route_v1_models(self, _):
        card = {"owned_by": "vllm", "root": self.folder, "max_model_len": 64}
        return {"data": [{"id": name, **card} for name in self.names]}

    def route_v1_completions(self, body):
        salt = body.get("cache_salt", "a")
        if not 0 < len(salt) <= 128 or set(salt) & set("@/\\\0"):
            return Reply({"error": {"message": "Parameter 'cache_salt' is not valid"}}, 400)
        rows = [self.first_row, {"token_id:1": -3.0, "token_id:9": -0.5}]
        scored = [None, *({str(key): {"logprob": -4.0, "rank": 9}} for key in body["prompt"][1:])]
        choice = {"text": "", "token_ids": [7, tiny.EOS], "logprobs": {"top_logprobs": rows}, "finish_reason": "stop"}
        choice |= {"prompt_token_ids": body["prompt"], "prompt_logprobs": scored}
        if body.get("return_weight_versions"):
            choice["weight_versions"] = [{"version": each, "start": 0, "end": 2} for each in self.versions]
        return {"model": self.names[0], "choices": [choice]}
