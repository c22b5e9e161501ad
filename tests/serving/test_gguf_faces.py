"""What the commands, the routes and the pages make of a GGUF export. Its records are written, and its files made up."""

import hashlib
import io
import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from starlette.datastructures import QueryParams

from support.evaluated import made_up_rows, write_evaluation
from support.written import write_run
from support.written_gguf import TOO_FAR, made_up_report, write_gguf_export
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.card_scores import with_scores
from trainwright.backend.checkpoints.gguf.choosing import safer
from trainwright.backend.checkpoints.verify.gguf_folder import is_gguf
from trainwright.backend.cli.checkpoint_output import print_export
from trainwright.backend.errors import refusal
from trainwright.webui.api import REFUSALS, api_routes, refused
from trainwright.webui.pages import checkpoints as checkpoints_page

Q4 = "tiny-Q4_K_M.gguf"
TABLE = [
    ["f16", "40.0 KiB", "2e-5", "100.0%", "0.875", "55.0%", "not kept"],
    ["q8_0", "22.0 KiB", "0.0012", "98.4%", "0.875", "55.0%", "tiny-Q8_0.gguf"],
    ["q4_k_m", "12.0 KiB", "0.0345", "91.2%", "0.875", "55.0%", Q4],
    ["q2_k", "8.0 KiB", "1.75", "41.0%", "0.875", "55.0%", "failed"],
    ["base model", "0.9", "56.0%", "for scale"],
]
ANSWER = "q4_k_m (12.0 KiB), picks the trained model's top token at 91.2% of positions. The base model does at 56.0%."


@pytest.fixture
def run(workspace):
    workspace.runs_dir.mkdir(exist_ok=True)
    return write_run(workspace.runs_dir, "chat", 50, saves=(50,))


@pytest.fixture
def report(run):
    return write_gguf_export(run, 50, "q8_0", "q4_k_m", "q2_k")[1]


@pytest.fixture
def client(workspace):
    (server := FastAPI(exception_handlers=dict.fromkeys(REFUSALS, refused))).include_router(api_routes(workspace))
    return TestClient(server)


def table_in(output):
    return [re.split(r"  +", line) for line in output.splitlines() if re.match(r"(f16|q\d\w+|base model)  ", line)]


