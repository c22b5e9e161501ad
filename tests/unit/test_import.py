"""Importing other tools' configs. Expected values are worked out from each tool's rules, not from our output."""

import copy
import json
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from trainwright.backend.config.documents import flattened, read_document
from trainwright.backend.config.loading import load_config
from trainwright.backend.errors import InputError
from trainwright.backend.importers import import_config

FACTORY = {"model_name_or_path": "acme/base", "stage": "sft", "dataset": "chats"}
AXOLOTL = {"base_model": "acme/base", "datasets": [{"path": "acme/chats", "type": "chat_template"}]}
TRL = {"model_name_or_path": "acme/base", "dataset_name": "acme/chats"}
ACCELERATE = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU", "num_processes": 4}
ZERO3 = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}, "train_batch_size": "auto"}


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document) if path.suffix == ".json" else yaml.safe_dump(document, sort_keys=False))
    return path


@pytest.fixture
def imported(tmp_path):
    """The files' names say nothing of their tools."""
    return lambda *documents: import_config([write(tmp_path / f"{n}.yaml", each) for n, each in enumerate(documents)])


def values(result, *keys):
    flat = flattened(result.config)
    return [flat.get(key) for key in keys]


def dropped(result):
    return {problem.key for problem in result.dropped}


def note(result, key):
    return " ".join(problem.message for problem in result.notes if problem.key == key)


def test_llamafactory_defaults_are_written_out(imported):
    result = imported(FACTORY)
    assert result.tools == ["LLaMA-Factory"]
    assert result.config == {
        "task": "sft",
        "seed": 42,
        "model": {"name": "acme/base"},
        "data": {"train": "chats", "eval_fraction": 0, "max_length": 2048},
        "lora": {"rank": 8, "alpha": 16, "dropout": 0, "targets": "all-linear"},
        "train": {"epochs": 3, "learning_rate": 5e-5, "schedule": "linear", "warmup_steps": 0, "batch_size": 8},
    }
    assert "lora.rank" in note(result, "LLaMA-Factory")
    assert "dataset_info.json" in note(result, "dataset")


@pytest.mark.parametrize(
    ("tool", "key", "value"),
    [
        (TRL, "use_liger_kernel", True),
        (TRL, "use_liger_kernel", False),
        (FACTORY, "enable_liger_kernel", True),
        (AXOLOTL, "liger_rms_norm", True),
        (AXOLOTL, "liger_fused_linear_cross_entropy", False),
        (AXOLOTL, "plugins", ["axolotl.integrations.liger.LigerPlugin"]),
    ],
)
def test_a_liger_switch_is_left_to_auto_and_said_so(imported, tool, key, value):
    result = imported(tool | {key: value})
    (reason,) = [problem.message for problem in result.dropped if problem.key == key]
    assert "auto takes Liger's where they are faster, liger always, and native never" in reason
    assert load_config(result.config).config.compute.kernels == "auto"


@pytest.mark.parametrize("liger", [[], ["axolotl.integrations.liger.LigerPlugin"]])
def test_ligers_plugin_does_not_excuse_another(imported, liger):
    result = imported(AXOLOTL | {"tf32": True, "plugins": [*liger, "axolotl.integrations.kd.KDPlugin"]})
    plugins, harmless = result.dropped
    assert (plugins.key, harmless.key) == ("plugins", "tf32")
    assert "Check whether your run depends on it" in plugins.message
    assert ("Liger" in plugins.message) is bool(liger)


def test_trl_defaults_are_written_out(imported):
    result = imported(TRL | {"use_peft": True, "lora_r": 4})
    assert result.config["lora"] == {"rank": 4, "alpha": 32, "dropout": 0.05, "targets": ["q_proj", "v_proj"]}
    assert values(result, "train.learning_rate", "train.schedule", "data.max_length") == [2e-5, "linear", 1024]
    assert "only the replies" in note(result, "task")
    assert values(imported(TRL | {"beta": 0.3}), "train.learning_rate", "preference.beta") == [1e-6, 0.3]


