"""Finding the core processes that are no ranks."""

import os

import psutil


def side_processes(module, parent=None):
    name, parent = f"trainwright.backend.core.workers.{module}", parent or os.getpid()
    found = psutil.process_iter(["ppid", "cmdline"])
    return [each for each in found if each.info["ppid"] == parent and name in (each.info["cmdline"] or ())]
