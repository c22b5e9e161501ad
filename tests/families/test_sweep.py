"""A dozen architectures through the whole product. `make families` takes all of them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.family_page import page
from support.family_sweep import read_result
from support.family_verdict import CRASHED, EXACT, REFUSED, WRONG

# Whether each gets padding-free packing. A recurrent or convolutional layer would carry one row into the next.
FAMILIES = {
    "qwen3": True,
    "qwen3_5": False,
    "qwen3_vl": True,
    "gemma3": True,
    "gemma4": True,
    "mistral3": True,
    "llama4": False,
    "gpt_oss": False,
    "deepseek_v3": True,
    "lfm2": False,
    "granitemoehybrid": False,
    "cohere2_vision": True,
}
PAGE = Path(__file__).parents[2] / "docs" / "models.md"


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """In a process of its own, since it forks."""
    folder = tmp_path_factory.mktemp("families")
    command = [sys.executable, "-m", "support.family_faults", folder, *FAMILIES, "blip"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
    return lambda name: read_result(folder, name)


@pytest.mark.parametrize(("model_type", "packed"), FAMILIES.items())
def test_a_family_is_exact_with_its_fast_paths(result, model_type, packed):
    found = result(model_type)
    assert (found.verdict, found.reason) == (EXACT, "")
    assert found.ran["batches"] == ("unpadded" if packed else "padded")
    assert (found.ran["logits"], found.ran["cached_generation"]) == ("chunked", "equal")


def test_check_refuses_what_would_crash_after_it(result):
    assert result("blip").verdict == REFUSED and "pixel_values" in result("blip").reason
    assert result("no trial").verdict == CRASHED


@pytest.mark.parametrize(("fault", "sign"), [("skewed gradient", "the gradient of"), ("unproved packing", "its loss")])
def test_the_sweep_sees_a_fault_that_the_run_does_not(result, fault, sign):
    assert result(fault).verdict == WRONG and sign in result(fault).reason


def test_the_published_page_says_what_the_sweep_finds(result):
    written = page([result(name) for name in (*FAMILIES, "blip")])
    rows = re.findall(r"^\| `.*", written, flags=re.MULTILINE)
    assert len(rows) == len(FAMILIES) + 1
    assert set(rows[:-1]) <= set(PAGE.read_text().splitlines())
    assert "| Crashed after `check` | 0 |\n| Silently wrong | 0 |" in PAGE.read_text()


def test_the_page_names_a_failure(result):
    written = page([result("qwen3"), result("unproved packing")])
    assert "| Silently wrong | 1 |" in written and "| `lfm2` | LoRA: its loss is" in written
