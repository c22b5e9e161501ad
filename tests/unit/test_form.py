"""The New run form's values, and the config that they spell."""

import pytest

from support.written import write_run
from trainwright.backend import Workspace
from trainwright.backend.config.documents import flattened, nested
from trainwright.backend.config.keys import KEYS
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.presets import load_presets
from trainwright.webui import form, webhooks


@pytest.mark.parametrize("preset", load_presets(), ids=lambda preset: preset.title)
def test_a_preset_comes_out_of_the_form_as_it_went_in(preset):
    values = {"model.name": "owner/model", "data.train": "/rows.jsonl"} | preset.values
    wanted, got = load_config(nested(values)), load_config(form.to_config(form.to_values(values)))
    assert (got.problems, got.config) == ([], wanted.config)


def test_a_clone_keeps_its_webhook_without_showing_it(tmp_path):
    address = "https://me:secret@hooks.example:8443?key=secret"
    folder = write_run(tmp_path, "run", 1, config={"report.webhook": address})
    config, renamed = folder.spec().config, folder.path.rename(tmp_path / "模型 (v1.0) #2")
    values = form.to_values(webhooks.cloned_config(config, renamed.name))
    assert "secret" not in str(flattened(form.to_config(values)))
    assert webhooks.restored(values["report.webhook"], Workspace(tmp_path)) == address


def test_a_form_that_another_release_kept_loses_only_what_no_control_takes():
    controls = {name: form.control(name) for name in (form.METHOD, *KEYS)}
    whole = form.to_values({"task": "dpo", "name": "kept", "report.trackers": ["mlflow"], "data.shuffle": False})
    assert form.taken_back(whole | {"gone": "1"}, controls) == whole
    spoilt = {"compute.precision": "fp4", "report.trackers": ["gone"], "data.shuffle": "no", "train.epochs": [1]}
    defaults = {"compute.precision": "auto", "report.trackers": [], "data.shuffle": True, "train.epochs": ""}
    assert form.taken_back(whole | spoilt, controls) == whole | defaults