def test_axolotl_defaults_are_written_out(imported):
    result = imported(AXOLOTL | {"max_steps": 10_000, "lora_r": 4})
    assert result.config["train"] == {"steps": 10_000, "schedule": "cosine", "warmup_steps": 100, "batch_size": 1}
    assert "lora" not in result.config
    assert dropped(result) == {"lora_r"}


def test_the_yaml_is_a_config_that_loads(imported, tmp_path):
    result = imported(TRL | {"chat_template": "{% for m in messages %}\n# {{ m.content }}\n{% endfor %}"}, ACCELERATE)
    (tmp_path / "ours.yaml").write_text(result.yaml)
    loaded = load_config(tmp_path / "ours.yaml")
    assert loaded.problems == []
    assert loaded.config.model.chat_template == "{% for m in messages %}\n# {{ m.content }}\n{% endfor %}"


def test_a_batch_counts_every_process_and_accumulated_step(imported):
    recipe = FACTORY | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    alone = imported(recipe)
    assert values(alone, "train.batch_size") == [6]
    assert "number of GPUs" in note(alone, "train.batch_size")
    together = imported(ACCELERATE | {"num_processes": 16, "num_machines": 2}, recipe)
    assert values(together, "train.batch_size", "compute.processes", "compute.nodes") == [96, 8, 2]
    assert not note(together, "train.batch_size")


def test_deepspeed_may_state_the_whole_batch(imported):
    recipe = AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 4}
    result = imported(recipe, ZERO3 | {"train_batch_size": 64})
    assert (values(result, "train.batch_size"), note(result, "train.batch_size")) == ([64], "")
    assert "is not 2 a device × 4" in note(imported(recipe, {"train_batch_size": 64}, ACCELERATE), "train.batch_size")


@pytest.mark.parametrize(
    ("document", "steps"),
    [
        (TRL | {"max_steps": 95, "warmup_ratio": 0.1}, 10),
        (AXOLOTL | {"max_steps": 95, "warmup_ratio": 0.1}, 9),
        (TRL | {"max_steps": 200, "warmup_steps": 0.25}, 50),
        (TRL | {"warmup_steps": 7, "warmup_ratio": 0.5}, 7),
        (TRL | {"warmup_steps": 7, "lr_scheduler_type": "constant"}, 0),
        (TRL | {"warmup_steps": 7, "lr_scheduler_type": "constant_with_warmup"}, 7),
        (TRL | {"warmup_ratio": 0.03}, 0.03),
        (TRL | {"warmup_ratio": 0.1, "max_steps": -1}, 0.1),
    ],
)
def test_warm_up(imported, document, steps):
    result = imported(document)
    assert values(result, "train.warmup_steps") == [steps]
    assert not note(result, "warmup_ratio")


