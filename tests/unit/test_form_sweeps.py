"""The sweep that the New run form's values spell, its check, and the links that fill it in."""

import html
import json
import re
import shlex

import pytest
import yaml

from support.written_sweeps import write_sweep
from trainwright.backend import Workspace
from trainwright.backend.config.documents import flattened
from trainwright.backend.errors import InputError
from trainwright.backend.manager.results import SweepRequest
from trainwright.webui import form
from trainwright.webui.pages.new_run import edits, links, routes, varying

RATE = "train.learning_rate"


def read(changes):
    return varying.read(form.BLANK | changes)


@pytest.mark.parametrize(
    ("changes", "vary"),
    [
        ({RATE: "1e-4, 2e-4,4e-4"}, [f"{RATE}=1e-4,2e-4,4e-4"]),
        ({RATE: "[auto, 1e-3]"}, [f"{RATE}=auto,1e-3"]),
        ({RATE: "0.001,0.002"}, [f"{RATE}=0.001,0.002"]),
        ({RATE: "loguniform(1e-5, 1e-3)"}, [f"{RATE}=loguniform(1e-5, 1e-3)"]),
        ({"seed": "0,1", "lora.rank": "8,16,"}, ["lora.rank=8,16", "seed=0,1"]),
        ({"data.max_length": "128, 256"}, ["data.max_length=128,256"]),
        (
            {"also": ["train.schedule=linear", "lora.dora=true"]},
            ["train.schedule=cosine,linear", "lora.dora=false,true"],
        ),
        ({"others": " model.name=a/b, c/d \n\n"}, ["model.name=a/b, c/d"]),
        ({RATE: "1e-4,"}, []),
        ({"also": ["train.schedule=cosine"]}, []),
        ({"lora.rank": "8, 16", "method": "full"}, []),
    ],
)
def test_lists_make_a_sweep(changes, vary):
    assert read(changes).vary == vary


def test_a_comma_keeps_its_meaning_in_every_field_that_is_no_number():
    texts = {"name": "a, b", "data.train": "/x, y.csv", "lora.targets": "q_proj, v_proj", "train.betas": "0.8, 0.9"}
    varied = read(texts | {"compute.devices": "0, 1", RATE: "1e-4,"})
    config = flattened(form.to_config(varied.values))
    assert varied.vary == []
    assert [config[key] for key in (*texts, "compute.devices", RATE)] == [
        *("a, b", "/x, y.csv", ["q_proj", "v_proj"], [0.8, 0.9], [0, 1], 1e-4)
    ]


@pytest.mark.parametrize(
    ("key", "text", "number", "values"),
    [
        ("train.steps", "1,000", "1000", "1, 000"),
        ("train.steps", "1,000, 2,000", "1000, 2000", "1, 000, 2, 000"),
        ("data.max_length", "128,256", "128256", "128, 256"),
        ("train.epochs", "1,5", "1.5", "1, 5"),
        (RATE, "2,5e-4", "2.5e-4", "2, 5e-4"),
    ],
)
def test_what_could_be_one_number_is_refused_with_a_button_for_each_reading(key, text, number, values, workspace):
    current = edits.Form(values={}).holding({key: text})
    checked = routes._checked(routes.Check(values=current.values), workspace)
    fixes = [json.loads(html.unescape(each)) for each in re.findall("data-fix='(.*?)'", checked.panels["verdict"])]
    assert checked.start == "Start"
    after = [edits.with_fix(current, fix).form.values[key] for fix in fixes]
    assert after[1] == values
    assert [*map(float, after[0].split(","))] == [*map(float, number.split(","))]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"also": ["lora.dora=true"], "method": "full"}, "also"),
        ({"seed": "0, 1", "random": "two"}, "random"),
        ({"train.steps": "10, 20", "train.epochs": "2"}, "train.steps"),
    ],
)
def test_nothing_that_was_typed_is_silently_ignored(changes, key):
    with pytest.raises(InputError) as refused:
        read(changes)
    assert [problem.key for problem in refused.value.problems] == [key]
    assert [problem.key for problem in read({"random": "3", "prune": True}).idle] == ["random", "prune"]


