"""The shortcuts of our processes' imports and exits leave out work, and change nothing else."""

import json
import subprocess
import sys

import pytest
import transformers

_SHORTENED = """
import gc, json, sys
from trainwright.backend import imports
with imports.at_start():
    import sqlite_utils, transformers.modeling_utils
found = {"loaded": [name for name in ("pandas", "scipy", "scipy.optimize") if name in sys.modules]}
found["collects"] = gc.isenabled()
found["names"] = [each._class_to_module for each in (transformers, transformers.models)]
scan = sys.modules["transformers.utils.import_utils"].create_import_structure_from_path.cache_info()
found["scanned_once"] = scan.hits > 100
from transformers.loss.loss_for_object_detection import linear_sum_assignment
found["assigned"] = linear_sum_assignment([[1, 9], [0, 1]], maximize=True)[1].tolist()
import pandas, scipy.optimize
found["later"] = [pandas.Series([1, 2]).sum().item(), round(scipy.optimize.brentq(lambda x: x - 2, 0, 5))]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def shortened():
    return json.loads(subprocess.check_output([sys.executable, "-P", "-c", _SHORTENED]))


def test_pandas_and_scipy_are_left_out_until_they_are_used(shortened):
    assert shortened["loaded"] == []
    assert (shortened["assigned"], shortened["later"], shortened["collects"]) == ([1, 0], [3, 2], True)


def test_transformers_finds_the_same_names_in_one_scan(shortened):
    for found, module in zip(shortened["names"], (transformers, transformers.models), strict=True):
        assert found.keys() == module._class_to_module.keys() and len(found) > 1000
        # A name that two modules export goes to either, by the order of a set.
        assert all(name == home or name in module._import_structure[home] for name, home in found.items())
    assert shortened["scanned_once"]


def test_a_program_that_ends_waits_for_its_threads_runs_its_exit_handlers_and_flushes_its_output(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "ending.py").write_text(
        "import atexit, threading\n"
        "from trainwright.backend import workers\n"
        "def main():\n"
        "    atexit.register(print, 'late handler')\n"
        "    threading.Thread(target=lambda: (threading.main_thread().join(), print('thread'))).start()\n"
        "atexit.register(print, 'early handler')\n"
        "workers.main = main\n"
        "workers.run('program')\n"
    )
    ended = subprocess.run([sys.executable, "-P", tmp_path / "ending.py"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "thread\nlate handler\nearly handler\n", "")