@pytest.mark.parametrize(
    ("document", "task", "beta"),
    [
        (FACTORY | {"stage": "pt"}, "pretrain", None),
        (FACTORY | {"stage": "rm"}, "reward", None),
        (FACTORY | {"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2}, "orpo", 0.2),
        (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, None, None),
        (FACTORY | {"stage": "ppo"}, None, None),
        (AXOLOTL | {"rl": "dpo"}, "dpo", 0.1),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.4}, "orpo", 0.4),
        (AXOLOTL | {"rl": "kto", "rl_beta": 0.5}, "kto", 0.5),
        (AXOLOTL | {"rl": "grpo"}, "grpo", None),
        (AXOLOTL | {"rl": "gdpo"}, None, None),
        (AXOLOTL | {"datasets": [{"path": "acme/books", "type": "completion"}]}, "pretrain", None),
        (TRL | {"beta": 0.2, "output_dir": "out/after-sft"}, "dpo", 0.2),
        (TRL | {"beta": 0.2, "output_dir": "out/base-orpo"}, "orpo", 0.2),
        (TRL | {"beta": 0.2, "desirable_weight": 1.0}, "kto", 0.2),
        (TRL | {"beta": 0.2, "loss_type": "ipo"}, None, None),
        (TRL | {"beta": 0.2, "num_generations": 8}, "grpo", None),
        (TRL | {"beta": 0.2, "loss_type": "dr_grpo"}, "grpo", None),
        (TRL | {"beta": 0.2, "use_vllm": True, "output_dir": "out/base-GRPO"}, "grpo", None),
        (TRL | {"beta": 0.2, "use_vllm": True}, None, None),
        (TRL | {"output_dir": "out/grpo-warmstart"}, None, None),
        (TRL | {"num_generations": 4, "output_dir": "out/after-sft"}, "grpo", None),
        (TRL | {"num_generations": 4, "output_dir": "out/base-rloo"}, None, None),
        (TRL | {"num_generations": 4, "normalize_advantages": True}, None, None),
        (TRL | {"beta": 1, "teacher_model_name_or_path": "acme/large"}, "distill", None),
        (TRL | {"teacher_model_name_or_path": "acme/large", "use_uld_loss": True}, None, None),
        (TRL | {"output_dir": "out/R1-Distill-base"}, "sft", None),
        (TRL | {"dataset_text_field": "body"}, "pretrain", None),
    ],
)
def test_the_method_is_carried_or_left_open_but_never_replaced(imported, document, task, beta):
    result = imported(document)
    assert values(result, "task", "preference.beta") == [task, beta]
    assert ("is missing" in note(result, "task")) == (task is None)


@pytest.mark.parametrize(
    ("document", "lora"),
    [
        (FACTORY | {"lora_rank": 32, "lora_target": "q_proj, k_proj"}, {"alpha": 64, "targets": ["q_proj", "k_proj"]}),
        (FACTORY | {"additional_target": "embed_tokens,lm_head"}, {"train_embeddings": True}),
        (AXOLOTL | {"adapter": "lora", "lora_target_linear": True}, {"targets": "all-linear"}),
        (TRL | {"use_peft": True, "lora_target_modules": ["all-linear"]}, {"targets": "all-linear"}),
    ],
)
def test_lora(imported, document, lora):
    assert imported(document).config["lora"].items() >= lora.items()


