"""A change to the model takes its turn among the requests, also on a backend that is written with asyncio."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from checks import token_ids, wait_until
from tiny import byte_tokenizer

from framework import Capabilities, EngineInfo
from framework.backend import AsyncEngine, EngineOptions, LoopThread, ModelText, Token

BEAMS = {"num_beams": 2, "max_tokens": 3}


class Repeater:
    """Its likeliest token is `favourite`. It writes nothing until `may_write`."""

    running = 0

    def __init__(self):
        self.favourite, self.may_write = 70, threading.Event()

    async def generate(self, generation, index):
        await asyncio.to_thread(self.may_write.wait, 30)
        generation.emit(index, Token(self.favourite, -0.1, [(self.favourite, -0.1), (60, -5.0), (61, -6.0)]))

    async def prefer(self, favourite):
        self.favourite = favourite


def test_a_search_runs_wholly_before_a_change_or_wholly_after_it():
    tokenizer, worker = byte_tokenizer(), Repeater()
    info = EngineInfo(backend="repeater", version="1", model="none", max_model_len=256)
    text = ModelText(tokenizer=tokenizer, generation_config={}, vocab_size=len(tokenizer), context=256)
    capabilities = Capabilities(exact=Capabilities.everything().exact | {"num_beams"})
    engine = AsyncEngine(LoopThread("repeater"), worker, info, capabilities, text, EngineOptions())
    with engine, ThreadPoolExecutor() as threads:
        early = engine.submit("Hi", BEAMS)
        change = threads.submit(engine.between_requests, lambda: worker.prefer(80))
        wait_until(lambda: engine._searches._held is not None)
        late, dropped = engine.submit("Hi", BEAMS), engine.submit("Hi", BEAMS)
        dropped.cancel()
        worker.may_write.set()
        change.result(30)
        assert [token_ids(handle.result(30)) for handle in (early, late)] == [[[70] * 3], [[80] * 3]]
