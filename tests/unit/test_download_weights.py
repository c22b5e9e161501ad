"""The weights that are fetched for nodes with no network are those that the model's index names."""

import json

import pytest
from huggingface_hub import constants

from support import hub
from trainwright.backend.checkpoints.base.download import download_weights

SHARDS = ["outside.safetensors", "layers-0.safetensors"]
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("published", "wanted"),
    [
        ([INDEX, *SHARDS, "consolidated.safetensors", "pytorch_model.bin"], [INDEX, *SHARDS]),
        (["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        (["pytorch_model.bin", "model.onnx"], ["pytorch_model.bin"]),
    ],
)
def test_one_copy_of_the_weights_is_fetched(tmp_path, monkeypatch, published, wanted):
    repository = tmp_path / "hub" / "owner" / "model"
    repository.mkdir(parents=True)
    for name in ("config.json", *published):
        (repository / name).write_text(json.dumps({"name": name, "weight_map": dict(zip("ab", SHARDS, strict=True))}))
    with hub.serving(tmp_path / "hub") as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        address = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        folder = download_weights("owner/model", hub.COMMIT)
    assert {file.name for file in folder.iterdir()} == {"config.json", *wanted}
