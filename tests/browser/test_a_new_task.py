"""The manual's example task, added to a copy of the source and used from the console."""

import math
import os
import re
import shutil
from pathlib import Path

import httpx
import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoTokenizer

from support import reference, tiny
from support.console import Console, choose, field, fill_in, unfold

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def with_the_task(tmp_path):
    """The environment in which a process runs that copy."""
    entry, code = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/extending.md").read_text(), re.S)[:2]
    package = tmp_path / "source/trainwright"
    for name in ("backend", "webui", "assets"):
        shutil.copytree(CHECKOUT / name, package / name)
    specs = package / "backend/config/tasks.py"
    specs.write_text(specs.read_text().replace(")\nTASKS = ", f"{entry},)\nTASKS = "))
    (package / "backend/core/tasks/smoothed.py").write_text(code)
    return {"PYTHONPATH": os.fspath(package.parent)}


def test_one_entry_and_one_file_give_a_task_with_a_metric_of_its_own(page, model, with_the_task, tmp_path):
    rows, held_out = tiny.chats(16), tiny.chats(6, seed=1)
    with Console(tmp_path / "runs", with_the_task) as console:
        fill_in(page, console.address, model(), tiny.write_jsonl(tmp_path / "chats.jsonl", rows))
        unfold(page, "Data and model", "Training", "Evaluation", "Compute")
        choose(page, "field-task", "SFT with label smoothing")
        choose(page, "field-eval.metric", "perplexity")
        choose(page, "field-compute.precision", "fp32")
        field(page, "data.eval").fill(str(tiny.write_jsonl(tmp_path / "validation.jsonl", held_out)))
        field(page, "train.epochs").fill("4")
        field(page, "train.batch_size").fill("16")
        field(page, "train.learning_rate").fill("5e-3")
        expect(page.locator("#verdict")).to_contain_text("4 steps at learning rate 0.005")
        page.get_by_role("button", name="Start").click()
        expect(page.locator(".status")).to_have_text("finished")

        def get(route):
            return httpx.get(f"{console.origin}/api/{route}", headers={"Authorization": f"Bearer {console.token}"})

        (run,) = get("runs").json()
        expect(page.locator("#score")).to_contain_text("perplexity")
        expect(page.locator("#score b")).to_have_text(f"{run['scores']['perplexity']:.4g}")
        saved = get(f"runs/{run['id']}/checkpoints").json()
        page.goto(f"{console.origin}/checkpoint?run={run['id']}&step=4")
        expect(page.locator("#levels [data-outcome]")).to_have_text(["passed"] * 3)
        page.get_by_label("Prompt", exact=True).fill("the red bird")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#playground-status")).to_contain_text("Done.")
        expect(page.locator("#chats .bot-row")).to_have_text([re.compile(r"\S")] * 2)

    perplexities = [each["scores"]["perplexity"] for each in saved]
    assert len(set(perplexities)) > 1
    assert [each["best"] for each in saved] == [each == min(perplexities) for each in perplexities]
    folder = Path(run["model_dir"])
    trained, tokenizer = reference.load_stock(folder), AutoTokenizer.from_pretrained(folder)
    batch = reference.padded([reference.labelled_chat(tokenizer, row) for row in held_out])
    with torch.no_grad():
        output = trained(**batch)
    logits, labels = output.logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:]
    smoothed = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
    assert run["scores"] == pytest.approx({"loss": smoothed.item(), "perplexity": math.exp(output.loss)}, rel=1e-4)
