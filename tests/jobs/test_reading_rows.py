import csv
import datetime
import gzip
import io
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import InvalidRequestError
from framework.apps.jobs import json_rows, reading, table_rows
from framework.apps.jobs.reading import FileSource, read_rows
from framework.apps.jobs.row import as_json

ROWS = [{"id": "1", "prompt": 'café, "au"; lait\nplease'}, {"id": "2", "prompt": "a\u2028b"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def read(files, name, content, **options):
    return list(FileSource(files.write(content, name)[0], **options).rows(["prompt"]))


SAVED = {
    "lines.jsonl": LINES,
    "joined.jsonl": LINES.replace("}\n", "}\n\n\ufeff"),
    "lines.json": LINES,
    "lines.data": LINES,
    "list.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "clean.csv": table(),
    "semicolons.CSV": table(";"),
    "tabs.tsv": table("\t"),
    "unicode.txt": table("\t"),
    "columns.json": json.dumps({name: {at: row[name] for at, row in enumerate(ROWS)} for name in ROWS[0]}),
    "index.json": json.dumps(dict(enumerate(ROWS)), indent=1),
    "split.json": json.dumps({"columns": [*ROWS[0]], "index": [0, 1], "data": [[*row.values()] for row in ROWS]}),
    "tabs.csv": table("\t"),
    "excel.csv": "sep=;\n" + table(";"),
    "title.csv": "Prompt,\nSaved today, by me\n,\n" + table() + ",\n\n",
    "joined.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
    "trailing.csv": table().replace('"\n', '",\n').replace("b\n", "b,\n"),
    "fenced.csv": f"```csv\n{table()}```\n",
    "typed.csv": table().replace("id,", '"id", ').replace("1,", "1, ").replace("2,", "2, "),
    "spaced.csv": table().replace("id,prompt", " id , prompt ,"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(files, name):
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
        assert [row.value for row in read(files, name, SAVED[name].replace("\n", newline).encode(encoding))] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'"a"\n\n{"b\n5\n"\xe9"\n"c"', {1: "a", 3: "not valid", 4: "not 5", 5: "UTF-8", 6: "c"}),
        ("a.jsonl", '"a"\n' + "[" * 200 + "]" * 200 + "\n" + "[" * 9999, {1: "a", 2: "too deep", 3: "too deep"}),
        ("a.json", '[\n"a",\n\n null, "b"]', {2: "a", 4: "b"}),
        ("a.txt", b" a \n\n\xe9\n", {1: " a ", 3: "UTF-8"}),
        ("a.csv", 'id,prompt\n1,"a\nb, c"\n3,d\n4,e,f\n', {2: "a\\nb, c", 4: "'d'", 5: "3 cells"}),
        ("a.csv", "id,prompt,note\n1,a, b,\n2,c,\n", {2: "4 cells", 3: "'c'"}),
        ("a.csv", "id,prompt,\n1,a, b\n2,c,\n", {2: "3 cells", 3: "'c'"}),
        ("a.csv", "prompt\nClassify: image, prompt, audio\nHi, you\nOne, two\n", {2: "Classify", 3: "Hi,", 4: "One,"}),
        ("a.csv", '"the\nid",prompt,"a, b"\n1," x",y\n', {3: "{'the\\nid': '1', 'prompt': ' x', 'a, b': 'y'}"}),
        ("a.tsv", 'id\tprompt\n1\t"def f():\n\treturn 1"\n', {2: "return 1"}),
        ("a.tsv", 'id\tprompt\n1\t"To be\n2\tLast\n', {2: '"To be', 3: "Last"}),
        ("a.csv", 'prompt\na\n""\n\nb\n', {2: "'a'", 3: "''", 5: "'b'"}),
        ("a.tsv", 'prompt\tid\n"Hi" she said\t1\n', {2: '"Hi" she said'}),
        ("a.csv", 'Prompt\nHello, you; there\n"a, b"\n', {2: "Hello, you; there", 3: "'a, b'"}),
        ("a.csv", "prompt\nHi\nRead this, prompt, and answer\nBye\n", {2: "Hi", 3: "Read this, prompt", 4: "Bye"}),
        ("a.csv", 'prompt\nHi\n"Fill in:\n| prompt | reply |\n| a | b |"\n', {2: "Hi", 3: "| a | b |"}),
        ("a.csv", "Prompt\n\nid;prompt\n1;a\n2;b\n", {4: "'prompt': 'a'", 5: "'prompt': 'b'"}),
        ("a.csv", "id,prompt\n1," + "x" * 200_000, {2: "x" * 200_000}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_has_its_line_and_costs_no_other(files, name, content, expected):
    limit = csv.field_size_limit()
    found = {row.line: row.problem or str(row.value) for row in read(files, name, content, encoding="utf-8")}
    assert found.keys() == expected.keys() and all(expected[line] in found[line] for line in found)
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id;question\n1;Hi\n", "line 1 has 'id', 'question'"),
        ("a.csv", 'id,prompt\n1,a\n2,"c\n3,d\n', "line 3: a quoted cell is not closed"),
        ("a.tsv", 'id\tprompt\n1\t"a\nb"\n2\t"Hi" she said\n', "line 4: a quoted cell"),
        ("a.csv", "1,image,a\n2,prompt,b\n3,audio,c\n", "the line above it reads as a row"),
        ("a.csv", "Hi\nBye\nprompt\nLast\n", "the line above it reads as a row"),
        ("a.csv", "Prompt\nid;prompt\n1;a\n2;b\n", "could each be the header"),
        ("a.csv", 'prompt\nHi, you\n"To be\nName a river\nA pipe of 12"\n', "lines 3 to 5: .*--quoting"),
        ("a.csv", "prompt,a,a\n", "2 columns named 'a'"),
        ("a.csv", "prompt\nHi".encode("utf-16-le"), "NUL"),
        ("a.txt", "Hi".encode("utf-16") + b"\x00\xd8a\x00", "UTF-16"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.jsonl.gz", gzip.compress(b'"a"', mtime=0)[:-6], "cut short"),
        ("a.arrow", b"ARROW1\0\0 no", "as Arrow"),
        ("a.csv", "prompt\ncafé\n".encode() + b"caf\xe9\n", "line 3: .*other lines are"),
        ("a.json", '[\n"a",\n{"b": }]', "line 3: not valid JSON"),
        ("a.json", '["a"\n"b"]', "line 2: not valid JSON"),
        ("a.json", '["a",', "not valid JSON"),
        ("a.json", '["a"]\n["b"]', "more follows"),
        ("a.parquet", b"PAR1 no", "as Parquet"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(files, name, content, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(files, name, content)


@pytest.mark.parametrize("delimiter", ",\t;")
def test_stray_quotes_that_could_swallow_rows_are_refused_until_the_quoting_is_named(files, delimiter):
    content = 'id,prompt\n1,"To be\n2,Name a river\n3,A pipe of 12"\n4,Last\n'.replace(",", delimiter)
    with pytest.raises(InvalidRequestError, match=r"lines 2 to 4: .*--quoting"):
        read(files, "a.csv", content)
    assert [row.value["id"] for row in read(files, "a.csv", content, quoting="csv")] == ["1", "4"]
    rows = read(files, "a.csv", content, quoting="none")
    assert [row.value["prompt"] for row in rows] == ['"To be', "Name a river", 'A pipe of 12"', "Last"]


def test_a_bad_table_is_read_a_fixed_number_of_times(files, monkeypatch):
    lines, usual = [], table_rows.bounded_lines
    monkeypatch.setattr(table_rows, "bounded_lines", lambda *each: (lines.append(1) or line for line in usual(*each)))
    assert len(read(files, "a.tsv", "id\tprompt\n" + '1\t"a""b\n' * 500)) == 500
    assert len(lines) < 4 * 500


cells = st.text('a1 ,;\t|"\n\ufeff', max_size=6)


@settings(max_examples=60)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"), st.sampled_from([1, 3]))
def test_what_the_csv_module_writes_is_read_back(pairs, delimiter, width):
    rows = [dict([("prompt", "x" + one), ("a", other), ("b", one)][:width]) for one, other in pairs]
    text = io.StringIO(table(delimiter, rows))
    assert [row.value for row in table_rows.table_rows(text, "a.csv", ["prompt"], "csv")] == rows


def test_parquet_values_become_json(files):
    pyarrow = pytest.importorskip("pyarrow")
    row = {"prompt": "Hi", "day": datetime.date(2024, 2, 1), "blob": b"\0\1", "odds": float("nan"), "ids": [1, 2]}
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist([row] * 70), files.source)
    rows = list(read_rows(files.source))
    assert (len(rows), rows[-1].line) == (70, 70)
    assert as_json(rows[0].value) == {"prompt": "Hi", "day": "2024-02-01", "blob": "AAE=", "odds": None, "ids": [1, 2]}


words = st.text('a"\\\n],\U0001f600', max_size=4)
numbers = st.floats(allow_nan=False) | st.integers()
items = st.lists(numbers | words | st.dictionaries(words, numbers, max_size=2), max_size=4)


@settings(max_examples=60)
@given(items, st.integers(1, 9), st.sampled_from([None, 1]))
def test_a_json_list_is_the_same_wherever_its_reads_end(values, length, indent):
    text = io.StringIO(json.dumps(values, indent=indent))
    with mock.patch.object(json_rows, "_READ_LENGTH", length):
        rows = list(reading.json_document(text, "a.json", ""))
    assert [row.value for row in rows] == [value if isinstance(value, str | dict) else None for value in values]
