"""The form's `eval.metric` offers the built-in metrics, and takes a function's name without running its file."""

from playwright.sync_api import expect

from support import tiny
from support.console import Console, choose, fill_in, unfold


def test_a_metric_is_chosen_or_typed_and_checked(page, model, tmp_path):
    (tmp_path / "judge.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef same(a, b): return a == b")
    with Console(tmp_path / "runs") as console:
        fill_in(page, console.address, model(), tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(40)))
        unfold(page, "Evaluation")
        block, answer = page.locator('[id="field-eval.metric"]'), page.locator("#answer")
        choose(page, "field-eval.metric", "final_number")
        expect(answer).to_contain_text("do not end in a number")
        block.locator("input").fill(f"{tmp_path}/judge.py:other")
        block.locator("input").press("Enter")
        expect(answer).to_contain_text("has no function other. It has same.")
        expect(block).to_have_attribute("data-error", f"{tmp_path}/judge.py has no function other. It has same.")
        assert block.evaluate("block => block.scrollHeight <= block.offsetHeight + 1"), "the error overflows its field"
        block.locator("input").fill(f"{tmp_path}/judge.py:same")
        block.locator("input").press("Tab")
        expect(page.get_by_role("button", name="Start")).to_be_enabled()
        expect(answer).not_to_contain_text("has no function")
    assert not (tmp_path / "ran").exists()