def flip(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_each_command_that_shows_an_export_gives_size_beside_damage(workspace, report, cli, capsys):
    print_export(report)
    (job,) = workspace.jobs()
    outputs = [capsys.readouterr().out, cli("exports"), cli("jobs", "--wait", job.id), cli("verify", report.dir)]
    for output in outputs:
        assert table_in(output) == TABLE
        assert "llama.cpp b9222, on 1,234 tokens of 8 validation rows" in output
        assert TOO_FAR in output
    assert ANSWER in outputs[0]
    assert ANSWER in cli("jobs")
    advised = re.search(r"Next: `trainwright (serving \S+)`", outputs[0])[1]
    assert "llama-server --model" in cli(*advised.split())


def test_a_failed_export_shows_its_table_and_what_to_try(run, cli, capsys):
    job, report = write_gguf_export(run, 50, "q2_k")
    print_export(report)
    output = capsys.readouterr().out
    assert table_in(output) == table_in(cli("jobs", "--wait", job, status=1)) == [TABLE[0], *TABLE[3:]]
    assert f"`trainwright export {run.id} --step 50 --format gguf --quantize q8_0`" in output

    gguf = made_up_report("q8_0", "q2_k")
    gguf.files[1].problems = ["Too far."]
    assert safer(gguf) == "f16"
    gguf.files[0].problems = ["The conversion itself is wrong."]
    assert safer(gguf) is safer(made_up_report("q4_k_m")) is None


def test_quantize_reaches_the_workspace_from_the_command_and_over_http(run, cli, client, monkeypatch):
    asked = []

    def export_later(_workspace, _run, to=None, **options):
        asked.append((options["format"], options["quantize"]))
        raise refusal("test", "went no further.")

    monkeypatch.setattr(Workspace, "export_later", export_later)
    cli("export", run.id, "--format", "gguf", "--quantize", "q4_k_m,q8_0", "--quantize", "f16", status=2)
    for quantize in ("q4_k_m,q8_0", ["q4_k_m"]):
        client.post(f"/api/runs/{run.id}/export", json={"format": "gguf", "quantize": quantize})
    assert asked == [("gguf", ["q4_k_m,q8_0", "f16"]), ("gguf", "q4_k_m,q8_0"), ("gguf", ["q4_k_m"])]


@pytest.mark.parametrize(
    ("ending", "asked"),
    [
        ("", ("hf", False, None, [])),
        ("-merged-bf16", ("hf", True, "bf16", [])),
        ("-fp16-mine", ("mine", False, "fp16", [])),
        ("-gguf", ("gguf", False, None, [])),
        ("-gguf-bf16", ("gguf", False, None, ["bf16"])),
        ("-gguf-f16-q8_0-q4_k_m", ("gguf", False, None, ["f16", "q8_0", "q4_k_m"])),
    ],
)
def test_its_name_alone_says_what_to_ask_for_again(workspace, run, ending, asked):
    (workspace.runs_dir / f"exports/{run.id}-step-50{ending}/model").mkdir(parents=True)
    (kept,) = workspace.exports(workspace.checkpoint(run.id, 50))
    assert (kept.ok, kept.run_id, kept.step) == (False, run.id, 50)
    assert (kept.format, kept.merge, kept.dtype, kept.quantize) == asked


def test_each_file_is_downloaded_alone_and_resumed(report, client):
    address, content = f"/api/exports/{report.name}/files", Path(report.dir, Q4).read_bytes()
    (listed,) = client.get("/api/exports").json()
    assert (listed["format"], listed["gguf"]) == ("gguf", report.gguf.model_dump())
    whole = client.get(f"{address}/{Q4}")
    assert (whole.content, whole.headers["content-disposition"]) == (content, f'attachment; filename="{Q4}"')
    assert whole.headers["etag"] == f'"{hashlib.sha256(content).hexdigest()}"'
    assert client.head(f"{address}/{Q4}").headers["content-length"] == "12288"
    rest = client.get(f"{address}/{Q4}", headers={"Range": "bytes=5000-", "If-Range": whole.headers["etag"]})
    assert (rest.status_code, rest.content) == (206, content[5000:])
    assert client.get(f"{address}/{Q4}", headers={"Range": "bytes=5000-", "If-Range": '"other"'}).content == content
    assert client.get(f"{address}/Modelfile.q4_k_m").text == f"FROM ./{Q4}\n"

    Path(report.dir, "added.gguf").write_text("Not in the manifest.")
    for unlisted in ("added.gguf", "tiny-Q2_K.gguf", "%2e%2e/manifest.json", ""):
        answer = client.get(f"{address}/{unlisted}")
        assert (answer.status_code, Q4 in answer.json()["errors"][0]["message"]) == (404, True)


def test_a_damaged_one_is_not_handed_out_and_is_asked_for_again_as_it_was(workspace, report, client):
    Path(report.dir, Q4).write_bytes(b"GGUF")
    for route in ("download", f"files/{Q4}"):
        assert "is damaged" in client.get(f"/api/exports/{report.name}/{route}").json()["errors"][0]["message"]
    html = checkpoints_page.view(workspace, QueryParams())
    assert "/files/" not in html
    body = json.loads(re.search(r"data-body='([^']*)'[^>]*>Export again", html)[1])
    assert body == {"step": 50, "format": "gguf", "merge": False, "dtype": None, "quantize": ["q8_0", "q4_k_m", "q2_k"]}


def test_a_download_verifies_and_its_proof_is_quoted_only_while_its_files_are_whole(workspace, run, report, tmp_path):
    rows = [row for row in made_up_rows(20) if not (row.seen or row.model.cut_off)]
    write_evaluation(workspace.runs_dir, {"/a.jsonl": rows}, run, 50)
    with tarfile.open(fileobj=io.BytesIO(b"".join(workspace.export_archive(report.name).stream()))) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / report.name
    card = (folder / "README.md").read_text()
    assert "## Evaluations\n\nThese are the checkpoint's scores, not those of the GGUF files" in card
    assert "model-index" not in card
    assert "model-index" in with_scores(card.replace("gguf", "transformers"), workspace.evaluations(run.id))
    for place in (folder, report.dir, Path(report.dir).parent):
        verdict = workspace.verify(place)
        assert (verdict.outcome, verdict.gguf) == ("passed", report.gguf)
        assert [(level.name, level.outcome) for level in verdict.levels] == [("Files", "passed"), ("Proof", "not run")]
        assert "The proof is the one recorded then." in verdict.headline

    shutil.copy(folder / Q4, folder / "added.gguf")
    assert workspace.verify(folder).unchecked == ["added.gguf, since it is no part of the export"]
    flip(folder / Q4)
    (folder / "Modelfile").unlink()
    verdict = workspace.verify(folder)
    assert (verdict.ok, verdict.gguf) == (False, None)
    assert [problem.split()[0] for problem in verdict.problems] == ["Modelfile", Q4]


def test_whatever_needs_a_hugging_face_model_says_that_this_is_gguf(workspace, run, report, chat_file, tmp_path):
    (strangers := tmp_path / "elsewhere").mkdir()
    bare, model = Path(shutil.copy(Path(report.dir, Q4), strangers)), Path(report.dir)
    for place in (model, model.parent, model / Q4, strangers, bare):
        config = {"task": "sft", "model.name": str(place), "data.train": str(chat_file)}
        assert [each.key for each in workspace.check(config).errors if "is GGUF" in each.message] == ["model.name"]
        for refuses in (
            lambda place: workspace.evaluate(place, data=chat_file),
            lambda place: workspace.evaluate(run.id, data=chat_file, against=place),
            lambda place: workspace.repair(place, tmp_path / "mended"),
            lambda place: workspace.export(run.id, base=place),
        ):
            with pytest.raises(InputError, match="is GGUF, which"):
                refuses(place)

    with pytest.raises(InputError, match="export it again to repeat it"):
        workspace.verify(model, behaviour=True)
    with pytest.raises(InputError, match=re.escape(f"Give its folder, {model}.")):
        workspace.verify(model / Q4)
    for place in (strangers, bare):
        for verify in (workspace.verify, workspace.verify_folder_later):
            with pytest.raises(InputError, match="is GGUF with no trainwright-manifest"):
                verify(place)
    assert len(workspace.jobs()) == 1


def test_a_checkpoint_that_was_converted_in_place_is_still_a_hugging_face_model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/Model-F16.gguf").touch()
    assert is_gguf(tmp_path)
    (tmp_path / "model/model.safetensors").touch()
    assert not is_gguf(tmp_path) and not is_gguf(tmp_path / "model")


def test_it_outlives_its_run_and_a_cleaning(workspace, run, report):
    assert workspace.remove(run.id).exports == [report.name]
    workspace.clean(yes=True)
    (kept,) = workspace.exports()
    assert (kept.ok, kept.run_id, kept.gguf) == (True, None, report.gguf)
    assert workspace.verify(kept.model_dir).ok
