import base64
import http.server
import io
import threading

import pytest
import tiny
import torch
from checks import bits, is_idle, one, token_ids, wait_until
from PIL import Image
from seeing import asking, assert_like_transformers, drawn, oracle_inputs, save_seeing_model

from framework import EngineError, InferRequest, InvalidRequestError, UnsupportedError, load_engine
from framework.pipeline.vision import pixels
from framework_native.vision.tower import Tower

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": True}
RED, BLUE, TALL = drawn("red"), drawn("blue"), drawn("green", (10, 40), "rectangle")
LEAD = "Words that fill a few blocks of the cache before the image. "
QUESTIONS = [asking(RED, "What?"), asking("No image."), asking("This ", TALL, " or ", BLUE, "?"), asking(BLUE, "What?")]


def saved(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def request(*parts):
    messages, images = asking(*parts)
    return InferRequest(messages, images=images)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("idefics3", "smolvlm", "llava", "gemma3")}
    return {family: (folder, *save_seeing_model(folder, family)) for family, folder in folders.items()}


@pytest.fixture(scope="module")
def native(checkpoints):
    with load_engine(checkpoints["idefics3"][0], "native", block_size=4, max_num_batched_tokens=7) as engine:
        yield engine


@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "llava", "gemma3"])
def test_images_beside_text_equal_transformers(checkpoints, family, backend):
    folder, model, processor = checkpoints[family]
    with load_engine(folder, backend) as engine:
        responses = engine.infer([InferRequest(messages, images=images) for messages, images in QUESTIONS], GREEDY)
        for (messages, images), response in zip(QUESTIONS, responses, strict=True):
            assert_like_transformers(model, oracle_inputs(processor, messages, images), response)

        rollout = InferRequest(prompt_token_ids=responses[2].prompt_token_ids, images=[TALL, BLUE])
        (score,) = engine.score([(rollout, token_ids(responses[2])[0])])
        assert score.is_greedy and score.logprob == pytest.approx(
            sum(t.logprob for t in responses[2].choices[0].logprobs.content), abs=1e-3
        )
        assert token_ids(one(engine, rollout, prompt_logprobs=0, **GREEDY)) == token_ids(responses[2])
        assert is_idle(engine)


def test_every_way_to_place_an_image_gives_one_prompt(native):
    url = f"data:image/png;base64,{base64.b64encode(saved(RED)).decode()}"
    text = {"type": "text", "text": "What?"}
    requests = [
        InferRequest([{"role": "user", "content": "What?"}], images=[RED]),
        InferRequest([{"role": "user", "content": "<image>What?"}], images=[saved(RED)]),
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}],
        [{"role": "user", "content": [{"type": "image", "image": RED}, text]}],
        InferRequest(prompt="user: <image>What?assistant:", images=[url]),
        InferRequest(prompt_token_ids=native.tokenize("<s>user: <image>What?assistant:"), images=[RED]),
    ]
    assert list(map(bits, native.infer(requests, GREEDY))) == [bits(one(native, request(RED, "What?"), **GREEDY))] * 6