def test_any_sweep_comes_out_of_the_form_as_it_went_in():
    vary = {
        "lora.rank": "8,16",
        "train.schedule": "linear,constant",
        "lora.dora": "true,false",
        "lora.targets": "[q_proj,v_proj],all-linear",
        "data.train": 'a.jsonl,"c, d.csv"',
    }
    request = SweepRequest(config={}, vary=vary, random=5, random_seed=0, prune=True)
    varied = varying.read(form.taken_back(form.BLANK | varying.spelled(request)))
    assert dict(each.split("=", 1) for each in varied.vary) == vary
    assert varied.options == {"random": 5, "random_seed": 0, "prune": True}


def test_the_check_counts_the_runs_and_lays_each_problem_to_its_values(workspace, config):
    def checked(changes):
        values = form.to_values(config | {"lora.rank": 4, "data.eval_fraction": 0.2}) | changes
        found = routes._checked(routes.Check(values=values), workspace)
        return found, " ".join(html.unescape(re.sub("<[^>]*>", "", found.panels["verdict"])).split())

    found, words = checked({RATE: "1e-4, 0.1", "lora.rank": "2, 32, 8", "seed": "0, 1", "prune": True})
    assert found.start == "Start 12 runs"
    assert "Ready with 1 warning" in words
    assert "(With Learning rate=0.1.) Set Learning rate to 1e-4" in words
    assert re.search("Below is rank=32, .*6 were checked|6 were checked.*Below is rank=32, ", words)
    document, command = map(html.unescape, re.findall("<pre>(.*?)</pre>", found.panels["source"], re.S))
    arguments = shlex.split(command)
    vary = [arguments[at + 1] for at, word in enumerate(arguments) if word == "--vary"]
    assert (arguments[1], "--prune" in arguments) == ("sweep", True)
    assert len(workspace.check_sweep(yaml.safe_load(document), vary, quick=True).combinations) == 12

    found, words = checked({"lora.rank": "0, 8", "others": "lora.targets=all-linear, [nowhere]"})
    assert "2 problems to fix" in words
    assert "(With LoRA rank=0.) Use LoRA with rank 8" in words
    assert re.search(r"nowhere.*\(With .*LoRA targets=\[nowhere\]", words)

    assert checked({RATE: "loguniform(1e-5, 1e-3)", "random": "5"})[0].start == "Start 5 runs"
    assert "no winner without validation rows" in checked({"seed": "0, 1", "data.eval_fraction": "0"})[1]
    assert workspace.sweeps() == []


def test_the_rates_lie_around_auto_and_do_not_outlast_their_method(workspace):
    def rates(current):
        return edits.with_rates(current, workspace.rates_around_auto)

    tried = rates(edits.Form(values={}).holding({RATE: "7e-3"}))
    assert tried.form.values[RATE] == "6.7e-5, 2e-4, 6e-4"
    assert "went from 7e-3" in tried.notice.html
    full = edits.settled(tried.form.model_copy(update={"values": tried.form.values | {"method": "full"}})).form
    assert full.values[RATE] == ""
    assert rates(full).form.values[RATE] == "6.7e-6, 2e-5, 6e-5"


def test_a_link_widens_the_grid_at_its_edge_and_hides_the_secrets(tmp_path):
    curves = {("2e-4",): [1.0] * 5, ("4e-4",): [2.0] * 5}
    sweep, _ = write_sweep(tmp_path, [RATE], curves, config={"report.webhook": "https://host.example/secret"})
    workspace = Workspace(tmp_path)
    assert links.linked_values({"sweep": sweep}, workspace)[RATE] == "2e-4, 4e-4"
    values = links.linked_values({"sweep": sweep, "widen": RATE}, workspace)
    assert values[RATE] == "5e-5, 1e-4, 2e-4, 4e-4"
    assert "secret" not in str(values)
    assert routes.runnable(values, workspace)["report"]["webhook"] == "https://host.example/secret"
    assert varying.widened(RATE, "loguniform(1e-4, 1e-3)", ["2e-3", "4e-3"]) == "loguniform(1e-4,4e-3)"
