"""A supervisor from before an upgrade imports the index late, on top of the modules that it has already."""

import ast
import re
import subprocess

import pytest

from support.releases import RELEASES, REPOSITORY, is_in_history

BEFORE_TEXT_METRICS = "8b5fbc6"


def our_imports(path):
    """The file and the names of each."""
    for node in ast.parse((REPOSITORY / path).read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trainwright."):
            file = node.module.removeprefix("trainwright.").replace(".", "/") + ".py"
            if (REPOSITORY / file).exists():
                yield file, [each.name for each in node.names]


def lacking(commit, path):
    for file, names in our_imports(path):
        then = subprocess.run(["git", "-C", REPOSITORY, "show", f"{commit}:{file}"], capture_output=True, text=True)
        if then.returncode:  # So today's is imported.
            yield from lacking(commit, file)
        else:
            yield from (name for name in names if not re.search(rf"^(def |class )?{name}\b", then.stdout, re.MULTILINE))


@pytest.mark.parametrize("commit", [*RELEASES, BEFORE_TEXT_METRICS])
def test_the_index_imports_only_names_that_earlier_supervisors_have(commit):
    if not is_in_history(commit):
        pytest.skip(f"the commit {commit} is not in this checkout's git history; fetch the whole history")
    assert list(lacking(commit, "backend/store/index.py")) == []