@pytest.mark.parametrize(
    ("document", "key", "value"),
    [
        (FACTORY | {"quantization_bit": 8}, "model.quantize", "8bit"),
        (FACTORY | {"use_dora": True}, "lora.dora", True),
        (AXOLOTL | {"optimizer": "adamw_bnb_8bit"}, "train.optimizer", "adamw_8bit"),
        (AXOLOTL | {"adapter": "qlora"}, "model.quantize", "4bit"),
        (TRL | {"load_in_4bit": False}, "model.quantize", None),
        (FACTORY | {"template": "chatml"}, "model.chat_template", "chatml"),
        (AXOLOTL | {"chat_template": "jinja", "chat_template_jinja": "{{ a }}"}, "model.chat_template", "{{ a }}"),
        (AXOLOTL | {"chat_template": "tokenizer_default"}, "model.chat_template", None),
        (AXOLOTL | {"bf16": "auto", "fp16": False}, "compute.precision", "auto"),
        (AXOLOTL | {"bf16": False, "fp16": True}, "compute.precision", "fp16"),
        (AXOLOTL | {"early_stopping_patience": 3}, "eval.patience", 3),
        (FACTORY | {"metric_for_best_model": "eval_rouge-l"}, "eval.metric", "rouge_l"),
        (AXOLOTL | {"fsdp": ["hybrid_shard"]}, "compute.strategy", "hsdp"),
        (AXOLOTL | {"fsdp_config": {"offload_params": True}}, "compute.strategy", "fsdp"),
        (TRL | {"fsdp": "full_shard offload"}, "compute.offload", True),
        (TRL | {"activation_offloading": True}, "compute.activation_offloading", True),
        (
            TRL | {"activation_offloading": True, "gradient_checkpointing": False},
            "compute.activation_checkpointing",
            True,
        ),
        (AXOLOTL | {"activation_offloading": "disk"}, "compute.activation_offloading", True),
        (AXOLOTL | {"gradient_checkpointing": "unsloth"}, "compute.activation_offloading", True),
        (AXOLOTL | {"tiled_mlp": True}, "compute.tiled_mlp", True),
        (FACTORY | {"use_unsloth_gc": True}, "compute.activation_offloading", True),
        (TRL | {"deepspeed": {"zero_optimization": {"stage": 2}}}, "compute.strategy", "zero2"),
        (TRL | {"learning_rate": "3e-4"}, "train.learning_rate", 0.0003),
        (TRL | {"adam_beta2": 0.95}, "train.betas", [0.9, 0.95]),
        (TRL | {"max_steps": 40, "save_steps": 0.25}, "checkpoint.every_steps", 10),
        (TRL | {"save_strategy": "epoch"}, "checkpoint.every_epochs", 1),
        (TRL | {"dataset_config": "en", "dataset_train_split": "a"}, "data.train", "acme/chats:en#a"),
        (TRL | {"eval_strategy": "steps", "eval_steps": 5}, "data.eval", "acme/chats#test"),
        (FACTORY | {"packing": False, "val_size": 0.2}, "data.eval_fraction", 0.2),
    ],
)
def test_a_setting_is_carried_whole(imported, document, key, value):
    result = imported(document)
    assert (values(result, key), dropped(result)) == ([value], set())


@pytest.mark.parametrize(
    ("base", "key", "value"),
    [
        (FACTORY, "template", "llama3"),
        (FACTORY, "train_on_prompt", True),
        (FACTORY, "pissa_init", True),
        (FACTORY, "finetuning_type", "freeze"),
        (FACTORY, "val_size", 500),
        (FACTORY, "deepspeed", "missing/zero3.json"),
        (FACTORY, "additional_target", "norm"),
        (AXOLOTL, "sample_packing", True),
        (AXOLOTL, "optimizer", "lion_8bit"),
        (AXOLOTL, "lr_scheduler", "one_cycle"),
        (TRL | {"use_peft": True}, "lora_target_modules", [".*attn.*", ".*mlp.*"]),
    ],
)
def test_a_loss_that_changes_the_run_is_both_listed_and_noted(imported, base, key, value):
    result = imported(base | {key: value})
    assert dropped(result) == {key}
    assert note(result, key)


@pytest.mark.parametrize("base", [FACTORY, AXOLOTL, TRL])
def test_remote_code_uploads_and_secrets_are_never_inherited(imported, base):
    result = imported(base | {"trust_remote_code": True, "push_to_hub": True, "hub_token": "s3cret"})
    assert result.config == imported(base).config
    assert dropped(result) == {"trust_remote_code", "push_to_hub", "hub_token"}
    assert "s3cret" not in result.model_dump_json()


def test_data_set_names_become_files_hub_ids_and_columns(tmp_path):
    columns = {"prompt": "ask", "response": "reply"}
    info = {
        "mine": {"file_name": "mine.json", "columns": columns},
        "theirs": {"hf_hub_url": "acme/qa", "subset": "en", "split": "dev", "columns": columns, "num_samples": 9},
        "plain": {"file_name": "mine.json"},
    }
    write(tmp_path / "data/dataset_info.json", info)
    rows = write(tmp_path / "data/mine.json", [])

    def naming(names):
        return import_config([write(tmp_path / "examples/lora/run.yaml", FACTORY | {"dataset": names})])

    result = naming("mine, theirs")
    assert result.config["data"]["train"] == [str(rows), {"path": "acme/qa:en#dev", "max_rows": 9}]
    assert result.config["data"]["columns"] == {"prompt": "ask", "completion": "reply"}
    assert "the first 9 rows" in note(result, "theirs.num_samples")
    assert "columns" not in naming("plain").config["data"]
    own = {"path": str(rows), "columns": {"prompt": "ask", "completion": "reply"}}
    assert values(naming("plain,mine"), "data.train", "data.columns.prompt") == [[str(rows), own], None]
    assert naming("plain,unlisted").config["data"]["train"] == [str(rows), "unlisted"]


