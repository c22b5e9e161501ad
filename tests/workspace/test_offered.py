"""What is damaged is not offered, wherever it is listed; and what is offered says what it lacks."""

import io
import os
import re
import shutil
import tarfile
import time
from pathlib import Path

import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from peft import AutoPeftModelForCausalLM
from starlette.datastructures import QueryParams
from transformers import AutoModelForCausalLM

from support.batched import Launch
from support.commands import command, until
from support.damage import set_values
from support.jobs import without_processes
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints import export_damage, patrol
from trainwright.backend.checkpoints.side_files import kept_verdict, verdict_file
from trainwright.backend.checkpoints.verify import architecture
from trainwright.backend.cli.checkpoint_output import print_export
from trainwright.backend.core.workers.dry_load import dry_load
from trainwright.webui import queries
from trainwright.webui.api import api_routes
from trainwright.webui.pages import checkpoints as page

WEIGHTS = "model/model.safetensors"


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    without_processes(monkeypatch)
    monkeypatch.setattr(architecture, "ask_core", dry_load)


def flip(file):
    with file.open("r+b") as content:
        content.seek(-9, os.SEEK_END)
        byte = content.read(1)[0]
        content.seek(-9, os.SEEK_END)
        content.write(bytes([byte ^ 1]))


def flip_unseen(file):
    before = file.stat()
    flip(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def kept(copy_of, workspace):
    """The folder of an export."""
    return Path(workspace.export(copy_of("full").id).dir).parent


DAMAGE = {
    "flipped": (lambda at: flip(at / WEIGHTS), "SHA-256 differs"),
    "flipped, with its time put back": (lambda at: flip_unseen(at / WEIGHTS), "SHA-256 differs"),
    "cut": (lambda at: os.truncate(at / WEIGHTS, 999), "has 999 bytes"),
    "a missing file": (lambda at: (at / "model/tokenizer.json").unlink(), "tokenizer.json is missing"),
    "no model": (lambda at: shutil.rmtree(at / "model"), "is missing"),
    "an empty manifest": (lambda at: (at / "manifest.json").write_text(""), "is damaged"),
    "no manifest": (lambda at: (at / "manifest.json").unlink(), "cannot be read"),
    "a manifest that lists nothing": (lambda at: set_values(at / "manifest.json", files={}), "differ"),
    "the model's own manifest": (lambda at: (at / "model/trainwright-manifest.json").write_text("{"), "is damaged"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_export_is_not_offered_and_can_be_made_again(workspace, kept, case):
    damage, named = DAMAGE[case]
    (server := FastAPI()).include_router(api_routes(workspace))
    whole = (kept / WEIGHTS).read_bytes()
    assert [each.ok for each in workspace.exports()] == [True]
    time.sleep(0.01)  # A file's times are only as fine as the kernel's tick.
    damage(kept)
    (listed,) = workspace.exports()
    assert listed.ok is False
    assert named in listed.problems[0]
    with pytest.raises(InputError, match="is damaged, and cannot be downloaded"):
        workspace.export_archive(kept.name)

    assert workspace.export(listed.run_id, step=listed.step, merge=listed.merge, dtype=listed.dtype).name == kept.name
    assert [each.ok for each in workspace.exports()] == [True]
    with tarfile.open(fileobj=io.BytesIO(TestClient(server).get(f"/api/exports/{kept.name}/download").content)) as tar:
        assert tar.extractfile(f"{kept.name}/model.safetensors").read() == whole
    assert [path.name for path in kept.iterdir() if path.is_dir()] == ["model"]
    damage(kept)
    workspace.delete_export(kept.name)
    assert not kept.exists()


def test_a_damaged_export_stays_if_it_cannot_be_made_again(workspace, kept):
    (kept / "model/README.md").write_text("Edited.")
    (run,) = workspace.list()
    os.truncate(Path(run.model_dir) / "model.safetensors", 999)
    assert not workspace.export(run.id, step=6).ok
    assert (kept / "model/README.md").read_text() == "Edited."
    printed = command(workspace, "exports")
    assert re.search(r"damaged: \S+ model/README.md has 7 bytes", " ".join(printed.split()))


def test_a_listing_hashes_only_what_was_touched_and_a_page_never_waits_for_that(workspace, kept, monkeypatch, tmp_path):
    hashed, file_fault = [], export_damage.file_fault
    monkeypatch.setattr(export_damage, "file_fault", lambda *given: hashed.append(given[1]) or file_fault(*given))
    monkeypatch.setattr(export_damage, "_QUICK_BYTES", 0)
    time.sleep(0.01)
    shutil.copytree(kept.parent, tmp_path / "copy/exports")
    assert [each.ok for at in (workspace, Workspace(tmp_path / "copy")) for each in at.exports()] == [True, True]
    assert hashed == []
    flip(kept / WEIGHTS)
    assert workspace.exports(wait=False)[0].ok is None
    until(lambda: workspace.exports(wait=False)[0].ok is False)
    assert hashed.count(WEIGHTS) == 1


def test_a_large_export_of_an_earlier_release_is_hashed_only_once_it_is_touched(workspace, kept, monkeypatch):
    monkeypatch.setattr(export_damage, "_QUICK_BYTES", 0)
    (kept / "checked.json").unlink()
    assert workspace.exports(wait=False)[0].ok is True
    time.sleep(0.01)
    flip(kept / WEIGHTS)
    assert workspace.exports()[0].ok is False


def test_an_export_that_could_not_be_read_for_a_moment_is_not_refused_for_good(workspace, kept, monkeypatch):
    (kept / "checked.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(export_damage, "file_fault", lambda *_: "It is unreadable (Stale file handle).")
        assert workspace.exports()[0].ok is False
    workspace.export_archive(kept.name)
    assert workspace.exports()[0].ok is True


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile], ids=["in place", "after cp -r"])
def test_the_damaged_filter_finds_what_no_page_has_shown(workspace, trained, monkeypatch, copy):
    run = trained["full"]
    shutil.copytree(run.path, workspace.runs_dir / run.id, copy_function=copy)
    monkeypatch.setattr(queries, "PAGE_ROWS", 1)
    assert [info.ok for info in workspace.checkpoints()] == [True] * 3
    oldest, middle, _ = (Path(info.dir) for info in workspace.checkpoints()[::-1])
    flip(oldest / WEIGHTS)
    os.truncate(max((middle / "state").iterdir(), key=lambda file: file.stat().st_size), 9)

    def shown(query):
        return page.view(workspace, QueryParams(query))

    until(lambda: "2 damaged" in shown("kind=damaged"))
    assert f"row-{run.id}-4" in shown("kind=damaged")
    assert f"row-{run.id}-2" in shown("kind=damaged&start=1")
    assert "2 damaged" in shown("")


def test_a_page_does_not_wait_for_the_search_and_names_what_is_still_in_doubt(workspace, copy_of, monkeypatch):
    run, verified = copy_of("full"), []
    monkeypatch.setattr(patrol, "verify_and_record", verified.append)  # As on a disk that takes no verdict.
    flip(Path(run.dir) / "checkpoints/step-000002" / WEIGHTS)
    for _ in range(3):
        until(lambda: f"step 2 of {run.name}" in page.view(workspace, QueryParams("kind=damaged")))
        time.sleep(0.05)
    assert [path.name for path in verified] == ["step-000002"]


def test_verify_tells_a_damaged_state_from_a_damaged_model(workspace, copy_of):
    checkpoint = Path((run := copy_of("full")).model_dir).parent
    os.truncate(max((checkpoint / "state").iterdir(), key=lambda file: file.stat().st_size), 9)
    verdict = command(workspace, "verify", run.id, "--json", status=1)
    assert (verdict["ok"], verdict["model_ok"]) == (False, True)
    assert verdict["state_problems"] == verdict["problems"] != []
    assert verdict["headline"].startswith("Only the resume state is damaged")
    # As an earlier release kept it.
    earlier = kept_verdict(checkpoint).model_dump(include={"ok", "problems", "checked", "verified_at"})
    set_values(verdict_file(checkpoint), verdict=earlier)
    assert kept_verdict(checkpoint).model_ok
    flip(checkpoint / WEIGHTS)
    assert workspace.verify(run.id).headline == "Verification failed."


def test_the_headline_names_what_could_not_be_checked(workspace, copy_of, tmp_path):
    run = copy_of("lora")
    verdict = workspace.verify(run.id, 6, behaviour=True)
    assert (verdict.outcome, verdict.headline, verdict.unchecked) == ("passed", "Verified.", [])
    assert workspace.verify(run.id, 4).headline == "Verified. The reload check has not been run."
    set_values(
        (theirs := shutil.copytree(run.model_dir, tmp_path / "theirs")) / "adapter_config.json",
        base_model_name_or_path="/gone",
    )
    printed = " ".join(command(workspace, "verify", theirs).split())
    headline = printed.partition("Verified only in part. Could not be checked: ")[2]
    assert "sizes and checksums" in headline
    assert "which tensors the architecture needs" in headline


@pytest.fixture(scope="module")
def faint(tmp_path_factory, config):
    """Runs whose adapters have hardly moved, by the precision that they were trained in."""
    launch = Launch(Workspace(tmp_path_factory.mktemp("faint") / "runs"), 1, cpu=True)
    short = config | {"train.steps": 3, "train.learning_rate": 1e-5, "lora.rank": 4}
    runs = {precision: launch.add(short | {"compute.precision": precision}) for precision in ("fp32", "bf16")}
    launch.run()
    for run in runs.values():
        run.folder.update_state(status="finished", ended_at=time.time())
    return launch.workspace, {precision: run.folder.id for precision, run in runs.items()}


def distances(checkpoint, export):
    """From base plus adapter, by stock libraries in fp32 and on other tokens: the export's, and the base's."""
    ids = torch.arange(4, 64)[None]
    adapted = AutoPeftModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    merged = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    with torch.no_grad():
        trained = adapted(ids).logits
        with adapted.disable_adapter():
            return [float((model(ids).logits - trained).abs().max()) for model in (merged, adapted)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_merge_that_rounding_undid_names_the_dtype_that_mends_it(faint, precision, capsys):
    workspace, run = faint[0], faint[1][precision]
    checkpoint = workspace.show(run).model_dir
    report = workspace.export(run, merge=True, dtype="bf16")
    of_merge, of_base = distances(checkpoint, report.dir)
    assert of_merge > of_base
    (warning,) = report.warnings
    assert (report.ok, report.fix_dtype) == (True, "fp32")
    assert "Export with dtype fp32" in warning
    assert warning in (Path(report.dir) / "README.md").read_text()
    assert workspace.verify(report.dir).warnings == [warning]
    assert next((each.warnings, each.fix_dtype) for each in workspace.exports()) == ([warning], "fp32")
    print_export(report)
    assert "--merge --dtype fp32" in " ".join(capsys.readouterr().out.split())

    mended = workspace.export(run, merge=True, dtype=report.fix_dtype)
    assert mended.fix_dtype is None
    assert mended.warnings == [] or precision == "bf16"
    for folder in (mended.dir, workspace.starting_point(run)):
        of_merge, of_base = distances(checkpoint, folder)
        assert of_merge < of_base / 50


def test_a_merge_that_kept_its_training_has_no_warning(workspace, copy_of):
    report = workspace.export((run := copy_of("lora")).id, merge=True, dtype="bf16")
    of_merge, of_base = distances(run.model_dir, report.dir)
    assert of_merge < of_base / 2
    assert (report.warnings, report.fix_dtype) == ([], None)
