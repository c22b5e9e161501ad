"""A small file that holds far too much is refused before much of it is unpacked, and odd names give a message."""

import gzip
import json
import os
import zipfile

import pytest
import yaml
from typer.testing import CliRunner

from support import oversized, tiny
from support.rows import examples_of, values_of
from trainwright.backend import InputError, Workspace
from trainwright.backend.cli.app import app
from trainwright.backend.config.documents import read_document
from trainwright.backend.config.loading import load_config
from trainwright.backend.data.rows import MOST_COLUMNS, DataError

LATIN = os.fsdecode(b"caf\xe9")


@pytest.fixture
def unpacked(monkeypatch):
    """The furthest that any compressed stream has been read, in megabytes."""
    furthest = [0]

    def watched(own):
        def read(self, size=-1):
            block = own(self, size)
            furthest[0] = max(furthest[0], self.tell() >> 20)
            return block

        return read

    for kind, name in ((zipfile.ZipExtFile, "read"), (gzip.GzipFile, "read"), (gzip.GzipFile, "read1")):
        monkeypatch.setattr(kind, name, watched(getattr(kind, name)))
    return furthest


@pytest.mark.parametrize("name", oversized.DATA)
def test_oversized_data_is_refused_early(saved, unpacked, monkeypatch, name):
    monkeypatch.setattr("trainwright.backend.data.rows.HARMLESS_BYTES", 1 << 20)
    write, cause = oversized.DATA[name]
    with pytest.raises(DataError, match=f"^{name}.*{cause}"):
        examples_of(saved(name, write(40)))
    assert unpacked[0] < 24


@pytest.mark.parametrize("name", oversized.CONFIGS)
def test_an_oversized_config_is_refused_before_it_is_all_parsed(saved, monkeypatch, name):
    monkeypatch.setattr(yaml.SafeLoader, "construct_document", None)
    monkeypatch.setattr("tomllib.loads", None)
    with pytest.raises(InputError, match="too many keys"):
        read_document(saved(name, oversized.CONFIGS[name]()))


@pytest.mark.parametrize("name", oversized.UNKNOWN_KEYS)
def test_a_flood_of_unknown_keys_gets_a_short_answer(saved, name):
    problems = load_config(saved(name, oversized.UNKNOWN_KEYS[name]())).problems
    assert 0 < len("\n".join(map(str, problems))) < 5000


def test_what_is_large_but_real_is_still_read(saved):
    wide = [",".join(["text", *(f"c{n}" for n in range(MOST_COLUMNS - 1))]), "a" + ",1" * (MOST_COLUMNS - 1)]
    assert examples_of(saved("wide.csv", "\n".join(wide))) == ["a"]
    whole_sheet = "text,id\r\na,1\r\n" + ",\r\n" * (1_048_576 - 2)
    assert values_of(saved("sheet.csv", whole_sheet)) == [{"text": "a", "id": "1"}]
    spaced = (json.dumps({"text": "a"}) + " " * 600 + "\n\n") * 4000
    assert len(values_of(saved("spaced.jsonl", spaced))) == 4000
    row = f'<row><c t="inlineStr"><is><t>{"the same words " * 2000}</t></is></c></row>'
    assert len(values_of(saved("same.xlsx", oversized.sheet_of(row)(20)))) == 20 * ((1 << 20) // len(row))
    files = [f"part{n}.jsonl" for n in range(12_000)]
    assert read_document(saved("run.json", json.dumps({"data": {"train": files}})))["data"]["train"] == files


def test_a_name_that_is_not_utf8_is_refused_in_words(workspace, config, tmp_path):
    file = tiny.write_jsonl(tmp_path / f"{LATIN}.jsonl", tiny.chats(4))
    for data in (file, tmp_path, tmp_path / "*.jsonl"):
        (error,) = workspace.check(config | {"data.train": data}).errors
        assert error.key == "data.train" and r"caf\xe9.jsonl is not UTF-8" in error.message
        with pytest.raises(InputError, match="is not UTF-8"):
            workspace.data(data)
        with pytest.raises(InputError, match="is not UTF-8"):
            workspace.train(config | {"data.train": data})


def test_a_workspace_whose_name_is_not_utf8_starts_no_run(config, tmp_path):
    with pytest.raises(InputError, match=r"caf\\xe9 is not UTF-8"):
        Workspace(tmp_path / LATIN).train(config)


@pytest.mark.parametrize("command", ["data {}.csv", "check {}.yaml", "data a.csv {}=1", "data a.csv {}", "show {}"])
def test_a_refusal_of_such_a_name_can_be_printed_as_json(command):
    result = CliRunner().invoke(app, [*command.format(LATIN).split(), "--json"])
    assert result.exit_code == 2
    assert "caf" in str(json.loads(result.stdout)["errors"])


def test_a_row_far_past_the_end_is_refused(workspace, chat_file):
    with pytest.raises(InputError, match="the data has 40 rows"):
        workspace.data(chat_file, row=10**30)