def test_a_list_of_data_sets_is_refused_alone_and_used_beside_its_config(imported):
    info = {"chats": {"hf_hub_url": "acme/chats", "formatting": "sharegpt"}}
    with pytest.raises(InputError, match="list of data sets, not a config"):
        imported(info)
    assert values(imported(info, FACTORY), "data.train") == ["acme/chats"]


def test_paths_that_exist_become_absolute(tmp_path):
    rows = write(tmp_path / "rows/a.json", [])
    model = write(tmp_path / "models/base/config.json", {}).parent
    write(tmp_path / "zero/three.json", ZERO3)
    listed = [{"path": "rows/a.json"}, {"path": "json", "data_files": ["rows/*.json"]}, {"path": "rows/gone.json"}]
    document = {"base_model": "models/base", "datasets": listed, "deepspeed": "zero/three.json"}
    result = import_config([write(tmp_path / "configs/run.yaml", document)])
    assert result.tools == ["Axolotl", "DeepSpeed"]
    assert values(result, "model.name", "compute.strategy", "compute.offload") == [str(model), "zero3", True]
    assert result.config["data"]["train"] == [str(rows), str(tmp_path / "rows/*.json"), "rows/gone.json"]
    assert "was not found" in note(result, "datasets.2.path")


def test_the_handbooks_mixer_sorts_splits_by_name(imported):
    mixer = {"dataset_mixer": {"acme/v1.5": 1.0, "acme/b": 0.5}, "dataset_splits": ["train_x", "test_x"]}
    result = imported({"model_name_or_path": "acme/base"} | mixer)
    assert result.config["data"]["train"] == ["acme/v1.5#train_x", {"path": "acme/b#train_x", "weight": 0.5}]
    assert result.config["data"]["eval"] == ["acme/v1.5#test_x", "acme/b#test_x"]
    assert dropped(result) == set()


@pytest.mark.parametrize(
    ("changes", "compute"),
    [
        ({"mixed_precision": "no", "gpu_ids": "2,3"}, {"strategy": "ddp", "precision": "fp32", "devices": [2, 3]}),
        ({"distributed_type": "FSDP", "fsdp_config": {"fsdp_reshard_after_forward": True}}, {"strategy": "fsdp"}),
        ({"distributed_type": "FSDP", "fsdp_config": {"fsdp_sharding_strategy": 4}}, {"strategy": "hsdp"}),
        (
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 2, "offload_param_device": "none"}},
            {"strategy": "zero2", "offload": False},
        ),
    ],
)
def test_accelerate_alone_gives_a_compute_section_and_one_note(imported, changes, compute):
    result = imported(ACCELERATE | changes)
    assert result.config == {"compute": {"processes": 4} | compute}
    assert [problem.key for problem in result.notes] == ["config"]
    assert dropped(result) == {"compute_environment"}


def test_files_that_disagree_are_reported_whatever_their_order(imported):
    documents = [TRL | {"bf16": True}, ACCELERATE | {"mixed_precision": "fp16"}, ZERO3]
    for result in (imported(*documents), imported(*reversed(documents))):
        assert values(result, "compute.precision", "compute.strategy") == ["bf16", "zero3"]
        assert "fp16 (mixed_precision" in note(result, "compute.precision")
        assert {"mixed_precision", "distributed_type"} <= dropped(result)


