"""Finding the core processes that are no ranks."""

import os

import psutil

from trainwright.backend.workers import program_of


def side_processes(name, parent=None):
    found, parent = psutil.process_iter(["ppid", "cmdline"]), parent or os.getpid()
    return [each for each in found if each.info["ppid"] == parent and program_of(each.info["cmdline"] or ()) == name]
