"""Each file of a base model is carried over, written anew, or named as left out."""

import json

import pytest
from transformers import AutoTokenizer

from support import hub, tiny
from trainwright.backend import InputError
from trainwright.backend.checkpoints.base.contents import CONTENTS_FILE, Contents, left_out
from trainwright.backend.checkpoints.base.files import BASE_CARD_FILE, carry_side_files
from trainwright.backend.checkpoints.base.tensors import hub_tensor_names, in_parts
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.store.files import write_record

CARRIED = ["LICENSE", "NOTICE.txt", "preprocessor_config.json", "video_preprocessor_config.json", "modeling_own.py"]
CARRIED += ["spiece.model", "docs/use policy [v2].md"]
LEFT_OUT = {
    "onnx/": ["onnx/model.onnx", "onnx/config.json"],
    "original/": ["original/consolidated.00.pth", "original/params.json"],
    "checkpoint-500/": ["checkpoint-500/trainer_state.json"],
    ".git/": [".git/config"],
} | {
    name: [name]
    for name in (
        *("consolidated.safetensors", "params.json", "model-q4.gguf", "tf_model.h5", "hf_quant_config.json"),
        *(".env", "token", "credentials.json", "server.pem", "train.jsonl", "reviews.csv", "chats_train.json"),
        *("trainer_state.json", "training_args.bin", "SHA256SUMS", "trainwright-manifest.json", "adapter_config.json"),
    )
}


@pytest.fixture
def base(tmp_path):
    folder = tiny.make_model(tmp_path / "owner/model")
    for name in (*CARRIED, "README.md", *(name for names in LEFT_OUT.values() for name in names)):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"Of {name}." if name in (*CARRIED, "README.md") else "x" * 100_000)
    return folder


@pytest.fixture
def target(base, tmp_path):
    tiny.make_tokenizer().save_pretrained(tmp_path / "target")
    return tmp_path / "target"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def named(found):
    return {name for names in found.left_out.values() for name in names}


def assert_all_accounted_for(base, target, found):
    assert named(found) == LEFT_OUT.keys()
    assert [(target / name).read_text() for name in CARRIED] == [f"Of {name}." for name in CARRIED]
    assert (target / BASE_CARD_FILE).read_text() == "Of README.md."
    written_anew = {"config.json", "generation_config.json", "model.safetensors", "README.md"}
    left = {name for names in LEFT_OUT.values() for name in names}
    assert files_in(base) - written_anew - left == files_in(target) - {BASE_CARD_FILE}


def test_a_folders_files_are_carried_or_named(base, target):
    assert_all_accounted_for(base, target, carry_side_files(str(base), None, target))


def test_a_hub_models_files_are_too_and_no_weights_are_downloaded(base, target, tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_hub_download

    with hub.serving(tmp_path) as server:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        address = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.address)
        hf_hub_download("owner/model", "config.json", revision=hub.COMMIT)
        found = carry_side_files("owner/model", hub.COMMIT, target)
        assert server.bytes_sent < 20_000
        assert set(hub_tensor_names("owner/model", hub.COMMIT)) == stored_tensors(base / "model.safetensors").keys()
    assert found.complete
    assert_all_accounted_for(base, target, found)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (target / "LICENSE").unlink()
    assert not carry_side_files("owner/model", hub.COMMIT, target).complete
    assert (target / "LICENSE").exists()


def test_a_secret_in_a_file_or_behind_a_link_stays_behind(base, target, tmp_path):
    (tmp_path / "elsewhere").write_text("private")
    (base / "COPYING").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "hosts.yml").write_text("private")
    (base / "hosts.yml").symlink_to(tmp_path / "hosts.yml")
    (base / "upload.py").write_text(f"login('hf_{'aB' * 17}')")
    (base / "broken").symlink_to(tmp_path / "nothing")
    found = carry_side_files(str(base), None, target)
    assert named(found) - LEFT_OUT.keys() == {"COPYING", "hosts.yml", "upload.py", "broken"}
    assert not named(found) & files_in(target)


def test_the_card_of_the_run_that_made_the_base_stays_behind(base, target):
    (base / "trainwright-outputs.json").write_text("{}")
    carry_side_files(str(base), None, target)
    assert not {"README.md", BASE_CARD_FILE, "trainwright-outputs.json"} & files_in(target)


def test_stale_token_files_do_not_change_the_tokenizer(base, target):
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<stale>", "mask_token": "<none>"}))
    (base / "added_tokens.json").write_text(json.dumps({"<stale>": 900}))
    before = AutoTokenizer.from_pretrained(target)
    carry_side_files(str(base), None, target)
    after = AutoTokenizer.from_pretrained(target)
    assert (after.special_tokens_map, after.get_vocab()) == (before.special_tokens_map, before.get_vocab())
    assert {"special_tokens_map.json", "added_tokens.json"} <= files_in(target)


def test_a_repository_with_an_adapter_beside_its_model_is_refused(base, target, tmp_path):
    files = carry_side_files(str(base), None, target)
    contents = Contents(side_files=files, architecture="Llama", unplaced=None, has_towers=False, are_carried=True)
    write_record(tmp_path / CONTENTS_FILE, contents)
    assert "onnx/" in " ".join(left_out(tmp_path, from_scratch=True)[0])
    with pytest.raises(InputError, match="frozen adapter"):
        left_out(tmp_path, from_scratch=False)


def test_tensors_are_named_by_the_widest_part_that_is_lost():
    lost = ["model.visual.a.weight", "model.visual.b.weight", "lm_head.weight"]
    assert in_parts(lost, [*lost, "model.layers.0.weight"]) == "3 tensors (lm_head.weight and model.visual.*)"
