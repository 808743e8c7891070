"""An output holds one model's answers, however its engine changes between runs or during one."""

import copy
import errno
import fcntl
import json
import shutil

import pytest
import tiny
import torch
from echo_engine import EchoEngine
from scripted import ScriptedEngine
from toy import ToyEngine

from framework import BaseInferEngine, EngineError, InvalidRequestError, load_engine, run_batch
from framework.backend import EngineOptions
from framework_scaffolding import BestOfN, ScaffoldingLlm

SHORT = {"max_tokens": 2, "seed": 0}


def run(files, engine, config=SHORT, **options):
    return run_batch(engine, files.source, files.output, config, use_tqdm=False, **options)


def refused(files, engine, message, config=SHORT, **options):
    before = files.output.read_bytes(), files.record.read_bytes()
    with pytest.raises(InvalidRequestError, match=message):
        run(files, engine, config, **options)
    assert (files.output.read_bytes(), files.record.read_bytes()) == before


def test_a_folder_is_known_by_every_weight_and_not_by_its_path(files, tmp_path, folder, model):
    files.write(["a"])
    with load_engine(folder, threads=1) as engine:
        run(files, engine)
    moved = shutil.copytree(folder, tmp_path / "moved")
    with load_engine(moved, threads=2, max_num_seqs=3, speculative="off", dtype="float32") as engine:
        assert run(files, engine).resumed == 1
    with load_engine(moved, enable_jump_forward=False) as engine:
        refused(files, engine, "option enable_jump_forward has changed", assume_same_engine=True)
    with load_engine(moved, kernels="reference") as engine:
        refused(files, engine, r"kernels was.*--assume-same-engine")

    trained = copy.deepcopy(model)
    trained.model.norm.weight.data[7] += 1
    with load_engine(moved) as stale:
        tiny.save(moved, trained)
        refused(files, stale, "the weights cannot be identified")
    with load_engine(moved) as engine:
        refused(files, engine, "the weights have changed", assume_same_engine=True)


def test_a_model_in_memory_is_known_by_its_weights_as_they_are_now(files, model):
    files.write(["a"])
    own, tokenizer = copy.deepcopy(model), tiny.byte_tokenizer()
    with load_engine(model, tokenizer=tokenizer) as first, load_engine(own, tokenizer=tokenizer) as second:
        run(files, first)
        assert run(files, second).resumed == 1
        with torch.no_grad():
            own.model.norm.weight[7] += 1
        refused(files, second, "the weights have changed")


def test_weights_that_were_copied_or_updated_resume_unasked_only_on_their_own_engine(files, folder, model):
    files.write(["a", "b", "c"])
    with load_engine(folder) as first, load_engine(model, "native", tokenizer=tiny.byte_tokenizer()) as second:
        first.update_weights(model)
        run(files, first, limit=1)
        assert run(files, first, limit=2).resumed == 1
        first.update_weights(model)
        refused(files, first, r"cannot be identified.*--assume-same-engine")
        assert run(files, first, assume_same_engine=True).resumed == 2

        run(files, second, overwrite=True, limit=1)
        assert run(files, second).resumed == 1


def test_what_cannot_be_identified_is_not_resumed_unasked(files):
    class Nameless(BaseInferEngine):
        infer, infer_async, seen, before = EchoEngine.infer, EchoEngine.infer_async, [], print

    files.write(["a"])
    run(files, Nameless())
    refused(files, Nameless(), "the weights cannot be identified")
    assert run(files, Nameless(), assume_same_engine=True).resumed == 1

    config = {"logits_processors": [lambda ids, logits: logits]}
    run(files, EchoEngine(), config, overwrite=True)
    refused(files, EchoEngine(), "the logits_processors cannot be identified", config)


def test_a_controllers_workers_and_functions_decide_the_answers(files):
    def llm(score, **workers):
        return ScaffoldingLlm(BestOfN(n=2, score=score), {"generation": ScriptedEngine("x"), **workers})

    files.write(["a"])
    with llm("likelihood", other=ScriptedEngine("x")) as first, llm("likelihood", other=EchoEngine()) as second:
        run(files, first)
        assert run(files, first).resumed == 1
        refused(files, second, "other backend was 'scripted'")
    with llm(lambda request, text: 1) as own:
        run(files, own, overwrite=True)
        refused(files, own, "the controller's code cannot be identified")


def test_a_backends_new_option_is_recorded_without_being_listed(files):
    class Options(EngineOptions):
        operational = ("workers",)
        style: str = "plain"
        workers: int = 1

    def engine(**options):
        made = ScriptedEngine("x")
        super(ScriptedEngine, made).__init__(made.info, made.capabilities, made.model_text, Options(**options))
        return made

    files.write(["a"])
    run(files, engine())
    assert run(files, engine(workers=2, style="plain")).resumed == 1
    refused(files, engine(style="loud"), "option style has changed")


def test_the_tokenizer_and_the_stop_ids_decide_the_answers(files):
    files.write(["a"])
    with ToyEngine() as first, ToyEngine(generation={"eos_token_id": 9}) as second:
        run(files, first)
        refused(files, second, r"eos_ids was \[1\] and is now \[1, 9\]")
    with ToyEngine(tokenizer=tiny.byte_tokenizer(adds_bos=True)) as engine:
        refused(files, engine, "the tokenizer has changed")


