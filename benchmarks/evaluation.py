"""Tunes SmolLM2 through a sweep of three rates and judges the winner from the browser; then times stock `generate`.

The arguments are a training and a test file, each of prompts and completions.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.console import Console, chromium, field, fill_in
from trainwright.backend import Workspace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"train.epochs": "0.35", "train.batch_size": "16", "train.learning_rate": "auto"}
STOCK_STRIDE = 4


def from_the_browser(runs, train, test):
    with Console(runs) as console, chromium() as browser:
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(2 * 3600 * 1000)
        fill_in(page, console.address, MODEL, train)
        for key, value in SETTINGS.items():
            field(page, key).fill(value)
        page.get_by_role("button", name="Try 3 rates").click()
        page.get_by_role("button", name="Start 3 runs").click()
        page.wait_for_selector("#ranking")
        began, address, workspace = time.time(), page.url, Workspace(runs)
        page.goto("about:blank")  # Drawing its charts would take from the same two cores.
        workspace.wait_sweep(workspace.sweeps()[0].id)
        page.goto(address)
        page.locator("#sweep-heading h1 .status", has_text="finished").wait_for()
        figures = {"sweep_seconds": time.time() - began, "winner": page.locator("#winner").inner_text()}
        page.screenshot(path=runs / "sweep.png", full_page=True)
        page.click("#evaluate-best")
        page.get_by_label("Data files").fill(str(test))
        page.locator("#evaluate-form").get_by_role("button", name="Evaluate", exact=True).click()
        page.wait_for_selector("#verdict[data-verdict]")
        page.screenshot(path=runs / "evaluation.png", full_page=True)
        return figures | {name: page.locator(f"#{name}").inner_text() for name in ("verdict", "overlap", "cut-off")}


def stock_generate(report, tokenizer, prompts):
    """For the model and then its base: each prompt's answer, and the seconds that it took."""
    for kind, name in ((AutoPeftModelForCausalLM, report.model.folder), (AutoModelForCausalLM, MODEL)):
        network, answers = kind.from_pretrained(name, dtype=torch.float32).eval(), {}
        for prompt in prompts:
            turn = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
            began = time.perf_counter()
            ids = network.generate(**inputs, do_sample=False, max_new_tokens=report.max_new_tokens)
            text = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            answers[prompt] = text.strip(), time.perf_counter() - began
        yield answers


def against_stock(workspace, test):
    """Stock answers some of the distinct prompts. Its time for the others follows from the tokens in their answers."""
    report, prompts = workspace.evaluations()[0], [json.loads(line)["prompt"] for line in test.read_text().splitlines()]
    rows = dict(zip(prompts, workspace.evaluation_rows(report.id, order="file", limit=len(prompts)).rows, strict=True))
    tokenizer, timed = AutoTokenizer.from_pretrained(report.model.folder), list(rows)[::STOCK_STRIDE]
    distinct, every_row, same = 0, 0, []
    for side, answers in zip(("model", "base"), stock_generate(report, tokenizer, timed), strict=True):
        ours = {prompt: getattr(row, side).answer for prompt, row in rows.items()}
        tokens = {prompt: len(tokenizer.encode(text, add_special_tokens=False)) + 1 for prompt, text in ours.items()}
        pace = sum(seconds for _, seconds in answers.values()) / sum(map(tokens.get, timed))
        distinct, every_row = distinct + pace * sum(tokens.values()), every_row + pace * sum(map(tokens.get, prompts))
        same += [text == ours[prompt] for prompt, (text, _) in answers.items()]
    return {
        "scores": {name: (each.model, each.base, each.interval) for name, each in report.scores.items()},
        "unseen_loss": report.files[0].unseen_scores["loss"].model_dump() if report.files[0].unseen_scores else None,
        "rows": len(prompts),
        "distinct_prompts": len(rows),
        "answers_equal_to_stock": f"{sum(same)} of {len(same)}",
        "precision": report.precision,
        "job_seconds": report.seconds,
        "generation_seconds": report.generation_seconds,
        "stock_seconds_for_distinct_prompts": distinct,
        "stock_seconds_for_every_row": every_row,
    }


if __name__ == "__main__":
    train, test = (Path(each).absolute() for each in sys.argv[1:3])
    runs = Path(tempfile.mkdtemp(prefix="trainwright-bench-"))
    print(f"The workspace and two screenshots are kept in {runs}.", flush=True)
    print(json.dumps(from_the_browser(runs, train, test), indent=2, ensure_ascii=False), flush=True)
    print(json.dumps(against_stock(Workspace(runs), test), indent=2))
