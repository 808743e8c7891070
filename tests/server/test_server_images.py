"""A client's string reaches no file or host that the operator has not named."""

import base64
import http.server
import io
import os
import threading

import pytest
from checks import one
from PIL import Image
from seeing import save_seeing_model

from framework import BaseInferEngine, ChatCompletionResponse, InferRequest, UsageInfo, load_engine

CHAT = "/v1/chat/completions"


def _png(colour):
    Image.new("RGB", (4, 4), colour).save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


RED = _png("red")
BARE = base64.b64encode(RED).decode()
DATA_URL = f"data:image/png;base64,{BARE}"


class Viewer(BaseInferEngine):
    """Keeps what it was asked."""

    def __init__(self):
        self.requests = []

    def infer(self, *_, **__):
        raise NotImplementedError

    async def infer_async(self, request, config=None):
        self.requests.append(request)
        usage = UsageInfo(prompt_tokens=1, completion_tokens=1, total_tokens=2)
        choice = {"message": {"content": "seen"}, "finish_reason": "stop"}
        return ChatCompletionResponse(model="viewer", choices=[choice], usage=usage)


def _saying(part):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]}


WAYS = {
    "part": lambda image: (CHAT, _saying({"type": "image_url", "image_url": {"url": image}})),
    "bare part": lambda image: (CHAT, _saying({"type": "image_url", "image_url": image})),
    "swift part": lambda image: (CHAT, _saying({"type": "image", "image": image})),
    "images": lambda image: (CHAT, {"messages": [{"role": "user", "content": "What?"}], "images": [image]}),
    "responses": lambda image: (
        "/v1/responses",
        {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": image}]}]},
    ),
    "messages": lambda image: ("/v1/messages", _saying({"type": "image", "source": {"type": "url", "url": image}})),
    "sglang": lambda image: ("/generate", {"text": "What?", "image_data": image}),
    "sglang batch": lambda image: ("/generate", {"text": ["What?"], "image_data": [[image]]}),
}


def _is_seen(served, image, way="images"):
    path, body = WAYS[way](image)
    served.engine.requests.clear()
    reply = served.http.post(path, json=body)
    assert reply.status_code == (200 if served.engine.requests else 400), reply.text
    return any(DATA_URL in request.model_dump_json() for request in served.engine.requests)


@pytest.fixture
def site():
    """Starts image hosts, which log the paths that they are asked for."""
    servers = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            target = "/loop" if self.path == "/loop" else self.path.partition("?to=")[2]
            self.send_response(302 if target else 200 if self.path.endswith(".png") else 404)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(RED + bytes(5000 if "large" in self.path else 0))

        def log_message(self, *_):
            pass

    def start():
        servers.append(server := http.server.HTTPServer(("127.0.0.1", 0), Handler))
        server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("way", WAYS)
def test_by_default_only_inline_images_are_taken(serve, site, tmp_path, way):
    served, host = serve(Viewer()), site()
    (file := tmp_path / "red.png").write_bytes(RED)
    for image in (DATA_URL, BARE, f"data:application/octet-stream;base64,{BARE[:20]}\n{BARE[20:]}"):
        assert _is_seen(served, image, way)
    for image in (str(file), file.as_uri(), f"http://{host.host}/red.png", f"HTTP://{host.host}/red.png", "data:,a"):
        assert not _is_seen(served, image, way)
    assert not host.paths


def test_a_part_cannot_carry_a_second_source(serve, tmp_path):
    served = serve(Viewer())
    (file := tmp_path / "red.png").write_bytes(RED)
    for part in ({"type": "image", "image": DATA_URL}, {"type": "image"}, {"type": "text", "text": "a"}):
        for key in ("path", "url", "image_url"):
            assert f"content.0.{key}" in served.refusal(CHAT, **_saying({**part, key: str(file)}))
    assert "input_image" in served.refusal(CHAT, **_saying({"type": "input_image", "image_url": str(file)}))


def test_files_are_read_only_inside_the_named_folders(serve, tmp_path):
    (public := tmp_path / "public").mkdir()
    (private := tmp_path / "public-not").mkdir()
    for folder in (public, private):
        (folder / "a red.png").write_bytes(RED)
    (public / "link.png").symlink_to(private / "a red.png")
    (public / "door").symlink_to(private)
    (public / "notes.txt").write_text("not an image")
    os.mkfifo(public / "pipe.png")
    served = serve(Viewer(), image_dirs=[public])
    for image in ("a red.png", str(public / "a red.png"), (public / "a red.png").as_uri()):
        assert _is_seen(served, image)
    outside = [str(private / "a red.png"), "../public-not/a red.png", "link.png", "door/a red.png"]
    for image in [*outside, f"{public.as_uri()}/%2e%2e/public-not/a%20red.png", "pipe.png", ".", "a\0", "notes.txt"]:
        assert not _is_seen(served, image)


def test_urls_are_fetched_only_from_the_named_hosts(serve, site):
    named, other = site(), site()
    served, root = serve(Viewer(), image_hosts=[named.host], max_body_bytes=4000), f"http://{named.host}"
    assert _is_seen(served, f"{root}/red.png")
    assert _is_seen(served, f"{root}/?to=/red.png")
    for image in (
        f"http://{other.host}/red.png",
        f"{root}/?to=http://{other.host}/red.png",
        f"{root}@{other.host}/red.png",
        f"{root}/?to=ftp://{named.host}/red.png",
        f"{root}/loop",
        f"{root}/missing",
    ):
        assert not _is_seen(served, image)
    assert not _is_seen(serve(Viewer(), image_hosts=["127.0.0.1"]), f"http://{other.host}/red.png")
    assert not other.paths
    path, body = WAYS["images"](f"{root}/large.png")
    assert "4000 bytes" in served.refusal(path, 413, **body)


def test_the_images_of_a_whole_request_count_against_the_limit(serve):
    served = serve(Viewer(), max_images=2)
    assert len(served.post("/generate", text=["a", "b"], image_data=[BARE, BARE])) == 2
    assert "--max-images" in served.refusal("/generate", text=["a", "b"], image_data=[BARE, [BARE, BARE]])


def test_a_model_sees_the_image_as_it_does_in_process(serve, tmp_path):
    save_seeing_model(tmp_path, "llava")
    asked, blue = {"max_tokens": 3, "temperature": 0, "logprobs": True}, base64.b64encode(_png("blue")).decode()

    def logprobs(choice):
        return [entry["logprob"] for entry in choice["logprobs"]["content"]]

    with load_engine(tmp_path, "native", threads=1) as engine:
        served = serve(engine)
        (own,) = one(engine, InferRequest([{"role": "user", "content": "What?"}], images=[RED]), **asked).choices
        for body in (
            WAYS["part"](DATA_URL)[1],
            WAYS["images"](BARE)[1],
            _saying({"type": "image"}) | {"images": [BARE]},
        ):
            assert logprobs(served.post(CHAT, **body, **asked)["choices"][0]) == logprobs(own.model_dump())
        assert logprobs(served.post(CHAT, **WAYS["part"](blue)[1], **asked)["choices"][0]) != logprobs(own.model_dump())
        assert "image" in served.refusal(CHAT, **WAYS["part"](BARE[:60])[1], **asked)

        raw = InferRequest(prompt="<image>What?", images=[RED])
        scored = one(engine, raw, **asked, prompt_logprobs=0)
        reply = served.post(
            "/generate",
            text=raw.prompt,
            image_data=BARE,
            sampling_params={"max_new_tokens": 3, "temperature": 0},
            return_logprob=True,
            logprob_start_len=len(scored.prompt_token_ids) - 2,
        )
    assert reply["output_ids"] == scored.choices[0].token_ids
    assert reply["meta_info"]["input_token_logprobs"][1:] == [
        [scored.prompt_logprobs[-1].logprob, scored.prompt_token_ids[-1], None]
    ]
