"""Frames and packed files in, and Parquet, CSV and compressed files out."""

import bz2
import csv
import datetime
import decimal
import gzip
import json
import lzma
import sys

import pytest
from echo_engine import EchoEngine

from framework import InvalidRequestError, UnsupportedError, read_output, run_batch
from framework.apps.jobs import destination
from framework.apps.jobs.reading import FileSource

pandas, pyarrow, openpyxl = map(pytest.importorskip, ["pandas", "pyarrow", "openpyxl"])
parquet, feather = map(pytest.importorskip, ["pyarrow.parquet", "pyarrow.feather"])

ROWS = [{"id": number, "q": f"Café {number},\nplease"} for number in range(70)]


class Rating(EchoEngine):
    async def infer_async(self, *arguments):
        response = await super().infer_async(*arguments)
        response.choices[0].message.content = '{"level": 3}'
        return response


def run(source, output, config=None, **options):
    options = {"field": "q", "use_tqdm": False} | options
    return run_batch(EchoEngine(), source, output, {"seed": 0} | (config or {}), **options)


def values(path, wanted="q", **options):
    return [row.value for row in FileSource(path, **options).rows([wanted])]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_job_resumes_on_the_same_rows_from_any_library(tmp_path):
    datasets, polars = pytest.importorskip("datasets"), pytest.importorskip("polars")
    run(ROWS, whole := tmp_path / "whole.jsonl")
    dataset = datasets.Dataset.from_list(ROWS[::-1]).select(range(69, -1, -1))
    dataset.save_to_disk(tmp_path / "saved")
    forms = [pandas.DataFrame(ROWS).set_index("id"), polars.DataFrame(ROWS), dataset, tmp_path / "saved"]
    for step, form in enumerate([*forms, pyarrow.Table.from_pylist(ROWS)]):
        assert run(form, tmp_path / "out.parquet", limit=14 * (step + 1)).resumed == 14 * step
        written = parquet.read_table(tmp_path / "out.parquet").to_pylist()
        assert written == [json.loads(line) for line in whole.read_text().splitlines()][: 14 * (step + 1)]
    with pytest.raises(InvalidRequestError, match="the input has changed"):
        run([*ROWS[:-1], {"id": 69, "q": "other"}], tmp_path / "out.parquet")
    for form, message in [(iter(ROWS), "collect"), (datasets.DatasetDict(train=dataset), "splits 'train'")]:
        with pytest.raises(InvalidRequestError, match=message):
            run(form, tmp_path / "other.jsonl")


def test_packed_files_give_the_plain_ones_rows(tmp_path):
    table, path = pyarrow.Table.from_pylist(ROWS), tmp_path / "in"
    lines = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
    for suffix, pack in {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": pyarrow.Codec("zstd")}.items():
        (packed := path.with_suffix(f".jsonl.{suffix}")).write_bytes(b"".join(map(pack.compress, [lines, lines])))
        assert values(packed) == ROWS * 2
        table.to_pandas().to_csv(plain := path.with_suffix(".csv"), index=False)
        (packed := path.with_suffix(f".csv.{suffix}")).write_bytes(pack.compress(plain.read_bytes()))
        assert values(packed) == values(plain)
        packed.write_bytes(packed.read_bytes()[:-20])
        with pytest.raises(InvalidRequestError, match="cut short"):
            values(packed)
    feather.write_feather(table, path, chunksize=30)
    assert values(path) == ROWS
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)
    assert values(path) == ROWS
    for orient in ("columns", "index", "split", "records"):
        table.to_pandas().to_json(path.with_suffix(".json"), orient=orient)
        assert values(path.with_suffix(".json")) == ROWS


def test_a_workbook_gives_its_table_with_its_types(tmp_path):
    day = datetime.datetime(2024, 2, 1)
    rows = [["q"], [], [None, "q", "when"], [None, 12, day], [], [None, "a_x000D_\nb", "#N/A"]]
    path = workbook(tmp_path / "in.xlsx", notes=[["Read me"]], data=rows)
    assert values(path) == [{"q": 12, "when": day}, {"q": "a\nb", "when": "#N/A"}]
    assert run(path, tmp_path / "out.parquet").failed == 0
    assert read_output(tmp_path / "out.parquet").q.tolist() == [12, "a\nb"]
    workbook(path, one=[["q"], ["a"]], two=[["q"], ["b"], ["#REF!"]])
    assert values(path, sheet="two") == [{"q": "b"}, {"q": None}]
    with pytest.raises(InvalidRequestError, match=r"'one', 'two'.*--sheet"):
        values(path)
    with pytest.raises(InvalidRequestError, match="reads as data"):
        values(workbook(path, one=[[1, "a"], [2, "q"], [3, "b"]]))