def test_deepspeeds_scheduler_replaces_the_trainers(imported):
    result = imported(TRL | {"lr_scheduler_type": "cosine"}, ZERO3 | {"scheduler": {"type": "WarmupDecayLR"}})
    assert values(result, "train.schedule") == ["linear"]
    assert "lr_scheduler_type" in dropped(result)


def test_early_stopping_is_carried(imported):
    assert values(imported(AXOLOTL | {"early_stopping_patience": 3}), "eval.patience") == [3]


def test_what_our_schema_refuses_becomes_a_note(imported):
    assert "is not allowed" in note(imported(FACTORY | {"lora_dropout": 1.5}), "lora.dropout")


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ([], "no file"),
        ([{"hello": "world"}], "is not a config of"),
        ([{"task": "sft", "model": {"name": "a"}}], "already a Trainwright config"),
        ([FACTORY, TRL], "second training config"),
        ([TRL | {"learning_rate": "fast"}], "learning_rate: 'fast' is not a number"),
        ([AXOLOTL | {"micro_batch_size": 0}], "micro_batch_size: 0 is not a whole number"),
        ([AXOLOTL | {"datasets": ["a", "b"]}], "is not a list of sections"),
    ],
)
def test_bad_input_is_refused_in_words(imported, documents, words):
    with pytest.raises(InputError, match=words):
        imported(*documents)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lf_v1_lora_dpo.yaml", "LLaMA-Factory's v1 trainer"),
        ("torchtune_1B_lora.yaml", "config of torchtune"),
        ("autotrain_dpo_qlora.yml", "config of AutoTrain"),
    ],
)
def test_other_tools_public_configs_are_refused_by_name(cases, name, words):
    with pytest.raises(InputError, match=words):
        import_config([cases / "public" / name])


FOREIGN = {"features": [{"name": "question", "kind": "text"}], "fit": {"passes": 3, "step_size": 0.1}}


@pytest.mark.parametrize(
    "shared",
    [
        {"base_model": "acme/base"},
        {"model_name_or_path": "acme/base"},
        {"dataset_name": "acme/chats"},
        {"finetuning_type": "lora"},
        {"train_batch_size": 8},
        {"distributed_type": "NO"},
    ],
)
def test_one_shared_key_does_not_make_a_file_that_tools(imported, shared):
    assert imported(shared).tools
    with pytest.raises(InputError, match=r"another tool's config.* 4 of its 5 settings .* features\.0\.name"):
        imported(shared | FOREIGN)


def test_a_tools_own_file_may_have_many_keys_that_we_do_not_know(imported):
    for document in (FACTORY, AXOLOTL, TRL, ZERO3, ACCELERATE):
        assert "fit.passes" in dropped(imported(document | FOREIGN))


def test_a_model_section_does_not_make_a_file_ours(imported):
    with pytest.raises(InputError, match="is not a config of"):
        imported({"model": {"name": "causal"}} | FOREIGN)


def test_template_arguments_are_carried(imported):
    arguments = {"enable_thinking": False, "style": {"brief": True}}
    result = imported(AXOLOTL | {"chat_template_kwargs": arguments})
    assert result.config["model"]["chat_template_kwargs"] == arguments and not dropped(result)
    result = imported(FACTORY | {"enable_thinking": False})
    assert result.config["model"]["chat_template_kwargs"] == {"enable_thinking": False}
    assert "enable_thinking" in dropped(imported(FACTORY | {"stage": "pt", "enable_thinking": False}))


