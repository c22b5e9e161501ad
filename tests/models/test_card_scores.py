"""A checkpoint's evaluations in the card of whatever leaves the workspace."""

import io
import subprocess
import tarfile
from pathlib import Path

from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from support.evaluated import made_up_rows, write_evaluation
from trainwright.backend.checkpoints.card_scores import with_scores
from trainwright.backend.store.evaluations import Candidate

PRIVATE = "/home/someone/secret project"


def clean_rows(count):
    return [row for row in made_up_rows(count) if not (row.seen or row.model.cut_off)]


def unpacked(content, folder):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(folder, filter="data")
    (model,) = folder.iterdir()
    return model


def whole_card(workspace, model):
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=model, check=True)
    assert workspace.verify(model).ok
    return (model / "README.md").read_text()


def test_a_download_has_the_scores_and_no_row_or_path(workspace, run_of, tmp_path):
    root, run = workspace.runs_dir, run_of("whole").folder
    saved = (run.checkpoint(3) / "model/README.md").read_text()
    began = b"".join(workspace.checkpoint_archive(run.id, 3).stream())
    rows, hostile = clean_rows(40), "<img src=x> ![a](b)|`.jsonl"
    files = {f"{PRIVATE}/test.jsonl": rows, f"{PRIVATE}/{hostile}": made_up_rows(20)}
    other = Candidate(name=f"{PRIVATE}/rival", folder=f"{PRIVATE}/rival")
    write_evaluation(root, files, run, 3, base=other, max_new_tokens=5)
    write_evaluation(root, files, run, 3, base=other)
    write_evaluation(root, {"/of-another-step.jsonl": rows}, run, 2)
    write_evaluation(root, {"/of-an-earlier-save.jsonl": rows}, run, 3, created_at=1)

    # As `curl -C -` resumes, with no check that the bytes are still the same.
    half = len(began) // 2
    resumed = began[:half] + b"".join(workspace.checkpoint_archive(run.id, 3).stream(half))
    card = whole_card(workspace, unpacked(resumed, tmp_path / "download"))
    own, base = (
        sum(getattr(row, side).scores["exact_match"] for row in rows) / len(rows) for side in ("model", "base")
    )
    assert card.count(f"| exact match | {own:.1%} | {base:.1%} | {100 * (own - base):+.1f} points |") == 1
    assert "the prompt or text of 4 of these rows, and 2 of them whole" in card and "On the 16 other rows" in card
    assert "Beside `rival`" in card and "up to 16 tokens" in card
    assert [each for each in ("someone", "secret", "plus 1000", "of-an", "up to 5 ", str(root)) if each in card] == []
    parsed = ModelCard(card)
    assert "<img" not in MarkdownIt().enable("table").render(parsed.text)
    results = {(each.dataset_name, each.metric_type): each.metric_value for each in parsed.data.eval_results}
    assert {name for name, _ in results} == {"test.jsonl"} and results["test.jsonl", "exact_match"] == round(own, 6)
    assert card.endswith(saved[saved.index("## Recipe") :])
    assert (run.checkpoint(3) / "model/README.md").read_text() == saved and workspace.verify(run.id, 3).ok


def test_an_export_has_them_and_its_download_gains_later_ones(workspace, run_of, in_process, tmp_path):
    root, run = workspace.runs_dir, run_of("lora").folder
    write_evaluation(root, {"/before.jsonl": clean_rows(20)}, run, 2)
    report = workspace.export(run.id, merge=True)
    assert "### `before.jsonl`" in whole_card(workspace, Path(report.dir))
    write_evaluation(root, {"/own.jsonl": clean_rows(20)}, model=report.dir)
    write_evaluation(root, {"/foreign.jsonl": clean_rows(20)}, model=tmp_path / "model")
    card = whole_card(workspace, unpacked(b"".join(workspace.export_archive(report.name).stream()), tmp_path / "out"))
    titles = ("## Evaluations", "### `before.jsonl`", "### `own.jsonl`", "foreign", "## Export", "model-index")
    assert [card.count(each) for each in titles] == [1, 1, 1, 0, 1, 1]
    assert str(root) not in card


def test_the_hub_is_not_given_a_samples_scores_as_the_files(workspace, run_of):
    run = run_of("whole").folder
    kept = write_evaluation(workspace.runs_dir, {"/large.jsonl": clean_rows(20)}, run, 3).report()
    kept.asked.max_rows, kept.files[0].warnings = kept.files[0].rows, ["15 of its 900 rows were scored, evenly spaced."]
    card = with_scores((run.checkpoint(3) / "model/README.md").read_text(), [kept])
    assert "on 15 rows (the limit that was set)" in card and "model-index" not in card
