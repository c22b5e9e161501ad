"""`config RUN` prints what `train` takes, whatever the text in it, and says what it cannot repeat."""

import os
import shutil
import subprocess

import pytest
import yaml
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

from support import tiny
from support.commands import command
from support.console import TRAINWRIGHT
from trainwright.backend import Workspace
from trainwright.backend.config.documents import flattened, nested
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.manager import run_config
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.store.files import write_record
from trainwright.webui.api import api_routes
from trainwright.webui.pages.new_run.links import linked_config
from trainwright.webui.server.uploads import keep_upload

AWKWARD = [
    "no",
    "1e3",
    "010",
    "1:30",
    "2026-12-31",
    "null",
    "~",
    "=",
    "<<",
    "1_0",
    "\uff11.\uff12",
    "客服 模型",
    "a: b #c",
]
AWKWARD += [" x ", "x\n", "\nx", "a\r\nb", "a\x85b", "a\u2028b", "\ufeffa", "\x1b[2J", "a \n\tb\n\n", "'\"\\", "*x"]
AWKWARD += ["\xa0", "a\u200bb", "客服\u202e"]
TEXT = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8"), min_size=1, max_size=30)
VALUE = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT


def created(workspace, config):
    report, plan = workspace.plan(config)
    assert plan, report.errors
    run = create_run(workspace.runs_dir, plan)
    run.update_state(status="cancelled")
    return run


def with_values(run, spec, values):
    """As if they had been asked for, which spares each a check that it might not pass on this machine."""
    config = RunConfig.model_validate(nested(flattened(spec.config.model_dump()) | values))
    write_record(run.spec_file, spec.model_copy(update={"config": config}))
    return config


@pytest.fixture(scope="module")
def plain(tmp_path_factory, config):
    workspace = Workspace(tmp_path_factory.mktemp("plain"))
    run = created(workspace, config | {"lora.rank": 4})
    return workspace, run, run.spec()


@given(name=TEXT, column=TEXT, target=TEXT, value=VALUE, weight=st.floats(1e-9, 1e18), decay=st.floats(0, 1e20))
def test_any_text_and_number_comes_back_as_it_was(plain, name, column, target, value, weight, decay):
    workspace, run, spec = plain
    sources = [{"path": "/nowhere/1e3 [数据]/*.jsonl", "weight": weight, "columns": {"text": column}}, "/nowhere/no"]
    values = {"name": name, "data.train": sources, "data.columns.label": column, "lora.targets": [target]}
    values |= {"model.processor_kwargs": {"size": [value, {"inner": value}]}, "train.weight_decay": decay}
    asked = flattened(with_values(run, spec, values).model_dump())
    printed, file = workspace.config(run.id), workspace.runs_dir / "again.yaml"
    file.write_bytes(printed.yaml.encode())
    loaded = load_config(file)
    assert loaded.problems == []
    again = flattened(loaded.config.model_dump())
    assert {key: again[key] for key, was in asked.items() if was not in ("auto", None)} == {
        key: was for key, was in asked.items() if was not in ("auto", None)
    }
    assert yaml.safe_load(printed.yaml) == printed.config
    assert printed.yaml.replace("\n", "").isprintable()


def test_each_auto_of_the_recipe_is_pinned_and_the_layout_is_not(workspace, config):
    autos = {"train.learning_rate": "auto", "compute.precision": "auto", "lora": {}, "eval.patience": 2}
    run = created(workspace, config | autos | {"train.steps": 100, "compute.devices": "cpu"})
    printed = workspace.config(run.id)
    assert printed.notes == []
    assert printed.config["train"] == {
        "steps": 100,
        "batch_size": 4,
        "learning_rate": 2e-4,
        "schedule": "cosine",
        "warmup_steps": 3,
    }
    assert printed.config["lora"] == {"rank": 16, "alpha": 32}
    assert printed.config["eval"] == {"every_steps": 20, "metric": "loss", "patience": 2, "samples": 0}
    assert printed.config["data"]["max_length"] == 256
    assert printed.config["compute"] == {"devices": "cpu", "precision": run.spec().compute.precision}
    assert workspace.check(printed.config).recipe == run.spec().recipe


def test_a_hub_model_is_pinned_to_its_commit(plain):
    workspace, run, spec = plain
    commit = "1234567890" * 4
    on_hub = spec.model_copy(update={"model": type(spec.model)(name="owner/model", revision=commit)})
    with_values(run, on_hub, {"model.name": "owner/model", "model.revision": "main"})
    assert yaml.safe_load(workspace.config(run.id).yaml)["model"] == {"name": "owner/model", "revision": commit}


def test_no_secret_and_no_gpu_number_is_printed(plain):
    workspace, run, spec = plain
    secrets = {"report.webhook": "https://me:hush@hush.example/hush", "compute.slurm.setup": ["export TOKEN=hush"]}
    secrets |= {"compute.slurm.extra_args": ["--export=TOKEN=hush"], "compute.devices": [3]}
    with_values(run, spec, secrets | {"compute.launcher": "slurm", "compute.slurm.partition": "long"})
    printed = command(workspace, "config", run.id, "--json")
    assert "hush" not in str(printed)
    assert {note["key"] for note in printed["notes"]} == secrets.keys()
    compute = {"processes": 1, "precision": "fp32", "launcher": "slurm", "slurm": {"partition": "long"}}
    assert printed["config"]["compute"] == compute