@pytest.mark.parametrize(
    ("text", "encoding", "is_clear"),
    [
        ("It\u2019s a café", "cp1252", True),
        ("Wie groß ist die Straße? Schön", "cp1252", True),
        ("Сколько будет два плюс два? Объясните ответ", "cp1251", True),
        ("日本の首都はどこですか。", "cp932", True),
        ("Où est la bibliothèque ? Très près", "cp1252", False),
        ("Größe", "mac_roman", False),
        ("café", "cp850", False),
        ("Kolik stojí čaj? Děkuji", "cp1250", False),
        ("中国的首都是哪里", "gbk", False),
    ],
    ids=ascii,
)
def test_an_encoding_is_taken_only_where_the_plausible_ones_agree(files, text, encoding, is_clear):
    path = files.write(f"id;q\r\n1;{text}\r\n".encode(encoding), "in.csv")[0]
    assert values(path, encoding=encoding) == [{"id": "1", "q": text}]
    if is_clear:
        assert values(path) == [{"id": "1", "q": text}]
    else:
        with pytest.raises(InvalidRequestError, match=r"line 2 reads as .*--encoding"):
            run(path, files.output)
        assert not files.output.exists()


def test_options_are_read_in_any_locales_numbers(files):
    def options(content):
        run_batch(engine := EchoEngine(), *files.write(content, "in.csv"), field="q", overwrite=True, max_in_flight=1)
        return [(config.temperature, config.max_tokens) for _, config in engine.seen]

    assert options("q;temperature;max_tokens\na;0,7;1.024\nb;1,000;2\u00a0000,00\nc;7E-1;8,0\n") == [
        *[(0.7, 1024), (1, 2000), (0.7, 8)]
    ]
    assert options('q,temperature,max_tokens\na,.5,"1,000"\n') == [(0.5, 1000)]
    with pytest.raises(InvalidRequestError, match=r"line 2: '1\.000' reads both as 1 and as 1000"):
        options("q;max_tokens\na;1.000\n")


def test_sharegpt_and_trl_rows_are_conversations_without_their_own_answer(files):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    rows = [{"conversations": turns, "system": "Be brief"}, {"prompt": chat, "completion": "Hello"}]
    pandas.DataFrame(rows).to_csv(table := files.source.with_suffix(".csv"))
    for source in (rows, table, pyarrow.Table.from_pandas(pandas.DataFrame(rows))):
        run_batch(engine := EchoEngine(), source, files.output, overwrite=True, max_in_flight=1)
        assert [request.messages for request, _ in engine.seen] == [chat, chat]


def test_columns_keep_their_types(tmp_path):
    frame = pandas.DataFrame(
        {
            "q": ["a", None, "c"],
            "count": pandas.array([2**60 + 1, None, 3], "Int64"),
            "small": pandas.Series([1.5, None, 2], dtype="float32"),
            "kind": pandas.Categorical(["x", "y", "x"]),
            "when": pandas.to_datetime([1, 2, None], utc=True).tz_convert("Asia/Tokyo"),
            "price": [decimal.Decimal("1.50"), None, decimal.Decimal("-20")],
            "blob": [b"\0", b"", None],
            "mixed": [1.5, True, {"a": "\ud800"}],
        }
    )
    output = tmp_path / "out.parquet"
    assert run(frame, output).failed == 1
    result = read_output(output)
    pandas.testing.assert_frame_equal(result[frame.columns], frame)
    assert result.error.notna().tolist() == [False, True, False] and result.mixed[1] is True
    assert values(output)[2]["mixed"] == {"a": "\ud800"}


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.jsonl.zst", "out.parquet", "out.csv", "out.tsv.gz"])
def test_any_output_comes_back_as_a_frame_with_the_original_text(tmp_path, name):
    texts = ["=1+1", "'=x", " @a", "-5", "- a\n- b", "NA", "007", "'plain"]
    engine, output = Rating(), tmp_path / name
    rows = [{"q": text, "=n": number} for number, text in enumerate(texts)]
    run_batch(engine, rows, output, {"json_schema": {"type": "object"}}, field="q", use_tqdm=False)
    frame = read_output(output)
    assert frame.q.tolist() == texts and frame["=n"].tolist() == list(range(8))
    assert frame.parsed.tolist() == [{"level": 3}] * 8 and frame.error.isna().all()
    if name == "out.csv":
        header, *cells = csv.reader(output.open(encoding="utf-8-sig", newline=""))
        assert header[1] == "'=n" and [row[0] for row in cells[:5]] == ["'=1+1", "''=x", "' @a", "-5", "'- a\n- b"]
    assert read_output(output.rename(tmp_path / f"moved-{name}")).q.tolist() == texts


