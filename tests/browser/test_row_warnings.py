"""What a row loses is said in the form, and stays with the run however it was started."""

import httpx
from playwright.sync_api import expect

from support import tiny
from support.console import Console, field, fill_in, unfold
from trainwright.backend import Workspace

SWITCHED = tiny.CHATML.replace("{{ m.content }}", "{{ m.reasoning_content if keep_thinking }}{{ m.content }}")


def test_warnings_reach_the_form_and_stay_on_the_run(page, tmp_path, model, config):
    rows = tiny.chats(8)
    rows[5] |= {"<b>passage</b>": "the old river"}
    rows[2]["messages"][-1]["reasoning_content"] = "a lamp"
    file, folder = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), model(template=SWITCHED)
    with Console(tmp_path / "runs") as console:
        fill_in(page, console.address, folder, file)
        verdict = page.locator("#verdict")
        expect(verdict).to_contain_text('line 6: "<b>passage</b>" is never shown')
        expect(verdict).to_contain_text("line 3: the chat template leaves out the replies' reasoning")
        verdict.get_by_role("button", name="keep_thinking").click()
        unfold(page, "Data and model")
        expect(field(page, "model.chat_template_kwargs")).to_have_value("{keep_thinking: true}")
        expect(verdict).not_to_contain_text("reasoning")

        asked = config | {"model.name": str(folder), "data.train": str(file), "train.steps": 1}
        asked["train.learning_rate"] = "auto"
        headers = {"Authorization": f"Bearer {console.token}"}
        run = httpx.post(f"{console.origin}/api/runs", json={"config": asked}, headers=headers, timeout=120).json()
        workspace = Workspace(console.runs_dir)
        checked = [str(warning) for warning in workspace.check(asked).warnings]
        assert len(checked) == 3
        assert list(run["warnings"])[:3] == checked == list(workspace.wait(run["id"]).warnings)[:3]
        page.goto(f"{console.origin}/run?id={run['id']}")
        page.get_by_text("3 warnings from the check").click()
        expect(page.locator("#check-warnings").get_by_text('"<b>passage</b>" is never shown')).to_be_visible()