def test_the_command_writes_utf8_in_any_locale_and_needs_no_state(workspace, config):
    run = created(workspace, config | {"name": "客服", "report.webhook": "https://example.invalid/hush"})
    run.state_file.write_text("")
    before = {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    arguments = [TRAINWRIGHT, "config", run.id, "--runs-dir", workspace.runs_dir]
    done = subprocess.run(arguments, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert yaml.safe_load(done.stdout)["name"] == "客服"
    assert b"report.webhook: is left out" in done.stderr
    assert before == {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}


def test_the_routes_give_the_same_config(workspace, config):
    run = created(workspace, config)
    run.path.rename(workspace.runs_dir / "最好 v1.0")
    app = FastAPI()
    app.include_router(api_routes(workspace))
    body, file = (TestClient(app).get(f"/api/runs/最好 v1.0/{end}") for end in ("config", "config.yaml"))
    assert yaml.safe_load(file.text) == body.json()["config"] == workspace.config("最好 v1.0").config
    assert file.headers["content-disposition"].endswith("%E6%9C%80%E5%A5%BD%20v1.0.yaml")


def test_data_that_has_changed_gone_or_come_is_named(workspace, config, tmp_path):
    (tmp_path / "rows").mkdir()
    files = [tiny.write_jsonl(tmp_path / "rows" / f"{n}.jsonl", tiny.chats(8, seed=n)) for n in range(3)]
    run = created(workspace, config | {"data.train": str(tmp_path / "rows/*.jsonl")})
    os.utime(files[2])
    assert workspace.config(run.id).notes == []
    files[0].unlink()
    tiny.write_jsonl(files[1], tiny.chats(8, seed=7))
    added = tiny.write_jsonl(tmp_path / "rows/new\nline.jsonl", tiny.chats(8, seed=8))
    printed = workspace.config(run.id)
    assert [note.message.partition(", so ")[0] for note in printed.notes] == [
        f"{files[1]} changed since the run began",
        f"{added} came since the run began",
        f"{files[0]} cannot be found",
    ]
    assert printed.yaml.count("# Note: data.train") == 3
    assert yaml.safe_load(printed.yaml) == printed.config


def test_data_that_moved_with_the_workspace_is_found_by_its_content(config, tmp_path):
    (tmp_path / "old/runs/uploads/a").mkdir(parents=True)
    names = {"train": "runs/uploads/a/rows.jsonl", "eval": "rows.jsonl"}
    files = {
        f"data.{split}": tiny.write_jsonl(tmp_path / "old" / name, tiny.chats(8, seed=len(split)))
        for split, name in names.items()
    }
    run = created(Workspace(tmp_path / "old/runs"), config | files)
    new = (tmp_path / "old").rename(tmp_path / "new")
    tiny.write_jsonl(new / "runs/rows.jsonl", tiny.chats(8, seed=9))
    printed = Workspace(new / "runs").config(run.id)
    assert printed.notes == []
    assert {split: printed.config["data"][split] for split in names} == {k: str(new / v) for k, v in names.items()}


def test_a_copy_of_a_workspace_names_its_own_upload_in_the_config_and_in_a_clone(workspace, config, tmp_path):
    files = [tiny.write_jsonl(tmp_path / f"{seed}.jsonl", tiny.chats(8, seed=seed)) for seed in (1, 2)]
    train, held = (keep_upload(file, workspace.runs_dir) for file in files)
    run = created(workspace, config | {"data.train": [{"path": str(train), "weight": 2}], "data.eval": str(held)})
    copy = Workspace(shutil.copytree(workspace.runs_dir, tmp_path / "copy"))
    own = [str(copy.runs_dir / each.relative_to(workspace.runs_dir)) for each in (train, held)]
    printed, cloned = copy.config(run.id).config["data"], linked_config({"clone": run.id}, copy)
    assert [printed["train"][0]["path"], printed["eval"]] == own
    assert [cloned["data.train"][0]["path"], *cloned["data.eval"]] == own


def test_a_template_whose_file_has_changed_is_written_out(workspace, config, tmp_path):
    template = "{# 模板 #}\n  {% if shout %}{% endif %}  \n" + tiny.CHATML
    (file := tmp_path / "chat.jinja").write_text(template)
    run = created(workspace, config | {"model.chat_template": file, "model.chat_template_kwargs": {"shout": "a\nb"}})
    assert workspace.config(run.id).config["model"]["chat_template"] == str(file)
    file.write_text(tiny.CHATML)
    (again := tmp_path / "again.yaml").write_text(workspace.config(run.id).yaml)
    assert load_config(again).config.model.chat_template == template
    assert workspace.check(again).recipe == run.spec().recipe


def test_a_layout_that_changed_on_the_way_is_named(workspace, config):
    run = created(workspace, config)
    run.note("changed", 4, "The resume changed compute.precision from fp32 to bf16.")
    (note,) = workspace.config(run.id).notes
    assert (note.key, "step 4" in note.message, "fp32 to bf16" in note.message) == ("compute", True, True)


def test_a_base_that_is_gone_is_named(workspace, config, model):
    run = created(workspace, config | {"model.name": (base := model(rms_norm_eps=2e-6))})
    shutil.rmtree(base)
    (note,) = workspace.config(run.id).notes
    assert (note.key, f"{base}, is not on this machine" in note.message) == ("model.name", True)


def test_data_is_hashed_once_and_never_to_find_the_base(workspace, config, monkeypatch, tmp_path):
    run = created(workspace, config | {"data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.chats(40))})
    hashed, fingerprint = [], run_config.fingerprint
    monkeypatch.setattr(run_config, "fingerprint", lambda file: hashed.append(file.name) or fingerprint(file))
    assert (workspace.base_folder(run.id), hashed) == (run.spec().model.name, [])
    assert workspace.config(run.id) == workspace.config(run.id)
    assert hashed.count("rows.jsonl") == 1
