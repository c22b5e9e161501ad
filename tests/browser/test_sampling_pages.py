"""The form and the pages of the tasks that sample, on written runs."""

import re
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import yaml
from playwright.sync_api import expect

from support import charts
from support.console import HOSTILE, Console, choose, field, open_sample, unfold
from support.written import trained_on, write_sampling_run

ON_POLICY = {"task": "distill", "distill.teacher": "owner/big", "distill.on_policy": True}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("sampling")
    runs = {
        "sums": write_sampling_run(root, "sums", 10, top=0.5, answer=HOSTILE, logged={HOSTILE: 7}, saves=[10]),
        "worse": write_sampling_run(root, "worse", 10, top=0.25),
        "student": write_sampling_run(root, "student", 10, config=ON_POLICY),
    }
    with Console(root, {"HF_HUB_OFFLINE": "1"}) as console:
        yield SimpleNamespace(console=console, **{name: trained_on(run).id for name, run in runs.items()})


def visit(page, site, path):
    page.goto(f"{site.console.origin}/{path}&token={site.console.token}")


def test_the_run_page_leads_with_reward_and_shows_any_steps_samples(site, page):
    visit(page, site, f"run?id={site.sums}")
    expect(page.locator(".tiles .card > span").first).to_have_text("Training reward")
    expect(page.locator(".tiles b")).to_contain_text(["1", "0.5", "110 tokens"])
    expect(page.locator("#reward small .good")).to_have_text("↑")
    assert charts.line(page, "reward", "training") == pytest.approx({step: step / 10 for step in range(1, 11)})
    assert charts.line(page, "reward", "validation")[10] == 0.5
    titles = ["Reward", "exact_match", "judge.py:brief", "Answer length", "Cut-off", "Flat groups", "gap", HOSTILE]
    expect(page.locator("figcaption h3")).to_contain_text(titles)
    expect(page.locator(".live[data-region=main]")).not_to_contain_text(re.compile("loss", re.I))
    best, worst = (page.locator(f"[data-sample={name}]") for name in ("best", "worst"))
    expect(best.locator("pre")).to_have_text(["What is 2 + 2?", f"{HOSTILE} 10", "4"])
    expect(worst).to_contain_text(re.compile(r"advantage -0.5\s+12 tokens\s+cut off"))

    page.get_by_role("button", name="Browse steps").click()
    page.get_by_role("button", name="Previous step").click()
    expect(best.locator(".answer")).to_have_text(f"{HOSTILE} 9")
    page.mouse.click(*charts.pixel(page, 3, 0.3, "reward"))
    expect(best.locator(".answer")).to_have_text(f"{HOSTILE} 3")
    page.get_by_role("button", name="Close").click()
    expect(best.locator(".answer")).to_have_text(f"{HOSTILE} 10")

    visit(page, site, f"run?id={site.student}")
    expect(page.locator("#answers")).to_contain_text("25% cut off")
    titles = ["Loss", "Answer length", "Cut-off", "gap", "Learning rate", "Gradient norm", "Throughput"]
    expect(page.locator("figcaption h3")).to_have_text([*map(re.compile, titles)])


def test_runs_with_rewards_are_listed_and_compared_by_them(site, page):
    visit(page, site, "runs?sort=name")
    expect(page.locator(f"#run-{site.sums} [data-label='Training reward']")).to_have_text("1reward")
    visit(page, site, "runs?task=grpo&sort=score")
    expect(page.locator("#runs th")).to_contain_text(["Training reward", "Best validation reward"])
    expect(page.locator("#runs .lead > a")).to_have_text(["sums", "worse"])
    visit(page, site, f"compare?id={site.worse}&id={site.sums}")
    expect(page.locator("#winner")).to_contain_text("“sums” wins: reward 0.5 at step 10, against 0.25")
    assert charts.line(page, "training-reward", "worse")[10] == 0.5
    expect(page.locator("#chart-training-loss")).to_have_count(0)


def test_a_link_to_the_evaluate_form_brings_in_settings_but_no_reward_code(site, page):
    for settings, is_taken in (("grpo.rewards=exact_match", True), ("gr'p'o.rewards=/x/steal.p'y':score", False)):
        query = {"run": site.sums, "step": 10, "evaluate": "open", "max_rows": 7, "overrides": settings}
        visit(page, site, f"checkpoint?{urlencode(query)}")
        expect(page.get_by_label("Max rows a file")).to_have_value("7")
        expect(page.get_by_label("Other settings")).to_have_value(settings * is_taken)
    expect(page.locator("#tw-toast")).to_contain_text("steal")
    page.locator("#evaluate-metrics input").click()
    expect(page.get_by_role("option")).to_have_text([re.compile(each) for each in ("reward", "exact_match", "brief")])


def test_the_form_shows_each_field_for_its_task_and_its_reward(site, page, model):
    def essentials(*keys):
        shown = "[...document.querySelectorAll('#of-a-task [id^=field-]')].map(({id}) => id.slice(6)).join()"
        page.wait_for_function(f"wanted => {shown} === wanted", arg=",".join(keys))

    open_sample(page, site.console.address)
    field(page, "model.name").fill(str(model()))
    unfold(page, "Training")
    page.get_by_role("button", name="YAML and command").click()
    essentials()
    choose(page, "field-task", "Reinforcement learning from rewards: GRPO")
    usual = ("grpo.reward_weights", "grpo.generations", "grpo.max_new_tokens")
    essentials("grpo.rewards", *usual)
    expect(field(page, "lora.dropout")).to_have_count(0)
    expect(page.locator("[id='field-grpo.rewards']")).to_contain_text("your own code")
    choose(page, "field-grpo.rewards", "pattern")
    field(page, "grpo.rewards").fill("/mine/judge.py:brief")
    field(page, "grpo.rewards").press("Enter")
    expect(page.locator("#verdict")).to_contain_text("the pattern reward needs it")
    expect(page.locator("#answer")).not_to_have_class(re.compile("stale"))
    essentials("grpo.rewards", "grpo.pattern", *usual)
    field(page, "grpo.pattern").fill(pattern := r" \d{1,3}: [a-z]+ ")
    source = page.locator("#source pre").first
    expect(source).to_contain_text("[a-z]")
    assert yaml.safe_load(source.text_content())["grpo"] == {
        "rewards": ["pattern", "/mine/judge.py:brief"],
        "pattern": pattern,
    }

    choose(page, "field-task", "Distillation from a teacher")
    essentials("distill.teacher", "distill.on_policy")
    expect(page.locator("#group-1 .tw-idle")).to_contain_text("Rewards: pattern, /mine/judge.py:brief")
    expect(field(page, "lora.dropout")).to_be_visible()
    field(page, "distill.on_policy").check()
    field(page, "distill.teacher").fill(str(model()))
    field(page, "distill.max_new_tokens").fill("8")
    expect(page.get_by_text("16 samples a step, of at most 8 tokens each")).to_be_visible()
    expect(field(page, "lora.dropout")).to_have_count(0)