def test_llamafactorys_image_settings_are_carried(imported, tmp_path):
    listed = {"file_name": "shapes.json", "columns": {"prompt": "instruction", "images": "photos"}}
    write(tmp_path / "dataset_info.json", {"chats": listed})
    assert values(imported(FACTORY), "data.columns.images", "data.max_image_pixels") == ["photos", 768 * 768]
    given = {"image_max_pixels": 262144, "freeze_vision_tower": False, "image_do_pan_and_scan": True}
    result = imported(FACTORY | given | {"freeze_language_model": True, "video_max_pixels": 16384})
    keys = ("data.max_image_pixels", "model.train_vision", "model.processor_kwargs")
    assert values(result, *keys) == [262144, True, {"do_pan_and_scan": True}]
    assert "the projector is trained with the tower" in note(result, "freeze_multi_modal_projector")
    assert {"freeze_language_model", "video_max_pixels"} <= dropped(result)
    for resolution in (512, 512 * 512):  # It was once a side, and then an area.
        assert values(imported(FACTORY | {"image_resolution": resolution}), "data.max_image_pixels") == [512 * 512]


def test_axolotls_image_settings_and_pattern_are_carried(imported):
    pattern = r"model.language_model.layers.[\d]{1,2}.(mlp|self_attn).(up|q)_proj"
    given = {"processor_type": "AutoProcessor", "image_size": 512, "adapter": "lora", "lora_target_modules": pattern}
    assert values(imported(AXOLOTL | given), "data.max_image_pixels", "lora.targets") == [512 * 512, pattern]
    assert "stays frozen" in note(imported(AXOLOTL | {"processor_type": "AutoProcessor"}), "model.train_vision")
    assert values(imported(AXOLOTL | {"freeze_mm_modules": False}), "model.train_vision") == [True]


@pytest.mark.parametrize("base", [AXOLOTL | {"adapter": "lora"}, TRL | {"use_peft": True}])
def test_adapted_experts_are_carried(imported, base):
    assert values(imported(base | {"lora_target_parameters": ["mlp.experts.down_proj"]}), "lora.experts") == [True]
    assert "lora_target_parameters" in dropped(imported(base | {"lora_target_parameters": ["mlp.gate.weight"]}))


def test_aliases_that_multiply_are_refused(tmp_path):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    (tmp_path / "a.yaml").write_text("\n".join(["base_model: a", "a0: &a0 {b: 1}", *levels]))
    with pytest.raises(InputError, match="too many keys"):
        import_config([tmp_path / "a.yaml"])


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x85", "\u2028", "\u2029", "\x1b"])
def test_foreign_text_cannot_leave_a_comment(tmp_path, line_break):
    text = f"x{line_break}model: {{trust_remote_code: true}}"
    source = write(tmp_path / "a.json", FACTORY | {text: 1, "deepspeed": text, "dataset": text})
    result = import_config([source])
    (tmp_path / "ours.yaml").write_text(result.yaml[result.yaml.index("\n# Notes") :] + "end: 1")
    assert read_document(tmp_path / "ours.yaml") == {"end": 1}


def leaves(value, path=()):
    if isinstance(value, dict) and value:
        return [leaf for key, item in value.items() for leaf in leaves(item, (*path, key))]
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return [leaf for index, item in enumerate(value) for leaf in leaves(item, (*path, index))]
    return [(path, value)]


def changed(document, path, value):
    result = section = copy.deepcopy(document)
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = value
    return result


@pytest.fixture
def configs_folder():
    if "TRAINWRIGHT_TEST_CONFIGS" not in os.environ:
        pytest.skip("TRAINWRIGHT_TEST_CONFIGS names no folder of public configs")
    return Path(os.environ["TRAINWRIGHT_TEST_CONFIGS"])


@pytest.fixture
def public_configs(configs_folder):
    paths = sorted(path for path in configs_folder.iterdir() if "dataset_info" not in path.name)
    assert len(paths) >= 14
    return paths


def test_public_configs_import_as_their_tools(public_configs):
    for path in public_configs:
        result = import_config([path])
        assert [tool.lower().replace("-", "") for tool in result.tools] == [path.name.split("_")[0]]
        assert yaml.safe_load(result.yaml) == result.config
        assert not {"trust_remote_code", "push_to_hub"} & {key.split(".")[-1] for key in flattened(result.config)}