def test_caches_tell_images_apart_by_their_pixels(checkpoints, native, monkeypatch):
    passes, features = [], Tower.features
    monkeypatch.setattr(Tower, "features", lambda *arguments: passes.append(1) or features(*arguments))
    native.flush_cache()
    red, blue, again = (
        one(native, request(LEAD, each, "What is it?"), **GREEDY)
        for each in (RED, BLUE, saved(RED, "WEBP", lossless=True))
    )
    first_image_token = red.prompt_token_ids.index(native.tokenize("<image>")[0])
    cached = [each.usage.prompt_tokens_details.cached_tokens for each in (red, blue, again)]
    assert cached == [0, first_image_token // 4 * 4, (red.usage.prompt_tokens - 1) // 4 * 4] and len(passes) == 2
    messages, images = asking(LEAD, RED, "What is it?")
    salted = one(native, InferRequest(messages, images=images, cache_salt="another client"), **GREEDY)
    assert (salted.usage.prompt_tokens_details.cached_tokens, len(passes), bits(salted)) == (0, 3, bits(red))
    with load_engine(checkpoints["idefics3"][0], "native", enable_prefix_caching=False) as cold:
        assert bits(one(cold, request(LEAD, BLUE, "What is it?"), **GREEDY)) == bits(blue) != bits(red) == bits(again)


def test_preempted_and_forked_requests_keep_their_images(checkpoints, native):
    requests, config = (
        [request(drawn((30 * n, 0, 0)), "What?") for n in range(8)],
        {"seed": 1, "n": 2, "max_tokens": 40, "logprobs": True},
    )
    with load_engine(checkpoints["idefics3"][0], "native", block_size=4, num_blocks=70) as small:
        assert list(map(bits, small.infer(requests, config))) == list(map(bits, native.infer(requests, config)))
        assert small.stats().preemptions and is_idle(small)


def test_text_goes_on_while_an_image_is_encoded_and_a_failed_tower_fails_one_request(native, monkeypatch):
    may_go_on = threading.Event()

    def stalled(*_):
        may_go_on.wait(30)
        raise torch.OutOfMemoryError("too big")

    monkeypatch.setattr(Tower, "features", stalled)
    handles = [native.submit(request(drawn((0, 9, n)), "What?"), GREEDY) for n in range(7)]
    assert one(native, "Hi", **GREEDY).text and native.stats().waiting == 7
    for handle in handles[1:]:
        handle.cancel()
    may_go_on.set()
    with pytest.raises(EngineError, match=r"the vision tower failed.*too big"):
        handles[0].result(30)
    wait_until(lambda: is_idle(native))


def test_new_weights_reach_the_tower_and_its_cache(checkpoints, tmp_path, backend):
    _, model, processor = checkpoints["llava"]
    changed, question = tiny.nudged(model, 5), request(RED, "What?")
    with load_engine(changed, backend, tokenizer=processor) as fresh:
        expected = bits(one(fresh, question, **GREEDY))
    changed.save_pretrained(tmp_path)
    for weights in (changed.state_dict(), tmp_path):
        with load_engine(checkpoints["llava"][0], backend) as engine:
            assert bits(one(engine, question, **GREEDY)) != expected
            engine.update_weights(weights)
            assert bits(one(engine, question, **GREEDY)) == expected


def test_a_bad_image_fails_its_own_request(native, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_IMAGE_PIXELS", 10_000)
    bad = {
        "No such file": "missing.png",
        "not a PNG, JPEG": b"plain text",
        "damaged": saved(RED)[:60],
        "at most 10,000 pixels": saved(drawn("red", (101, 100))),
        "factor of 200": saved(Image.new("RGB", (1, 300))),
    }
    requests = [{"messages": [{"role": "user", "content": "What?"}], "images": [each]} for each in [*bad.values(), RED]]
    *errors, good = native.infer(requests, GREEDY, return_exceptions=True)
    assert good.text and all(isinstance(error, InvalidRequestError) for error in errors)
    assert [cause for cause, error in zip(bad, errors, strict=True) if cause not in str(error)] == []
    with pytest.raises(InvalidRequestError, match="1 images, but the prompt has <image> 0 times"):
        native.submit(InferRequest(prompt="What?", images=[RED]))
    with pytest.raises(InvalidRequestError, match="1 images besides those in the messages, and 2 places"):
        InferRequest(asking(RED, RED)[0], images=[RED])


def test_a_rollout_is_not_scored_without_its_images(native):
    with pytest.raises(InvalidRequestError, match="image tokens but no images"):
        native.score([(native.tokenize(request(RED, "What?")), "a")])


@pytest.mark.parametrize("mode", ["I", "I;16B"])
def test_deep_pixels_keep_their_shade(mode):
    (image,) = InferRequest(prompt="", images=[Image.new("I", (2, 2), 77 * 257).convert(mode)]).images
    assert pixels.decode_image(image).getpixel((0, 0)) == (77, 77, 77)


@pytest.mark.parametrize("mode", ["I", "I;16"])
def test_integer_pixels_are_read_by_their_range_or_refused(mode):
    def shades(*values):
        image = Image.new("I", (len(values), 1))
        image.putdata(values)
        given = image if mode == "I" else saved(image.convert(mode))
        (url,) = InferRequest(prompt="", images=[given]).images
        assert pixels.decode_image(url) == pixels.decode_image(pixels.upright(url))
        return list(pixels.decode_image(url).tobytes()[::3])

    assert shades(0, 100, 255) == shades(0, 100 * 257, 0xFFFF) == [0, 100, 255]
    for values in [(0, 4095)] + [(-1, 9), (0, 1 << 16)] * (mode == "I"):
        with pytest.raises(InvalidRequestError, match="no known range"):
            shades(*values)


def test_a_users_text_is_no_placeholder(native):
    placeholder = native.tokenize("<image>")[0]
    plain, spelled = (native.tokenize(request(RED, text)) for text in ("a", "a <image>"))
    assert spelled.count(placeholder) == plain.count(placeholder)
    assert placeholder not in native.tokenize([{"role": "user", "content": "<image>"}])
    with pytest.raises(InvalidRequestError, match="1 images, but the messages have <image> 2 times"):
        native.tokenize(InferRequest([{"role": "user", "content": "<image><image>"}], images=[RED]))


def test_a_scored_context_keeps_its_images(native):
    red, blue = native.score([(request(image, "What?"), "a") for image in (RED, BLUE)])
    assert red.logprob != blue.logprob


def test_a_text_model_refuses_an_image(engine):
    assert not engine.capabilities.honours("images")
    with pytest.raises(UnsupportedError, match=r"takes images only for|has no vision tower"):
        engine.submit(request(RED, "What?"))


@pytest.fixture
def serve_file():
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda path, data: files.update({path: data}) or f"http://127.0.0.1:{server.server_port}{path}"
        server.shutdown()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 8
    data = saved(drawn("red", (10, 30)), "JPEG", exif=exif)
    return data, Image.open(io.BytesIO(data)).transpose(Image.Transpose.ROTATE_90)


def see_through():
    image = Image.new("RGBA", (4, 2), (0, 0, 0, 0))
    image.putpixel((0, 0), (255, 0, 0, 255))
    expected = Image.new("RGB", (4, 2), "white")
    expected.putpixel((0, 0), (255, 0, 0))
    return image, expected


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        turned(),
        (saved(see_through()[0]), see_through()[1]),
        (saved(see_through()[0], "GIF"), see_through()[1]),
        (saved(Image.new("I;16", (2, 2), 128 * 257)), Image.new("RGB", (2, 2), (128, 128, 128))),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), Image.new("RGB", (8, 8), "red")),
    ],
    ids=["turned", "transparent", "palette", "16 bits", "CMYK"],
)
def test_an_image_is_upright_and_rgb_however_it_is_passed(tmp_path, serve_file, data, expected):
    (path := tmp_path / "picture").write_bytes(data)
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    for image in InferRequest(
        prompt="", images=[path, str(path), data, url, serve_file("/a", data), Image.open(path)]
    ).images:
        for decoded in (pixels.decode_image(image), pixels.decode_image(pixels.upright(image))):
            assert (decoded.mode, decoded.size, decoded.tobytes()) == ("RGB", expected.size, expected.tobytes())


def test_a_failed_download_names_the_address_and_not_its_key(serve_file):
    with pytest.raises(InvalidRequestError, match=r"cannot download the image http://127.0.0.1:\d+/ab: status 404$"):
        InferRequest(prompt="", images=[serve_file("/a", b"") + "b?key=secret"])
