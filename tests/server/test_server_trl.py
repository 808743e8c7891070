"""TRL's trainer, sampling from the server."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import trl_runs

from framework import load_engine

KEY = "sesame"


@pytest.fixture
def server(serve, folder):
    with load_engine(folder, "native", threads=1, dtype="float32") as engine:
        yield serve(engine, api_key=KEY, enable_training_routes=True)


def test_trls_server_mode_with_lora(server, folder, tmp_path):
    import peft

    config = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url, "top_k": 5}
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    trainer = trl_runs.trained(folder, tmp_path, config=config, peft_config=lora, engine_options={"api_key": KEY})
    trl_runs.assert_on_policy(trainer)
    assert server.engine.weight_version == 3


def test_two_processes_train_and_one_is_killed_in_mid_update(server, folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    group |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    group["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    options = json.dumps({"base_url": server.url, "api_key": KEY})
    command = [sys.executable, trl_runs.__file__, folder, tmp_path, options]
    ranks = [subprocess.Popen(command, env=os.environ | group | {"RANK": each, "LOCAL_RANK": each}) for each in "01"]
    try:
        assert [each.wait(300) for each in ranks] == [-signal.SIGKILL, 0]
    finally:
        for each in ranks:
            each.kill()

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    for own, others in zip(first["rollouts"], second["rollouts"], strict=True):
        assert len({tuple(ids) for ids in own[0] + others[0]}) == 4  # one prompt, and no noise shared
    assert server.engine.weight_version == 4  # one upload for each step, and one for the last weights
    with load_engine(folder, base_url=server.url, api_key=KEY) as remote:
        (response,) = remote.infer(["Hi"], {"max_tokens": 4, "seed": 0, "logprobs": True})
    assert response.choices[0].model_dump(mode="json") == first["choice"] == second["choice"]
