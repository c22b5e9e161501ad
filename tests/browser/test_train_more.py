"""The Run page's "Train more" form, and the links between a run and its extension."""

import re
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from support import written
from support.batched import Launch
from support.console import HOSTILE, Console, choose, field
from trainwright.backend import Workspace


@pytest.fixture(scope="module")
def site(tmp_path_factory, config):
    """One epoch of LoRA under a cosine. Another run holds the machine, so that an extension stays queued."""
    workspace = Workspace(tmp_path_factory.mktemp("train-more") / "runs")
    launch = Launch(workspace, 1, cpu=True)
    run = launch.add(config | {"name": HOSTILE, "lora.rank": 2, "checkpoint.every_steps": 5}).folder
    launch.run()
    run.update_state(status="finished", ended_at=run.spec().created_at)
    blocker = written.write_run(workspace.runs_dir, "in the way", 1, total=9, status="running")
    with written.holding(blocker), Console(workspace.runs_dir) as console:
        yield SimpleNamespace(console=console, workspace=workspace, run=run)


def test_the_form_shows_its_schedule_outlives_the_console_and_starts_one_linked_run(site, page):
    page.goto(site.console.address)
    page.goto(f"{site.console.origin}/run?id={site.run.id}")
    page.get_by_role("button", name="Train more").press("Enter")
    total, words = page.get_by_label("New total"), page.locator("#more-schedule-words")
    expect(total).to_be_focused()
    expect(words).to_contain_text("Adds 10 steps, from step 10 to step 20 (epoch 2). The learning rate warms up from 0")
    total.fill("1")
    expect(page.locator("#more-preview .error")).to_contain_text("already has 10 steps (1 epoch)")
    choose(page, "more-unit", "steps")
    choose(page, "more-schedule", "linear")
    total.fill("30")
    expect(words).to_contain_text("decays linearly to 0 at the end of step 30")

    site.console.kill()
    site.console.start()
    page.reload()
    expect(total).to_have_value("30")
    expect(page.get_by_label("Counted in")).to_have_value("steps")
    page.get_by_role("button", name="Start the new run").dblclick()
    expect(page.locator("#extension")).to_contain_text("decays linearly to 0 at the end of step 30")
    expect(page.locator("#step")).to_have_text("step 10 of 30")
    expect(page.locator("#chart-loss [data-mark=extended]")).to_be_visible()
    expect(page.locator("#train-more")).to_have_count(0)
    (child,) = site.workspace.extensions(site.run.id)

    page.locator("#stages a").click()
    expect(page.locator("#extensions a")).to_have_text(child.name)
    expect(page.locator("#evaluate")).to_have_attribute("href", re.compile("evaluate=open"))


def test_a_checkpoint_points_at_the_form_and_without_its_state_at_a_run_with_the_same_adapter(site, page):
    shutil.rmtree(site.run.checkpoint(5) / "state")
    page.goto(site.console.address)
    page.goto(f"{site.console.origin}/checkpoint?run={site.run.id}&step=10")
    page.locator("#training-on").get_by_role("link", name="Train more").click()
    expect(page.get_by_label("From step")).to_have_value("10")
    page.get_by_label("From step").fill("5")
    refusal = page.locator("#more-preview .error")
    expect(refusal).to_contain_text("whose optimizer state was deleted")
    expect(refusal).not_to_contain_text("trainwright")
    page.locator("#more-instead").click()
    expect(field(page, "model.name")).to_have_value(str(site.run.checkpoint(5) / "model"))
    expect(page.get_by_text("going on with the adapter of rank 2")).to_be_visible()
