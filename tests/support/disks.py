"""Disks that are small, full or read-only, and processes to which file modes apply even under root."""

import contextlib
import itertools
import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest

from support.console import TRAINWRIGHT

_CAPABILITIES = "-dac_override,-dac_read_search"


def unprivileged():
    """The start of a command line."""
    prefix = ["setpriv", f"--bounding-set={_CAPABILITIES}", f"--inh-caps={_CAPABILITIES}"] * (os.getuid() == 0)
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("root cannot give up its right to every file here")
    return prefix


@contextmanager
def mounted(folder, *arguments):
    folder.mkdir(exist_ok=True)
    if subprocess.run(["mount", *map(str, arguments), folder], capture_output=True).returncode:
        pytest.skip("this user cannot mount a disk")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def small_disk(folder):
    return mounted(folder, "-t", "tmpfs", "-o", "size=24m,nr_inodes=600", "none")


def fill_bytes(disk):
    with contextlib.suppress(OSError), (disk / ".hog").open("ab", buffering=0) as hog:
        while True:
            hog.write(bytes(1 << 20))
    assert os.statvfs(disk).f_bavail == 0


def fill_inodes(disk):
    with contextlib.suppress(OSError):
        for number in itertools.count():
            (disk / f".hog{number}").touch()
    assert os.statvfs(disk).f_favail == 0


def over_quota(folder, build):
    """The start of a command line."""
    library = build / "over_quota.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("over_quota.c")], check=True)
    return ["env", f"LD_PRELOAD={library}", f"OVER_QUOTA={folder}"]


class User:
    """Runs the commands and the console on one workspace, each after `prefix`."""

    def __init__(self, runs_dir, prefix=()):
        self.runs_dir, self.prefix = runs_dir, prefix

    def _line(self, *arguments):
        return [*self.prefix, TRAINWRIGHT, *map(str, arguments), "--runs-dir", self.runs_dir]

    def __call__(self, *arguments, status=0):
        result = subprocess.run(self._line(*arguments, "--json"), capture_output=True, text=True, timeout=600)
        assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stdout + result.stderr
        return json.loads(result.stdout)

    def refusal(self, *arguments):
        return self(*arguments, status=2)["errors"][0]["message"]

    @contextmanager
    def console(self):
        """A client of it, with the console's process id as its `pid`."""
        with subprocess.Popen(self._line("ui", "--port", 0), stdout=subprocess.PIPE, text=True) as process:
            try:
                origin, token = re.search(r"(http://\S+)/\?token=(\S+)", process.stdout.readline()).groups()
                headers = {"Authorization": f"Bearer {token}"}
                with httpx.Client(base_url=origin, headers=headers, timeout=600, trust_env=False) as client:
                    client.pid = process.pid
                    yield client
            finally:
                process.kill()


def pages_of(client, run, step):
    """The text of each page that shows the run, whose checkpoint must be on offer."""
    asked = [
        ("runs", {}),
        ("checkpoints", {}),
        ("machine", {}),
        ("storage", {}),
        ("jobs", {}),
        ("compare", {"id": run}),
    ]
    asked += [("run", {"id": run, "tab": tab}) for tab in ("timeline", "config", "log", "charts", "checkpoints")]
    asked += [("checkpoint", {"run": run, "step": step})]
    answers = {page: client.get(f"/live/{page}", params=query).raise_for_status().text for page, query in asked}
    for page in ("run", "checkpoint", "checkpoints"):
        assert f"api/runs/{quote(run)}/checkpoints/{step}/download" in answers[page], answers[page]
    return answers
