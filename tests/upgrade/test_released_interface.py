"""Today's commands, config keys, Python names, result fields and routes, against the list of the released ones."""

import pytest

from support.releases import RELEASED_INTERFACE, copy_checkout, list_interface

RELEASED = set(RELEASED_INTERFACE.read_text().splitlines())

# A file or folder of the source, a change that a refactoring might make in it, and a line that must then be missed.
PLANTED = [
    ("backend/cli", "def doctor(", "def examine(", "command trainwright doctor"),
    ("webui/commands.py", '"--open"', '"--browse"', "command trainwright ui --open"),
    ("backend/config", "    max_grad_norm:", "    clip_norm:", "key train.max_grad_norm"),
    ("backend/config", '"cosine", "linear", ', '"cosine", ', "key train.schedule = linear"),
    ("backend/manager", "def gpu_report(", "def test_gpu(", "python Workspace.gpu_report"),
    (
        "backend/manager",
        "run: str, position: int",
        "run: str, place: int",
        "python Workspace.move takes .position in place 2",
    ),
    ("backend/store", "    first_eval_loss:", "    initial_loss:", "python Workspace.show returns .first_eval_loss"),
    ("backend/store", "    frozen:", "    stuck:", "route GET /api/runs/* returns .stall.ranks.frozen"),
    ("webui/api", '/timeline"', '/notices"', "route GET /api/runs/*/timeline"),
    ("webui/api", "    merge:", "    merged:", "route POST /api/runs/*/export takes .merge"),
]


def test_all_that_was_released_is_still_there():
    assert sorted(RELEASED - list_interface()) == []


@pytest.fixture(scope="module")
def missed(tmp_path_factory):
    package = copy_checkout(tmp_path_factory.mktemp("planted") / "trainwright")
    for place, old, new, _ in PLANTED:
        for file in [package / place] if place.endswith(".py") else (package / place).rglob("*.py"):
            file.write_text(file.read_text().replace(old, new))
    return RELEASED - list_interface(package.parent)


@pytest.mark.parametrize("line", [line for *_, line in PLANTED])
def test_a_removed_or_renamed_name_is_missed(missed, line):
    assert line in missed
