import json
import sys

import pytest

from framework.apps.cli import main


@pytest.fixture
def files(tmp_path):
    """An input to write, and the output to read."""

    class Files:
        source, output, record = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "out.jsonl.job.json"

        def write(self, rows, name="in.jsonl"):
            self.source = tmp_path / name
            lines = rows if isinstance(rows, str | bytes) else "".join(json.dumps(row) + "\n" for row in rows)
            self.source.write_bytes(lines.encode() if isinstance(lines, str) else lines)
            return self.source, self.output

        def read(self, column=None):
            rows = [json.loads(line, parse_constant=pytest.fail) for line in self.output.read_text().splitlines()]
            return rows if column is None else [row.get(column) for row in rows]

    return Files()


@pytest.fixture
def command(folder, files, monkeypatch, capsys):
    def call(name, *arguments):
        shared = [str(files.source), str(files.output), "--model", str(folder)]
        monkeypatch.setattr(sys, "argv", ["framework-infer", name, *shared, *arguments])
        return main(), *capsys.readouterr()

    return call
