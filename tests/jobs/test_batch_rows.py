"""What a row asks for, and what is written for it."""

import base64
import json

import pytest
import tiny
from echo_engine import EchoEngine
from scripted import ScriptedEngine

from framework import (
    Capabilities,
    InferRequest,
    InvalidRequestError,
    RequestConfig,
    UnsupportedError,
    load_engine,
    run_batch,
)
from framework.apps.jobs.batch_task import row_seed
from framework_scaffolding import ScaffoldingLlm


def user(text):
    return [{"role": "user", "content": text}]


def asked(files, rows, name="in.jsonl", config=None, **options):
    run_batch(engine := EchoEngine(), *files.write(rows, name), config, max_in_flight=1, overwrite=True, **options)
    return engine.seen


def test_each_row_gets_the_engines_own_answer_and_keeps_its_columns(files, engine):
    rows = [{"messages": user("Hi"), "tag": [1]}, {"prompt": "Once", "max_tokens": 2}, {"prompt_token_ids": [5, 6]}]
    summary = run_batch(engine, *files.write(rows), {"max_tokens": 5, "seed": 7}, per_row="max_tokens")
    assert (summary.rows, summary.resumed, summary.failed) == (3, 0, 0)
    for index, (row, line) in enumerate(zip(rows, files.read(), strict=True)):
        request = {name: value for name, value in row.items() if name in InferRequest.model_fields}
        (alone,) = engine.infer([request], {"max_tokens": row.get("max_tokens", 5), "seed": row_seed(7, index)})
        usage = alone.usage.model_dump(include={"prompt_tokens", "completion_tokens", "total_tokens"})
        assert line == {**row, "response": alone.text, "finish_reason": alone.choices[0].finish_reason, "usage": usage}


def test_identical_rows_differ_unless_they_bring_a_seed(files, engine):
    run_batch(engine, *files.write([{"prompt": "a"}] * 3 + [{"prompt": "a", "seed": 1}] * 2), {"max_tokens": 12})
    answers = files.read("response")
    assert len(set(answers)) == 4 and answers[3] == answers[4]


def test_choices_are_written_where_there_is_more_to_tell(files):
    rows = [{"prompt": "a"}, {"prompt": "a", "n": 2}, {"prompt": "a", "logprobs": True}]
    run_batch(ScriptedEngine("x\u2028"), *files.write(rows))
    plain, several, scored = files.read("choices")
    assert plain is None and [choice["message"]["content"] for choice in several] == ["x\u2028"] * 2
    assert scored[0]["logprobs"]["content"][0]["logprob"] == -1


def test_bad_rows_become_errors_with_their_lines(files, engine):
    bad = ['{"prompt": ', '{"prompt": "a", "images": ["no.png"]}', r'{"prompt": "\ud800"}', '{"prompt": "a", "n": 0}']
    text = "\n".join(['{"prompt": "a", "x": NaN}', "", *bad, json.dumps({"prompt": "x" * 600}), "{}", '"b"'])
    summary = run_batch(engine, *files.write(text), {"max_tokens": 2})
    errors = {error["line"]: error["message"] for error in files.read("error") if error}
    causes = {3: "not valid JSON", 4: "no.png", 5: "Unicode", 6: "n: ", 7: "600 tokens", 8: "no messages or prompt"}
    assert errors.keys() == causes.keys() and all(causes[line] in errors[line] for line in causes)
    assert (summary.rows, summary.failed, summary.first_failure[:7]) == (8, 6, "line 3:")
    assert run_batch(engine, files.source, files.output, {"max_tokens": 2}).resumed == 8


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"Question": "Hi", "prompt": "no"}, {"field": "question"}, {"messages": user("Hi")}),
        ({"q": 12}, {"field": "q", "raw": True}, {"prompt": "12"}),
        ({"q": user("Hi")}, {"field": "q"}, {"messages": user("Hi")}),
        ("Hi", {"template": "Q: {text}"}, {"messages": user("Q: Hi")}),
        (
            {"a b": "{n}", "n": ["é"]},
            {"template": '{A B} {{n}} {n} {"k": 1}'},
            {"messages": user('{n} {n} ["é"] {"k": 1}')},
        ),
        (user("Hi"), {"system": "S"}, {"messages": [{"role": "system", "content": "S"}, *user("Hi")]}),
        ({"messages": [{**user("Hi")[0], "tool_calls": None}], "prompt": None}, {}, {"messages": user("Hi")}),
        ({"PROMPT": "Hi", "adapter": "a", "id": 4}, {}, {"prompt": "Hi", "adapter": "a", "id": 4}),
    ],
)
def test_the_request_that_a_row_makes(files, row, options, expected):
    assert asked(files, [row], **options)[0][0] == InferRequest(**expected)


