"""Kept evaluations in Chromium. `tests/workspace/test_evaluating.py` makes real ones with the form."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from support.console import HOSTILE, Console
from support.evaluated import made_up_rows, write_evaluation
from support.written import write_run

# Where each drawn interval lies beside zero: -1 wholly to the left, 1 to the right, 0 across it.
SIDES = """(drawings) => drawings.map((drawing) => {
    const [whole, bar] = [drawing, drawing.querySelector("i")].map((each) => each.getBoundingClientRect());
    const zero = whole.left + whole.width / 2;
    return (bar.left > zero) - (bar.right < zero);
})"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluations")
    run, rows = write_run(root, "sums", 10, saves=(10,)), made_up_rows(100)
    rows[41].prompt = rows[41].reference = rows[41].model.answer = HOSTILE
    files = {"/data/valid.jsonl": rows, "/data/<b>general.jsonl": made_up_rows(90, 1, 0.1)}
    kept = write_evaluation(root, files | {"/data/same.jsonl": made_up_rows(9, 2, 0.4)}, run, 10)
    lone = [row.model_copy(update={"base": None}) for row in made_up_rows(5)]
    alone = write_evaluation(root, {"/data/lone.jsonl": lone}, model="/models/foreign", warnings=["It has no base."])
    with Console(root) as console:
        address = f"{console.origin}/{{}}&token={console.token}".format
        yield SimpleNamespace(console=console, address=address, kept=kept, alone=alone, rows=rows)


def test_the_answer_comes_first_and_the_rows_can_be_searched_filtered_and_paged(page, site):
    page.goto(site.address(f"evaluation?id={site.kept.id}&start=9999&by=nonsense&file=x"))
    expect(page.locator("#verdict[data-verdict=better]")).to_contain_text("The verdict on /data/valid.jsonl is better.")
    own, base = (sum(getattr(row, side).scores["exact_match"] for row in site.rows) for side in ("model", "base"))
    score = page.locator("#scores [data-metric=exact_match]")
    expect(score).to_contain_text(re.compile(rf"{own:.1f}%\s+{base:.1f}%\s+\+{own - base:.1f} points"))
    expect(page.locator("#overlap")).to_contain_text("20 of 100 rows: 10 whole, and 10 with another answer.")
    expect(page.locator("#cut-off")).to_be_in_viewport()
    expect(page.locator("#unseen-scores h3")).to_contain_text("80 rows")
    assert page.locator("#scores .interval").evaluate_all(SIDES) == [1, 1, 1]  # A lower loss, too, is to the right.
    expect(page.locator("#rows .pager")).to_contain_text("81 to 100 of 100 rows")

    rows = page.locator("#rows .compared")
    page.get_by_label("Order").select_option("worst")
    expect(rows.first).to_have_attribute("data-change", "worse")
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#rows .pager")).to_contain_text("21 to 40 of")
    expect(rows.first).to_be_in_viewport()
    page.locator("#cut-off").get_by_role("button", name="Show them").click()
    expect(rows).to_have_count(14)
    page.get_by_label("Search the rows").press_sequentially("ONERROR")
    expect(rows).to_have_count(1)
    page.reload()
    expect(rows.locator("pre")).to_have_text([HOSTILE, HOSTILE, HOSTILE, site.rows[41].base.answer])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 1 + 100 + 90 + 9

    for name, side in (("<b>general.jsonl", -1), ("same.jsonl", 0)):
        page.locator("#files").get_by_role("button", name=name).click()
        expect(page.locator("#scores h3")).to_contain_text(name)
        assert page.locator("#scores .interval").evaluate_all(SIDES)[0] == side
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    page.get_by_role("link", name="Evaluate again…").click()
    expect(page.get_by_label("Data files")).to_have_value("/data/valid.jsonl\n/data/<b>general.jsonl\n/data/same.jsonl")
    expect(page.locator("#evaluations tbody tr")).to_contain_text("worse on <b>general.jsonl")


def test_they_are_found_from_checkpoints_and_deleted_even_if_damaged(page, site):
    page.goto(site.address("checkpoints?"))
    page.get_by_role("link", name="Evaluations").click()
    expect(page.locator("#evaluations tbody tr")).to_have_count(2)
    page.get_by_label("Search the evaluations").fill("LONE")
    expect(page.locator("#evaluations tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Open").click()
    expect(page.locator("#scores th")).to_have_text(["Metric", "This model"])
    page.get_by_role("link", name="Choose a model to compare with").click()
    form = page.locator("#evaluate-form")
    expect(form.get_by_label("Model", exact=True)).to_have_value("/models/foreign")
    form.get_by_label("Model", exact=True).fill("sums")
    form.get_by_label("Metrics").fill("/nowhere/judge.py:score")  # With no Enter, it must still count.
    form.get_by_role("button", name="Evaluate", exact=True).click()
    expect(form.locator(".notice")).to_contain_text(["judge.py", "Data files: /data/lone.jsonl does not exist"])
    page.go_back()
    expect(page.locator("#rows .compared")).to_have_count(5)
    site.alone.rows_file(0).unlink()
    expect(page.locator("#rows")).to_contain_text("cannot be read")
    site.alone.report_file.write_text("")
    expect(page.get_by_role("heading", name="This evaluation cannot be shown")).to_be_visible()
    page.confirms = True
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#evaluations tbody tr")).to_have_count(1)
    assert not site.alone.path.exists()
