import pytest

from support import tiny


@pytest.fixture
def prepare(workspace, config, tmp_path):
    """The report and plan of a run on `rows`, which may be a path. `data__x=1` sets `data.x`."""

    def prepare(rows, on_progress=None, **changes):
        file = rows if hasattr(rows, "suffix") else tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        usual = {"data.train": file, "data.eval_fraction": 0, "train.learning_rate": "auto"}
        return workspace.plan(config | usual | changes, on_progress=on_progress)

    return prepare


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return saved