def test_a_tables_cells_set_options_and_empty_ones_do_not(files, caplog):
    text = 'Messages;Max Tokens;stop;seed;n\n"[{""role"":""user"",""content"":""Hi""}]";3;"[""a"",""b""]";;x\n'
    ((request, config),) = asked(files, text, "in.csv", {"top_k": 2, "seed": 1}, keep=["n"])
    assert request.messages == user("Hi")
    assert (config.max_tokens, config.top_k, config.stop, config.seed) == (3, 2, ["a", "b"], row_seed(1, 0))
    assert "options 'max_tokens', 'stop';" in caplog.text


def test_a_rows_constraint_replaces_the_jobs(files):
    ((_, config),) = asked(
        files, [{"prompt": "a", "regex": "[1]"}], config={"json_schema": {"type": "object"}}, per_row=["regex"]
    )
    assert (config.regex, config.json_schema) == ("[1]", None)


@pytest.mark.parametrize(
    ("row", "config", "flag"),
    [
        ({"prompt": "a", "Temperature": 21}, {"temperature": 0}, "--temperature is given too; --keep temperature"),
        ({"prompt": "a", "n": 12}, RequestConfig(n=1), "--per-row n"),
        ({"prompt": "a", "seed": 3}, {"seed": 3}, "--seed"),
        ({"prompt": "a", "stop": "Main St"}, {"stop": "."}, "--stop"),
        ({"prompt": "a", "grammar": "good"}, {"regex": "a"}, "--regex"),
        ({"custom_id": "r", "body": {"messages": user("a"), "top_p": 1}}, {"top_p": 0.5}, "out of the bodies"),
    ],
)
def test_neither_a_column_nor_a_flag_wins_unasked(files, row, config, flag):
    with pytest.raises(InvalidRequestError, match=f"line 2: .*{flag}"):
        run_batch(engine := EchoEngine(), *files.write([{"prompt": "a"}, row]), config)
    assert not engine.seen


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [("21", {"keep": ["temperature"]}, 0), ("21", {"per_row": ["temperature"]}, 21), ("0.0", {}, 0)],
)
def test_the_ways_out_of_a_column_that_is_named_like_a_flag(files, cell, options, expected):
    seen = asked(files, f"prompt,temperature\na,{cell}\nb,\n", "in.csv", {"temperature": 0}, **options)
    assert [config.temperature for _, config in seen] == [expected, 0]


def test_a_cell_holds_messages_as_json_or_as_pandas_writes_them(files):
    texts = ['[{"a": 1}]', "[1, 2]", "[role: user]"]
    cells = [json.dumps(user("Hi")), repr(user("Hi")), *texts, "[{'role': 'user', 'content': 'a'}\n {'role': 'x'}]"]
    table = "id,chat\n" + "".join('1,"{}"\n'.format(cell.replace('"', '""')) for cell in cells)
    seen = asked(files, table, "in.csv", field="chat")
    assert [request.messages for request, _ in seen] == [user("Hi"), user("Hi"), *map(user, texts)]
    assert "looks like a list of messages" in files.read("error")[-1]["message"]
    assert asked(files, table, "in.csv", template="{chat}")[0][0].messages == user(cells[0])
    assert asked(files, [{"chat": cells[0]}], field="chat")[0][0].messages == user(cells[0])


