"""llama.cpp's server, on a port of this machine's loopback, with all of a workload's prompts in one request."""

import http.client
import json
import socket
import subprocess
import time
from typing import Any

from benchmarks.workers.protocol import Job, Result, serve


class LlamaServerWorker:
    def __init__(self, command: list[str], caches_prompts: bool) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._caches_prompts = caches_prompts
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(self._port)], stdin=subprocess.DEVNULL
        )
        while server.poll() is None:
            try:
                self._build = self._request("GET", "/props")["build_info"]
                return
            except (OSError, RuntimeError):  # it is still loading
                time.sleep(0.1)
        raise RuntimeError(f"the server ended with status {server.returncode}")

    def version(self) -> str:
        return f"server {self._build}"

    def run(self, job: Job) -> Result:
        body = {
            "prompt": job["prompts"],
            "n_predict": job["max_tokens"],
            "ignore_eos": not job["stop_ids"],
            "temperature": job["temperature"],
            "top_p": job["top_p"],
            "samplers": ["temperature", "top_p"] if job["temperature"] else ["top_k"],
            "top_k": 0 if job["temperature"] else 1,
            "cache_prompt": self._caches_prompts,
            "response_fields": ["tokens_predicted"],
        }
        start = time.perf_counter()
        reply = self._request("POST", "/completion", json.dumps(body))
        seconds = time.perf_counter() - start
        results = reply if isinstance(reply, list) else [reply]
        # It may write past the limit to finish a character.
        lengths = [min(result["tokens_predicted"], job["max_tokens"]) for result in results]
        return Result(seconds=seconds, lengths=lengths, first_token_seconds=None)

    def _request(self, method: str, path: str, body: str | None = None) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status != http.client.OK:
                raise RuntimeError(f"{path} answered {reply.status}: {reply.read()[:500]!r}")
            return json.load(reply)
        finally:
            connection.close()


if __name__ == "__main__":
    serve(LlamaServerWorker)
