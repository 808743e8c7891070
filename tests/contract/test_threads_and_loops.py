import asyncio
import gc
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from checks import one, token_ids, wait_until

from framework import EngineError, InferStats, load_engine

CONFIG = {"seed": 3, "max_tokens": 12}
PROMPTS = [f"{'word ' * index}end" for index in range(16)]


def test_threads_and_event_loops_share_one_engine(engine):
    def ask(index):
        if index % 2:
            return one(engine, PROMPTS[index], **CONFIG)
        return asyncio.run(engine.infer_async(PROMPTS[index], CONFIG))

    alone = [token_ids(ask(index)) for index in range(16)]
    with ThreadPoolExecutor(8) as threads:
        assert list(map(token_ids, threads.map(ask, range(16)))) == alone


def test_sync_calls_work_inside_a_running_loop(engine):
    async def cell():
        gathered = await asyncio.gather(engine.submit("Hi", CONFIG), engine.infer_async("Hi", CONFIG))
        return [one(engine, "Hi", **CONFIG), *gathered]

    for _ in range(3):
        first, *others = map(token_ids, asyncio.run(cell()))
        assert others == [first, first]


def test_global_state_is_left_alone(folder, backend):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        settings = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
        return generators, settings, logging.root.handlers[:], logging.root.level, signal.getsignal(signal.SIGINT)

    before = state()
    with load_engine(folder, backend, dtype="bfloat16") as engine:
        one(engine, "Hi", max_tokens=4)
    assert state() == before


def test_closing_fails_callers_and_frees_the_model(folder, backend):
    def load_and_close():
        engine = load_engine(folder, backend)
        stepper = weakref.ref(engine._loop._stepper)
        one(engine, "Hi", max_tokens=2)
        handles = [engine.submit("Hi", {"ignore_eos": True, "n": 64}) for _ in range(8)]
        engine.close()
        engine.close()
        for call in (handles[-1].result, lambda: one(engine, "Hi")):
            with pytest.raises(EngineError, match="closed"):
                call()
        gc.collect()
        assert stepper() is None
        return engine, handles

    kept = [load_and_close()]
    threads = psutil.Process().num_threads()
    kept += [load_and_close() for _ in range(3)]
    wait_until(lambda: psutil.Process().num_threads() <= threads)


def test_a_dropped_engine_finishes_its_handles_and_then_closes(folder, backend):
    engine = load_engine(folder, backend)
    thread, handle = engine._loop._thread, engine.submit("Hi", CONFIG)
    del engine
    gc.collect()
    assert handle.result().choices[0].finish_reason
    del handle
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_closing_again_after_an_interrupt_still_waits_for_the_step(folder, backend):
    engine = load_engine(folder, backend)
    stepper, inside, release = engine._loop._stepper, threading.Event(), threading.Event()
    run = stepper.run
    stepper.run = lambda plan: (inside.set(), release.wait(30), run(plan))[-1]
    _handle = engine.submit("Hi")
    inside.wait(30)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        engine.close()
    threading.Timer(0.1, release.set).start()
    engine.close()
    assert release.is_set()


FORK_THEN_EXIT_WHILE_BUSY = """
import os, sys
from framework import EngineError, load_engine

engine = load_engine(sys.argv[1], sys.argv[2])
engine.infer(["Hi"], {"max_tokens": 2})
inherited = engine.submit("Hi", {"n": 64, "ignore_eos": True})
if os.fork() == 0:
    for call in (inherited.result, lambda: engine.infer(["Hi"])):
        try:
            call()
        except EngineError as error:
            print(error)
    engine.close()
    del engine
    sys.exit(0)
inherited.cancel()
print(os.wait()[1], engine.infer(["Hi"], {"max_tokens": 2, "ignore_eos": True})[0].usage.completion_tokens)
busy = engine.submit("Hi", {"n": 64, "ignore_eos": True})
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_a_clear_error_and_both_exit_cleanly(folder, backend):
    command = [sys.executable, "-c", FORK_THEN_EXIT_WHILE_BUSY, folder, backend]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.count("does not survive a fork") == 2
    assert result.stdout.endswith("0 2\n")
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)


@pytest.mark.parametrize("fault", ["raises", "exits", "waits", "infers", "flushes"])
def test_a_callback_harms_no_request(engine, caplog, fault):
    def hold(_, scores):
        assert ready.wait(30)

    ready = threading.Event()
    handle = engine.submit("a", {"max_tokens": 1, "logits_processors": [hold]})
    other = engine.submit("b", CONFIG | {"ignore_eos": True})
    faults = {"raises": lambda: 1 / 0, "exits": sys.exit, "waits": other.result, "flushes": engine.flush_cache}
    handle.when_finished(faults.get(fault, lambda: engine.infer(["c"])))
    handle.when_finished((later := threading.Event()).set)
    ready.set()
    assert handle.result(30).usage.completion_tokens == 1 and later.wait(30)
    assert other.result(30).usage.completion_tokens == CONFIG["max_tokens"]
    assert "callback raised" in caplog.text


def test_a_logits_processor_that_waits_for_its_engine_fails_alone(engine):
    def wait(_, scores):
        assert ready.wait(30)
        other.result()

    ready = threading.Event()
    handle = engine.submit("a", {"max_tokens": 1, "logits_processors": [wait]})
    other = engine.submit("b", CONFIG | {"ignore_eos": True})
    ready.set()
    with pytest.raises(EngineError, match="cannot wait for its own engine"):
        handle.result(30)
    assert other.result(30).usage.completion_tokens == CONFIG["max_tokens"]


def test_a_metric_raises_to_its_own_caller(engine):
    class Faulty(InferStats):
        def update(self, response):
            raise KeyError(threading.current_thread().name)

    with pytest.raises(KeyError, match=threading.current_thread().name):
        engine.infer(["a"], CONFIG, [Faulty()])
    assert one(engine, "a", **CONFIG).choices
