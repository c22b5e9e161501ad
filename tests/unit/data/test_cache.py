"""A cache entry is checked before it is trusted."""

import json

import pytest

from support import tiny
from trainwright.backend import InputError
from trainwright.backend.manager.scheduling.submission import create_run, respecified

ROWS = tiny.chats(61, seed=7)
DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 61 * 18]),
    "changed": lambda file: file.write_bytes(file.read_bytes().replace(b"\x01", b"\x02").replace(b"1", b"2")),
    "lost": lambda file: file.unlink(),
}


def contents(rows):
    return [(row.ids.tolist(), row.learned.tolist(), row.line) for row in rows], rows.summary


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_with_any_file_damaged_is_rebuilt(prepare, damage):
    rows = prepare(ROWS)[1].data.train
    right, whole = contents(rows), {file: file.read_bytes() for file in rows.folder.iterdir()}
    assert len(right[0]) == 61 and len(whole) >= 5
    for file in whole:
        DAMAGE[damage](file)
        assert not file.exists() or file.read_bytes() != whole[file]
        assert contents(prepare(ROWS)[1].data.train) == right
        assert {file: file.read_bytes() for file in rows.folder.iterdir()} == whole


def test_a_sound_entry_is_not_made_again(prepare):
    prepare(ROWS)
    shares = []
    assert prepare(ROWS, on_progress=shares.append)[1] and not shares


def test_a_rebuild_leaves_a_runs_links_alone_and_a_run_with_damaged_ones_does_not_resume(prepare, workspace):
    plan = prepare(ROWS)[1]
    entry, run = plan.data.train.folder, create_run(workspace.runs_dir, plan)
    (entry / "ids.bin").unlink()
    table = (run.data("train") / "rows.bin").stat()
    plan = prepare(ROWS)[1]
    assert (run.data("train") / "rows.bin").stat().st_mtime_ns == table.st_mtime_ns
    linked = create_run(workspace.runs_dir, plan)
    DAMAGE["changed"](entry / "learned.bin")
    assert respecified(run, ()) == run.spec()
    with pytest.raises(InputError, match=r"learned\.bin: is damaged"):
        respecified(linked, ())


def test_rows_appended_while_a_file_is_read_are_not_kept_under_its_earlier_hash(prepare, tmp_path):
    file = tiny.write_jsonl(tmp_path / "growing.jsonl", tiny.chats(2000, seed=8))
    before = file.read_bytes()

    def append_once(_share):
        if file.stat().st_size == len(before):
            with file.open("a") as growing:
                growing.write(json.dumps(ROWS[0]) + "\n")

    report, plan = prepare(file, on_progress=append_once)
    assert plan is None and "changed while it was read" in report.errors[0].message
    assert prepare(file)[0].data.train_rows == 2001
    file.write_bytes(before)
    assert prepare(file)[0].data.train_rows == 2000