def test_the_context_may_change_unless_it_would_have_changed_an_answer(files, folder):
    files.write([{"prompt": "a" * 6}, {"prompt": "b" * 50}])
    with load_engine(folder, max_model_len=40) as short, load_engine(folder) as long:
        assert run(files, short).failed == 1
        assert run(files, long, retry_failed=True).failed == 0
        config = {"max_tokens": 40, "ignore_eos": True}
        run(files, short, config, overwrite=True)
        refused(files, long, "max_model_len was 40", config)


@pytest.mark.parametrize("change", ["weights", "adapter"])
def test_a_change_during_a_job_stops_it_before_the_other_models_first_row(files, folder, model, tmp_path, change):
    files.write([{"prompt": "good", "adapter": "tuned"}] * 6)
    for seed in range(2):
        tiny.random_adapter(tmp_path / f"lora{seed}", model, seed=seed)
    with load_engine(folder) as engine:
        engine.load_adapter("tuned", tmp_path / "lora0")
        infer_async, calls = engine.infer_async, iter(range(99))

        def changing(*arguments):
            if next(calls) == 3 and change == "weights":
                engine.update_weights(tiny.nudged(model))
            elif files.output.read_text().count("\n") == 3:
                engine.load_adapter("tuned", tmp_path / f"lora{int(change == 'adapter')}")
            return infer_async(*arguments)

        engine.infer_async = changing
        with pytest.raises(EngineError, match=f"stopped: .*{change}.* while the job ran"):
            run(files, engine, {"max_tokens": 8, "temperature": 0}, max_in_flight=1)
    assert len(files.read()) == 3 and len(set(files.read("response"))) == 1


@pytest.mark.parametrize("field", ["model", "weight_version"])
def test_a_server_whose_replies_name_another_model_stops_the_job(files, field):
    class Hosted(EchoEngine):
        async def infer_async(self, request, config):
            return (await super().infer_async(request, config)).model_copy(update={field: request.prompt})

    files.write([{"prompt": snapshot} for snapshot in ("may", "may", "june")])
    for _ in range(2):
        with pytest.raises(EngineError, match=f"{field} was 'may' and is now 'june'"):
            run(files, Hosted(), max_in_flight=1)
        assert files.read("prompt") == ["may", "may"]
    assert run(files, Hosted(), assume_same_engine=True).rows == 3


def test_an_image_file_may_turn_up_but_not_change(files, tmp_path):
    def save(name, shade):
        pytest.importorskip("PIL.Image").new("L", (1, 1), shade).save(tmp_path / name)

    files.write([{"prompt": "a", "images": [name]} for name in ("a.png", "b.png", "c.png")])
    save("a.png", 0)
    assert run(files, EchoEngine(), limit=2).failed == 1
    save("b.png", 0), save("c.png", 0)
    assert run(files, EchoEngine(), retry_failed=True).failed == 0
    save("b.png", 9)
    refused(files, EchoEngine(), "an image file has changed", limit=1)


@pytest.mark.parametrize("flocks", [(True, True), (False, False), (True, False), (False, True)])
def test_two_jobs_never_share_an_output_whichever_has_flock(files, tmp_path, monkeypatch, flocks):
    flock, works = fcntl.flock, iter([*flocks, False])

    def unreliable(*arguments):
        if not next(works):
            raise OSError(errno.ENOLCK, "No locks available")
        flock(*arguments)

    def second_job(_):
        with pytest.raises(InvalidRequestError, match="another job is writing"):
            run(files, EchoEngine(), overwrite=True)

    files.write(["a"])
    monkeypatch.setattr(fcntl, "flock", unreliable)
    assert run(files, EchoEngine(before=second_job)).failed == 0
    assert run(files, EchoEngine()).resumed == 1 and len(list(tmp_path.iterdir())) == 3


def test_overwrite_replaces_only_what_a_job_wrote(files):
    files.write(["a", "b"])
    run(files, EchoEngine())
    whole = files.output.read_text()
    labelled = "".join(json.dumps(row | {"label": 1}) + "\n" for row in files.read())
    for content in ['{"my": "own file"}\n', labelled, whole + "my notes", "\0binary"]:
        files.output.write_text(content)
        refused(files, EchoEngine(), "not as a job left it", overwrite=True)
    for content in ["{my notes", "\x1f\x8b\0\0binary"]:  # nor does resuming take these for a torn line
        files.output.write_text(content)
        refused(files, EchoEngine(), "holds no row of the input")
    for content in [whole + '{"_row": 3, "text": "c"}\n{"_r', '{"_row": 1, "te\0\0']:
        files.output.write_text(content)
        assert run(files, EchoEngine(), overwrite=True).resumed == 0 and files.output.read_text() == whole


@pytest.mark.parametrize("name", ["out.xlsx", "out.ZIP", "out.parquet.gz", "out.tar.gz"])
def test_an_output_named_as_a_format_that_is_not_written_is_refused(files, tmp_path, name):
    with pytest.raises(InvalidRequestError, match="end its name in"):
        run_batch(EchoEngine(), files.write(["a"])[0], tmp_path / name)
    assert list(tmp_path.iterdir()) == [files.source]
