"""Archives of rows and images."""

import io
import json
import shutil
import stat
import tarfile
import zipfile

import pytest

from support import tiny
from support.images import drawn
from support.rows import warnings_of
from trainwright.backend import InputError
from trainwright.backend.manager.scheduling.submission import create_run, respecified
from trainwright.backend.preflight.sources import changed_data

drawn(0, (40, 20)).save(_content := io.BytesIO(), "PNG")
IMAGE = _content.getvalue()


def rows(*paths):
    return "".join(
        json.dumps({"prompt": "What?", "completion": "Red.", "image": path}) + "\n" for path in paths
    ).encode()


def pack(file, members):
    """A member whose content is a text is a link to that."""
    if file.suffix == ".zip":
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = (stat.S_IFLNK if isinstance(content, str) else stat.S_IFREG) << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED, 1)
        return file
    with tarfile.open(file, "w:gz" if file.suffix != ".tar" else "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return file


@pytest.mark.parametrize("name", ["set.zip", "set.tar", "set.tar.gz", "SET.TGZ"])
def test_an_archive_is_read_as_a_folder_or_by_a_path_into_it(workspace, tmp_path, name):
    members = {
        "set/a.jsonl": rows("é/1.png"),
        "set/more/b.jsonl": rows("../é/1.png", "../é/1.png"),
        "set/é/1.png": IMAGE,
    }
    archive = pack(tmp_path / name, members | {"__MACOSX/set/a.jsonl": b"\0", "set/notes.pdf": b"%PDF"})
    report = workspace.data(archive)
    assert (report.rows, report.rows_with_images) == (3, 3)
    assert f"passed over {archive}/set/notes.pdf" in warnings_of(report)
    assert workspace.data(archive / "set/more/b.jsonl").rows == 2
    with pytest.raises(InputError, match=f"Did you mean {archive}/set/a.jsonl"):
        workspace.data(archive / "set/aa.jsonl")


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"../out.png": IMAGE}, "leads out of it"),
        ({"a\\..\\..\\out.png": IMAGE}, "leads out of it"),
        ({"TMP/out.png": IMAGE}, "leads out of it"),
        ({"up": "TMP", "up/out.png": IMAGE}, "is a link"),
        (
            {"set/dataset_info.json": b"{}", "set/state.json": b'{"_data_files": [{"filename": "TMP/private.png"}]}'},
            "outside it",
        ),
        ({"a/" * 900 + "a.png": IMAGE}, "levels deep"),
        ({"a.png": IMAGE, "./a.png": IMAGE}, "twice"),
        ({"a.jsonl": rows("TMP/private.png")}, "line 1: .* lies outside the archive"),
        ({"a.jsonl": rows("../" * 40 + "TMP/private.png")}, "line 1: .* lies outside the archive"),
        ({"a.jsonl": rows("file://TMP/absent.png")}, "line 1: .* lies outside the archive"),
    ],
)
def test_nothing_outside_an_archive_is_written_or_read(workspace, saved, tmp_path, cache, kind, members, words):
    def placed(value):
        return value.replace("TMP", str(tmp_path)) if isinstance(value, str) else value.replace(b"TMP", bytes(tmp_path))

    saved("private.png", IMAGE)
    archive = pack(tmp_path / f"set.{kind}", {placed(name): placed(each) for name, each in members.items()})
    with pytest.raises(InputError, match=words):
        workspace.data(archive)
    assert not [*tmp_path.rglob("out.png"), *cache.rglob("out.png"), *cache.glob("archives/.*")]


def test_an_archive_that_is_damaged_or_too_large_is_refused(workspace, saved, tmp_path, monkeypatch):
    for name in ("set.zip", "set.tar.gz", "set.tar"):
        whole = pack(tmp_path / name, {"a.jsonl": rows("1.png"), "1.png": IMAGE * 40}).read_bytes()
        with pytest.raises(InputError, match="not a whole zip or tar"):
            workspace.data(saved(f"cut-{name}", whole[: min(len(whole) * 2 // 3, 4000)]))
    with pytest.raises(InputError, match="has a header of over"):
        workspace.data(pack(tmp_path / "name.tgz", {"a" * (2 << 20): b""}))
    monkeypatch.setattr("trainwright.backend.data.archives.HARMLESS_BYTES", 1 << 20)
    with pytest.raises(InputError, match="unpacks to over 200 times its size"):
        workspace.data(pack(tmp_path / "flood.tgz", {"a.jsonl": bytes(4 << 20)}))
    with tarfile.open(tmp_path / "headers.tgz", "w:gz") as archive:
        for number in range(8):
            (member := tarfile.TarInfo(str(number))).pax_headers = {"comment": "a" * (1 << 19)}
            archive.addfile(member)
    with pytest.raises(InputError, match="unpacks to over 200 times its size"):
        workspace.data(tmp_path / "headers.tgz")
    with zipfile.ZipFile(tmp_path / "blocks.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.jsonl", rows("1.png"))
    with pytest.raises(InputError, match="another method than Deflate"):
        workspace.data(tmp_path / "blocks.zip")
    monkeypatch.setattr("trainwright.backend.data.archives._SPARE_BYTES", 1 << 60)
    with pytest.raises(InputError, match="disk can spare"):
        workspace.data(tmp_path / "set.zip")


def test_a_second_name_in_a_tar_is_the_same_file(workspace, saved, tmp_path):
    saved("set/a.jsonl", rows("1.png", "2.png"))
    (tmp_path / "set/2.png").hardlink_to(saved("set/1.png", IMAGE))
    assert workspace.data(shutil.make_archive(tmp_path / "set", "gztar", tmp_path / "set")).duplicates == 1


def test_a_run_records_the_archive_and_does_without_it(prepare, workspace, tmp_path, cache):
    text = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(3)).read_bytes()
    archive = pack(tmp_path / "set.zip", {"a.jsonl": text})
    run = create_run(workspace.runs_dir, prepare(archive)[1])
    assert [file.path for file in run.spec().data.train_files] == [str(archive)]
    assert changed_data(run, run.spec(), tmp_path / "another cache") == []
    pack(archive, {"a.jsonl": text * 2})
    assert "set.zip has changed" in changed_data(run, run.spec(), tmp_path)[0].message
    archive.unlink()
    shutil.rmtree(cache / "archives")
    assert respecified(run, []).data == run.spec().data
    run.update_state(status="stopped")