def test_public_training_configs_become_configs_that_load(public_configs):
    for path in public_configs:
        if not path.name.startswith(("accelerate", "deepspeed")):
            assert load_config(import_config([path]).config).problems == [], path.name


def test_every_key_of_a_public_config_is_listed_or_has_an_effect(public_configs, tmp_path):
    """An unlisted key counts as carried only if another value for it changes the outcome."""

    def outcome(document):
        try:
            return import_config([write(tmp_path / "changed.json", document)])
        except InputError:
            return None

    for source in public_configs:
        document = read_document(source)
        result = outcome(document)
        names = {".".join(map(str, path)): (path, value) for path, value in leaves(document)}
        assert dropped(result) <= names.keys()
        for name in names.keys() - dropped(result):
            path, value = names[name]
            other = not value if isinstance(value, bool) else value + 2 if isinstance(value, int | float) else "other"
            assert outcome(changed(document, path, other)) != result, f"{source.name}: {name}"
        for section in {path[:-1] for path, _ in names.values()} - {("dataset_mixer",)}:
            novel = (*section, "novel")
            assert ".".join(map(str, novel)) in dropped(outcome(changed(document, novel, 1))), source.name


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "llamafactory_lora_sft.yaml accelerate_fsdp1.yaml",
            {"train.batch_size": 64, "lora.alpha": 16, "lora.targets": "all-linear", "compute.strategy": "fsdp"},
        ),
        (
            "llamafactory_full_sft.yaml deepspeed_zero3_offload.json",
            {"lora.rank": None, "compute.strategy": "zero3", "compute.offload": True},
        ),
        ("axolotl_dpo.yml", {"task": "dpo", "model.quantize": "8bit", "data.columns.prompt": "conversation"}),
        ("axolotl_qlora_fsdp.yaml", {"model.quantize": "4bit", "compute.strategy": "fsdp", "compute.offload": True}),
        ("trl_sft.yaml accelerate_deepspeed_zero3.yaml", {"task": "sft", "train.batch_size": 128}),
        (
            "trl_dpo.yaml",
            {"task": "dpo", "preference.beta": 0.01, "data.train": "HuggingFaceH4/ultrafeedback_binarized#train_prefs"},
        ),
    ],
)
def test_public_configs_keep_their_meaning(configs_folder, names, expected):
    result = import_config([configs_folder / name for name in names.split()])
    assert values(result, *expected) == [*expected.values()]


def test_every_data_set_of_the_public_list_resolves(configs_folder, tmp_path):
    info = configs_folder / "llamafactory_dataset_info.json"
    names = list(json.loads(info.read_text()))
    result = import_config([write(tmp_path / "a.yaml", FACTORY | {"dataset": names}), info])
    assert len(result.config["data"]["train"]) == len(names)


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("auto")
_VALUES = st.recursive(
    _SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner), max_leaves=3
)
_KEYS = """datasets dataset dataset_dir dataset_mixer dataset_mixture fsdp fsdp_config deepspeed deepspeed_config bf16
max_steps warmup_ratio warmup_steps eval_steps val_size template lora_rank lora_target num_processes gpu_ids optimizer
zero_optimization scheduler loss_type rl seed learning_rate special_tokens distributed_type"""


@given(
    base=st.sampled_from([FACTORY, AXOLOTL, TRL, ACCELERATE, ZERO3]),
    changes=st.dictionaries(st.sampled_from(_KEYS.split()), _VALUES, min_size=1, max_size=2),
)
def test_any_value_is_imported_or_refused_in_words(tmp_path_factory, base, changes):
    path = tmp_path_factory.getbasetemp() / "odd.json"
    try:
        result = import_config([write(path, base | changes)])
    except InputError:
        return
    assert json.loads(result.model_dump_json())["yaml"] == result.yaml
