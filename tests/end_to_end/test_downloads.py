"""Resuming a download, and the model card in it."""

import hashlib
import re
import socket
import subprocess
import threading
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
import torch
import uvicorn
import yaml
from fastapi import FastAPI
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

from support import tiny
from support.batched import Launch
from support.commands import until
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.verify.verification import verify_checkpoint
from trainwright.webui.api import api_routes


@pytest.fixture
def address(workspace, finished):
    """The API on a real socket, without the console's slow pages."""
    app = FastAPI()
    app.include_router(api_routes(workspace))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        until(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/api/runs/{finished.id}/checkpoints/12/download"
        server.should_exit = True
        thread.join()


@pytest.fixture
def client():
    with httpx.Client(trust_env=False) as client:
        yield client


def test_curl_finishes_a_broken_download(address, client, finished, tmp_path):
    whole, file = client.get(address).content, tmp_path / "model.tar"
    file.write_bytes(whole[:70_001])
    curl = ["curl", "-fsS", "--noproxy", "*", "-C", "-", "-o", file, "-w", "%{size_download}", address]
    assert int(subprocess.run(curl, check=True, capture_output=True).stdout) == len(whole) - 70_001
    assert file.read_bytes() == whole
    subprocess.run(["tar", "xf", file], cwd=tmp_path, check=True)
    listed = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=tmp_path / f"{finished.id}-step-12")
    assert b"README.md: OK" in listed


def test_any_range_is_that_slice_of_the_whole(address, client):
    whole = client.get(address)
    size, head = len(whole.content), client.head(address)
    assert (head.content, head.headers["content-length"]) == (b"", str(size))
    assert (head.headers["etag"], head.headers["accept-ranges"]) == (whole.headers["etag"], "bytes")
    ranges = {f"{at}-{at + 9972}": (at, min(size, at + 9973)) for at in range(0, size, 9973)}
    ranges |= {"0-0": (0, 1), "511-512": (511, 513), "-1500": (size - 1500, size), f"-{2 * size}": (0, size)}
    for asked, (start, stop) in ranges.items():
        part = client.get(address, headers={"Range": f"bytes={asked}"})
        assert (part.status_code, part.headers["content-range"]) == (206, f"bytes {start}-{stop - 1}/{size}")
        assert part.content == whole.content[start:stop]
    for asked in (f"{size}-", "-0"):
        past = client.get(address, headers={"Range": f"bytes={asked}"})
        assert (past.status_code, past.headers["content-range"]) == (416, f"bytes */{size}")
    for ignored in ("bytes=0-1,5-6", "bytes=9-3", "bytes=-", "rows=1-2", "bytes=" + "9" * 5000 + "-"):
        assert client.get(address, headers={"Range": ignored}).content == whole.content


def test_a_download_starts_again_if_the_files_were_touched_and_ends_if_they_changed(address, client, finished):
    resume = {"Range": "bytes=100-", "If-Range": client.head(address).headers["etag"]}
    assert client.get(address, headers=resume).status_code == 206
    file = Path(finished.model_dir) / "config.json"
    file.write_bytes(file.read_bytes())
    assert client.get(address, headers=resume).status_code == 200
    file.write_bytes(file.read_bytes().replace(b"silu", b"gelu"))
    assert client.get(address, headers=resume).is_error


HOSTILE = "x` ![a](http://elsewhere.example/a.png) <img src=a> ``` \n# [b](c) \x1b[2J"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model, config):
    folder = tmp_path_factory.mktemp("cards")
    launch = Launch(Workspace(folder / "runs"), 1, cpu=True)
    short = config | {"train.steps": 2, "eval.every_steps": 2}
    rows = [row | {"label": row["label"].replace("warm", "w'\n```\n<img src=a>")} for row in tiny.labelled(30)]
    runs = {
        "warming up": launch.add(short | {"train.warmup_steps": 2, "checkpoint.every_steps": 1}),
        "grown": launch.add(
            short
            | {"model.name": model("qwen2", vocab_size=len(tiny.make_tokenizer())), "lora.rank": 2}
            | {"train.warmup_steps": 2, "checkpoint.every_steps": 1}
        ),
        "classifier": launch.add(
            short
            | {"task": "classify", "model.name": model("llama", "classify"), "lora.rank": 2, "name": HOSTILE}
            | {"data.train": tiny.write_jsonl(folder / "`<b>.jsonl", rows)}
        ),
    }
    launch.run()
    return runs


def follow_the_card(folder, monkeypatch):
    (code,) = [part.content for part in MarkdownIt().parse((folder / "README.md").read_text()) if part.info == "python"]
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names["model"].eval(), names["tokenizer"]


def test_the_card_holds_the_recipe_the_data_the_scores_and_the_versions(finished, workspace, chat_file, monkeypatch):
    folder = Path(finished.model_dir)
    card = (folder / "README.md").read_text()
    recipe = yaml.safe_load(re.search("```yaml\n(.*?)```", card, re.DOTALL)[1])
    assert [recipe["train"][key] for key in ("steps", "batch_size", "learning_rate")] == [12, 4, 5e-3]
    assert hashlib.sha256(chat_file.read_bytes()).hexdigest() in card
    assert str(chat_file.parent) not in card
    loss = workspace.checkpoints(finished.id)[-1].scores["loss"]
    assert float(re.search(r"- loss: (\S+)", card)[1]) == pytest.approx(loss, rel=1e-3)
    assert f"- transformers {version('transformers')}" in card
    ids = torch.arange(9)[None]
    loaded, _ = follow_the_card(folder, monkeypatch)
    assert torch.equal(loaded(ids).logits, AutoModelForCausalLM.from_pretrained(folder)(ids).logits)


def test_the_card_loads_an_adapter_with_its_new_rows_and_its_stop_token(runs, monkeypatch):
    loaded, tokenizer = follow_the_card(runs["grown"].model_dir, monkeypatch)
    assert len(loaded.get_input_embeddings().weight) == len(tokenizer) > len(tiny.make_tokenizer())
    assert tokenizer.convert_tokens_to_ids("<|end|>") in loaded.generation_config.eos_token_id


def test_what_a_user_typed_stays_text_in_the_card(runs, monkeypatch):
    folder = runs["classifier"].model_dir
    page = MarkdownIt().render((folder / "README.md").read_text().split("---\n", 2)[2])
    assert set(re.findall(r"<(\w+)", page)) == {"h1", "h2", "p", "code", "pre", "ul", "li"}
    assert page.count("<h1>") == 1
    assert "&lt;img src=a&gt;" in page
    assert "\x1b" not in page
    loaded, _ = follow_the_card(folder, monkeypatch)
    assert list(loaded.config.id2label.values()) == runs["classifier"].folder.spec().data.labels


@pytest.mark.parametrize("name", ["warming up", "grown"])
def test_a_checkpoint_from_before_the_first_update_is_not_called_damaged(runs, name):
    assert [step.learning_rate > 0 for step in runs[name].steps] == [False, True]
    first, second = (verify_checkpoint(runs[name].folder.checkpoint(step)) for step in (1, 2))
    assert [level.outcome for level in first.levels] == ["passed", "passed in part"]
    assert [level.outcome for level in second.levels] == ["passed", "passed"]
