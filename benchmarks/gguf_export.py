"""Tunes SmolLM2 on the bundled sample and exports GGUF files, from the browser; then asks the downloaded q4_k_m."""

import json
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import openai
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from support.console import Console, chromium
from support.llama_cpp import ready_llama_cpp
from trainwright.backend import Workspace

ALSO = ("q8_0", "q6_k", "q2_k")
# Model-written, and not in the sample.
QUESTIONS = (
    "What is the capital of Portugal?",
    "How many strings does a violin have?",
    "What do pandas eat?",
    "Which metal is liquid at room temperature?",
    "What is seven times eight?",
    "Who painted the Sistine Chapel?",
    "Why do leaves fall in autumn?",
    "Name a fruit that is yellow.",
)
OPENING, ENDING = "Ahoy!", "Keep the light burning."


def from_the_browser(runs):
    workspace = Workspace(runs)
    with Console(runs) as console, chromium() as browser:
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(3600 * 1000)
        page.goto(console.address)
        page.get_by_role("button", name="Start", exact=True).click()
        page.wait_for_url("**/run?*")
        page.goto("about:blank")  # Drawing its charts would take from the same two cores.
        run = workspace.wait(workspace.list()[0].id)
        page.goto(f"{console.origin}/checkpoint?run={run.id}&step={workspace.checkpoints(run.id)[-1].step}")
        page.get_by_label("GGUF, for").check()
        for name in ALSO:
            page.get_by_role("checkbox", name=re.compile(f"^{name}")).check()
        page.get_by_role("button", name="Export", exact=True).click()
        began, link = (
            time.time(),
            page.locator("#exports").get_by_role("link", name=re.compile("Download .*Q4_K_M.gguf")),
        )
        link.wait_for()
        seconds = time.time() - began
        page.screenshot(path=runs / "export.png", full_page=True)
        with page.expect_download() as download:
            link.click()
        download.value.save_as(file := runs / download.value.suggested_filename)
    return file, {"export_seconds": seconds} | workspace.exports()[0].gguf.model_dump()


def answers(server, file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=10)
    command = [server, "--model", file, "--jinja", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            for question in QUESTIONS:
                chat = [{"role": "user", "content": question}]
                reply = client.chat.completions.create(model="any", messages=chat, temperature=0, max_tokens=200)
                yield reply.choices[0].message.content, reply.choices[0].finish_reason
        finally:
            process.terminate()


def stock_answers(model, tokenizer):
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=200)[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(ids, skip_special_tokens=True), "stop" if ids[-1] == tokenizer.eos_token_id else "length"


def compared(server, file, workspace):
    folder = workspace.checkpoints(workspace.list()[0].id)[-1].model_dir
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    said = {"q4_k_m": list(answers(server, file)), "trained": list(stock_answers(model, tokenizer))}
    with model.disable_adapter():
        said["base"] = list(stock_answers(model, tokenizer))
    return {
        name: {
            "opens_in_its_manner": sum(text.startswith(OPENING) for text, _ in replies),
            "ends_in_its_manner": sum(text.endswith(ENDING) for text, _ in replies),
            "stops": sum(reason == "stop" for _, reason in replies),
            "answers": [text for text, _ in replies],
        }
        for name, replies in said.items()
    }


if __name__ == "__main__":
    tools, runs = ready_llama_cpp(), Path(tempfile.mkdtemp(prefix="trainwright-bench-"))
    print(f"The workspace and a screenshot are kept in {runs}.", flush=True)
    file, figures = from_the_browser(runs)
    print(json.dumps(figures | compared(tools.server, file, Workspace(runs)), indent=2, ensure_ascii=False))