def test_images_are_found_beside_the_input(files, tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGB", (2, 2))
    image.save(tmp_path / "a.png")
    rows = [{"messages": user("Hi"), "images": images} for images in ("a.png", ["a.png"], [{"path": "a.png"}])]
    for part in ({"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "image", "path": "a.png"}):
        rows.append({"messages": user([part, {"type": "text", "text": "Hi"}])})
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    assert [request.images for request, _ in asked(files, rows)] == [[url]] * 5


def test_openais_batch_format(files, caplog):
    def row(url="/v1/chat/completions", **body):
        return {"custom_id": "r", "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}

    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}
    rows = [
        row(messages=user("Hi"), max_completion_tokens=4, response_format=schema, user="me"),
        row("/v1/completions", prompt="Once", logprobs=2),
        row("/v1/embeddings", input="Hi"),
        row(messages=user("Hi"), temprature=1),
    ]
    (request, chat), (_, completion) = asked(files, rows)
    assert (request.id, chat.max_tokens, chat.json_schema, completion.top_logprobs) == ("r", 4, {"type": "integer"}, 2)
    assert files.read("custom_id") == ["r"] * 4 and "gpt-4o" in caplog.text
    route, typo = (error["message"] for error in files.read("error")[2:])
    assert "/v1/embeddings" in route and "did you mean 'temperature'" in typo


def test_a_body_may_hold_whatever_the_server_takes(files):
    extras = [{"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}, "service_tier": "auto"}]
    rows = [{"custom_id": "r", "body": {"messages": user("Hi"), "prompt_cache_key": "k", **each}} for each in extras]
    assert [config.choices for _, config in asked(files, rows)] == [["a"], ["a"]]


def test_a_developer_message_in_openais_format_is_a_system_one(files):
    body = {"messages": [{"role": "developer", "content": "Be brief."}, *user("Hi")]}
    ((request, _),) = asked(files, [{"custom_id": "r", "body": body}])
    assert request.messages[0] == {"role": "system", "content": "Be brief."}


def test_another_tools_name_for_an_option_is_not_passed_over_in_silence(files, caplog):
    asked(files, [{"messages": user("Hi"), "max_completion_tokens": 4, "do_sample": True}], keep=["do_sample"])
    assert "'max_completion_tokens' is only kept as data" in caplog.text and "do_sample" not in caplog.text


def test_a_controllers_details_are_written(files):
    with ScaffoldingLlm("majority-vote:n=3", ScriptedEngine("It is 4.")) as llm:
        run_batch(llm, *files.write(["Hi"]))
    assert files.read("choices")[0][0]["details"]["votes"] == {"4": 3}


def test_a_chat_model_is_warned_once_of_raw_prompts_and_a_base_model_continues_texts(files, caplog):
    paths = files.write([{"prompt": "a"}] * 3)
    run_batch(ScriptedEngine("x"), *paths)
    run_batch(ScriptedEngine("x"), *paths, raw=True, overwrite=True)
    base = ScriptedEngine("x", tiny.byte_tokenizer(template=None))
    run_batch(base, *paths, overwrite=True)
    run_batch(base, *paths, field="prompt", overwrite=True)
    assert caplog.text.count("chat model") == 1
    assert {generation.request.prompt_text for generation in base.generations} == {"a"}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "a"}, {"prompt": "b", "response": "c"}], {}, "line 2: .* 'response' too.*--output-prefix"),
        ([{"question": "a"}], {}, "has 'question'.*--field"),
        ([{"question": "a"}], {"field": "q"}, "no column 'q'"),
        ([{"Q": "a", "q ": "b"}], {"field": "q"}, "could each be"),
        ([{"q": "a"}], {"template": "{q.__class__}"}, "no column 'q.__class__'"),
        ([{"q": "a"}], {"template": "Q:"}, "names no column"),
        ([{"q": "a"}], {"template": "{q}", "field": "q"}, "not both"),
        ([{"prompt": "a"}], {"system": "S"}, "needs messages"),
        ([{"prompt": "a"}], {"limit": 0}, "limit"),
        ([], {}, "no rows"),
    ],
)
def test_a_mistake_is_refused_before_any_work_and_leaves_no_file(files, tmp_path, rows, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        run_batch(engine := EchoEngine(), *files.write(rows), **options)
    assert not engine.seen and list(tmp_path.iterdir()) == [files.source]


def test_an_option_that_the_backend_lacks_is_refused_once(files):
    with pytest.raises(UnsupportedError, match="top_k"):
        run_batch(ScriptedEngine("x", capabilities=Capabilities()), *files.write(["a"]), {"top_k": 3})
    assert not files.output.exists()


def test_a_prefix_sets_the_added_columns_apart(files):
    asked(files, [{"prompt": "a", "response": "old", "error": "old"}], config={"seed": 0}, output_prefix="new_")
    assert files.read("response") == ["old"] and files.read("new_response") == [f"a|{row_seed(0, 0)}"]
    assert run_batch(EchoEngine(), files.source, files.output, output_prefix="new_").failed == 0


def test_answers_that_ran_out_of_tokens_are_counted(files, command):
    paths = files.write([{"prompt": "a", "max_tokens": 2}, {"prompt": "b"}, {"prompt": "c", "max_tokens": 1}])
    assert run_batch(ScriptedEngine("hello"), *paths, output_prefix="new_").cut_off == 2
    flags = ["--max-tokens", "2", "--per-row", "max-tokens", "--ignore-eos", "--overwrite"]
    assert "3 ran out of tokens" in command("batch", *flags)[2]


def test_a_bad_adapter_flag_is_refused(files, command):
    files.write(["a"])
    assert "two adapters are named 'a'" in command("batch", "--adapter", "a=one", "--adapter", "a=two")[2]
    assert "takes NAME=PATH" in command("batch", "--adapter", "folder")[2]


def test_the_command_reports_on_stderr_and_exits_with_1_for_a_failed_row(files, command, folder):
    files.write("Q,answer\nHi,1\n,2\nBye,3\n", "in.csv")
    flags = ["--template", "Q: {q}", "--max-tokens", "4", "--temperature", "0"]
    assert command("batch", *flags, "--limit", "1")[:2] == (0, "")
    with load_engine(folder) as engine:  # Python goes on with the command's job
        run_batch(
            engine, files.source, files.output, {"max_tokens": 4, "temperature": 0}, template="Q: {q}", use_tqdm=False
        )
        assert files.read("response")[2] == engine.infer(["Q: Bye"], {"max_tokens": 4, "temperature": 0})[0].text
    status, _, error = command("batch", *flags, "--top-k", "3")
    assert (status, error.count("\n"), "top_k was unset and is now 3" in error) == (2, 1, True)
    status, _, error = command("batch", "--field", "q", "--max-tokens", "4", "--overwrite")
    assert status == 1 and "3/3" in error and "1 failed, first line 3: the prompt is empty" in error