def test_a_parquet_file_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    def dies(file, results):
        file.write(b"PAR1")
        raise KeyboardInterrupt

    run(ROWS, whole := tmp_path / "whole.parquet")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(destination, "write_parquet", dies)
        run(ROWS, output := tmp_path / "out.parquet")
    log = tmp_path / "out.parquet.job.jsonl"
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:31])[:-9])
    assert not output.exists() and len(read_output(output)) == 30
    assert run(ROWS, output).resumed == 30 and output.read_bytes() == whole.read_bytes()


def test_an_exported_file_is_replaced_only_as_its_job_left_it(tmp_path):
    (output := tmp_path / "out.csv").write_text("mine")
    with pytest.raises(InvalidRequestError, match="no job's output"):
        run(ROWS, output, overwrite=True)
    assert list(tmp_path.iterdir()) == [output]
    output.unlink()
    run(ROWS, output, limit=2)
    (tmp_path / "out.csv.job.jsonl").unlink()
    with pytest.raises(InvalidRequestError, match="is gone"):
        run(ROWS, output)
    assert run(ROWS, output, limit=3, overwrite=True).rows == 3
    output.write_bytes(edited := output.read_bytes() + b"my note")
    for overwrite in (False, True):
        with pytest.raises(InvalidRequestError, match="not as a job left it"):
            run(ROWS, output, overwrite=overwrite)
    assert output.read_bytes() == edited


def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch):
    path = workbook(tmp_path / "in.xlsx", one=[["q"], ["a"]])
    for module in ("pyarrow", "openpyxl", "pandas"):
        monkeypatch.setitem(sys.modules, module, None)
    for source, name, extra in [(ROWS, "out.parquet", "parquet"), (path, "out.jsonl", "data")]:
        with pytest.raises(UnsupportedError, match=rf"pip install '\.\[{extra}\]'"):
            run(source, tmp_path / name)
    assert list(tmp_path.iterdir()) == [path] and run(ROWS, tmp_path / "out.csv.gz").rows == 70


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
@pytest.mark.parametrize("index", [[2, 0, 1], ["x", "y", "007"], range(4, 10, 2)], ids=["shuffled", "texts", "range"])
def test_answers_line_up_with_a_frame_that_has_its_own_index(tmp_path, index, suffix):
    frame = pandas.DataFrame({"q": ["a", "b", "c"]}, index=index)
    frame.to_parquet(tmp_path / "in.parquet")
    feather.write_feather(frame, tmp_path / "in.feather")
    for orient in ("columns", "index", "split"):
        frame.to_json(tmp_path / f"{orient}.json", orient=orient)
    for number, source in enumerate([frame, pyarrow.Table.from_pandas(frame), *sorted(tmp_path.iterdir())]):
        run(source, output := tmp_path / f"{number}{suffix}")
        assert frame.assign(response=read_output(output).response).response.str[0].tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_ids_that_parquet_holds_as_a_range_are_kept(tmp_path, suffix):
    pandas.DataFrame({"q": ["a"] * 70}, index=pandas.RangeIndex(1, 71, name="id")).to_parquet(tmp_path / "in.parquet")
    run(tmp_path / "in.parquet", output := tmp_path / f"out{suffix}")
    assert read_output(output).id.tolist() == list(range(1, 71))


def test_a_leftover_index_column_stays_a_column(tmp_path):
    frame = pandas.DataFrame({"q": ["a", "b"], "__index_level_0__": [1, 0]})
    run(frame, output := tmp_path / "out.parquet")
    assert read_output(output)[frame.columns].equals(frame)
