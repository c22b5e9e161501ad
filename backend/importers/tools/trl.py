"""Configs for TRL's command line and scripts, and for the alignment handbook's."""

import re

from trainwright.backend.importers.draft import Draft, Entry, printable
from trainwright.backend.importers.settings import datasets, distill, grpo, lora, model, rewards, sampling
from trainwright.backend.importers.settings.datasets import Dataset
from trainwright.backend.importers.tools.trainer import Dialect, carry_beta, carry_trainer, lose_method

_LEARNING_RATES = {"sft": 2e-5, "pretrain": 2e-5, "reward": 1e-4} | dict.fromkeys(("dpo", "orpo", "kto", "grpo"), 1e-6)
_GKD_RATE, _DISTILLATION_RATE = 2e-5, 1e-6
_SAMPLE_LENGTH = 512
_OTHER_METHODS = (
    *("reward_model_path", "num_ppo_epochs", "missing_eos_penalty", "cpo_alpha", "simpo_gamma"),
    *("rloo_k", "normalize_advantages", "reward_clip_range"),
    *("use_uld_loss", "xtoken_loss_type", "distillation_objective", "distillation_mode", "distillation_alpha"),
    *("teacher_model_kind", "teacher_model_server_url"),
)
_OTHER_NAMES = {"ppo", "rloo", "gmpo", "sdpo", "sdft", "simpo", "cpo"}
_LOSSES = {"sigmoid": "dpo", "kto": "kto", "nll": "sft", "chunked_nll": "sft"} | dict.fromkeys(grpo.LOSSES, "grpo")
_DISTILL_KEYS = ("teacher_model_name_or_path", "lmbda", "seq_kd")
_GKD_KEYS = ("lmbda", "seq_kd", "max_new_tokens")
_GRPO_KEYS = (
    *("reward_funcs", "reward_model_name_or_path", "reward_weights", "num_generations", "scale_rewards"),
    *("num_iterations", "steps_per_generation", "generation_batch_size", "mask_truncated_completions"),
)
# In order of preference: KTO has a beta too.
_TELLING_KEYS = {
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("beta", "max_prompt_length", "precompute_ref_log_probs", "rpo_alpha"),
    "sft": ("assistant_only_loss", "completion_only_loss"),
    "pretrain": ("dataset_text_field", "text_column"),
}


def carry(root: Entry, draft: Draft) -> None:
    _task(root, draft)
    rate = _objective(root, draft)
    model.carry_model(root["model_name_or_path"], root["model_revision"], draft)
    model.carry_quantization(root, draft)
    model.carry_attention(root["attn_implementation"], draft)
    model.carry_chat_template(root.first("chat_template", "chat_template_path"), draft)
    if root["use_flash_attention_2"].switch():
        draft.set("compute.attention", "flash", root["use_flash_attention_2"])
    _data(root, draft)
    _learned_tokens(root, draft)
    carry_trainer(root, draft, Dialect(learning_rate=rate))
    _adapter(root, draft)


def _task(root: Entry, draft: Draft) -> None:
    """The command chose the method, so the file can only hint at it."""
    loss, other = root["loss_type"], root.first(*_OTHER_METHODS)
    by_loss = _LOSSES.get(",".join(loss.names()))
    if other.given or (loss.given and not by_loss):
        lose_method(other if other.given else loss, draft)
        return
    hints = {task: root.first(*keys) for task, keys in _TELLING_KEYS.items() if root.first(*keys).given}
    title = _title(root)
    named = _words(title) & {*_LEARNING_RATES, *_OTHER_NAMES}
    task, hint = next(iter(hints.items()), ("sft", None))
    if root.first(*_DISTILL_KEYS).given:
        task, hint = "distill", root.first(*_DISTILL_KEYS)
    elif root.first(*_GRPO_KEYS).given:
        # RLOO has these keys too, so only the title can tell it apart.
        task, hint = (named.pop(), title) if named and named <= _OTHER_NAMES else ("grpo", root.first(*_GRPO_KEYS))
    elif by_loss and not (by_loss == "sft" and task == "pretrain"):
        task, hint = by_loss, loss
    elif len(named) == 1 and (hint is None or (task == "dpo" and not named & {"sft", "pretrain", "reward"})):
        task, hint = named.pop(), title
        if task in ("grpo", "distill") and not root["use_vllm"].given:  # It is more likely a step towards that.
            lose_method(title, draft)
            return
    if task in _OTHER_NAMES or (root["use_vllm"].given and task not in ("grpo", "distill")):
        lose_method(title if task in _OTHER_NAMES else root["use_vllm"], draft)
        return
    # A loss of GRPO's tells the task, but is carried only if it is ours.
    draft.default("task", task, *[loss] * (task not in ("grpo", "distill")))
    basis = f"judged from {hint.name}" if hint else "taken for want of any sign of another"
    draft.note("task", f"a TRL file does not name its method, so {task} was {basis}. Check it.")


def _title(root: Entry) -> Entry:
    return root.first("output_dir", "hub_model_id", "run_name")


def _words(title: Entry) -> set[str]:
    return set(re.split(r"[^a-z]+", title.word()))


def _objective(root: Entry, draft: Draft) -> float | None:
    """Returns the method's default learning rate."""
    task = draft.get("task")
    length = None if root.value.get("max_completion_length", 0) is None else _SAMPLE_LENGTH
    if task == "distill":
        is_gkd = _is_gkd(root)
        draft.note(
            "task", f"the file was read as a {'GKDConfig' if is_gkd else 'DistillationConfig'}, with its defaults."
        )
        if is_gkd:
            distill.carry_gkd(root, draft)
            return _GKD_RATE
        distill.carry_distillation(root, length, draft)
        return _DISTILLATION_RATE
    if task == "grpo":
        grpo.carry_grpo(root, root["beta"], length, draft)
        rewards.carry_rewards(root, draft)
    else:
        carry_beta(root["beta"], draft)
    return _LEARNING_RATES.get(task)


def _is_gkd(root: Entry) -> bool:
    return root.first(*_GKD_KEYS).given or "gkd" in _words(_title(root))


def _data(root: Entry, draft: Draft) -> None:
    mixture = root["dataset_mixture"] if root["dataset_mixture"].given else root
    if mixture["datasets"].given:
        train, held_out = [_mixed(section, draft) for section in mixture["datasets"].sections()], list[Dataset]()
        fractions = [section["fraction"] for section in mixture["datasets"].sections()]
        if given := [fraction for fraction in fractions if fraction.given]:
            datasets.carry_proportions(train, [each.number() or 0 for each in given], False, given, draft)
    elif root["dataset_mixer"].given:
        train, held_out = _mixer(root, draft)
    else:
        train, held_out = _single(root, draft)
    if draft.get("task") == "pretrain":
        for dataset in train + held_out:
            dataset.add_column("text", root.first("dataset_text_field", "text_column"))
    datasets.carry_datasets(train, held_out, draft)
    datasets.carry_held_out_share(mixture["test_split_size"], draft)
    _max_length(root, draft)
    datasets.carry_packing(root["packing"], draft)
    if draft.get("task") == "pretrain" and not root["packing"].given:
        draft.note("train.batch_size", "counts rows, and a document longer than data.max_length makes several.")


def _max_length(root: Entry, draft: Draft) -> None:
    length = root.first("max_length", "max_seq_length")
    unlimited = root.value.get("max_length", 0) is None  # As TRL advises for rows with images.
    if draft.samples:
        has_usual = draft.get("task") == "distill" and _is_gkd(root) and not unlimited
        prompt = root.first("max_prompt_length", "max_length", "max_seq_length")
        sampling.carry_prompt_length(prompt, 1024 if has_usual else None, draft)
        return
    draft.set("data.max_length", length.whole(1), length, default=None if unlimited else 1024)
    if unlimited:
        message = "is empty, which to TRL means no limit. data.max_length is left at auto: raise it if rows are cut."
        draft.note("max_length", message)


def _single(root: Entry, draft: Draft) -> tuple[list[Dataset], list[Dataset]]:
    name, config = root["dataset_name"], root.first("dataset_config", "dataset_config_name")
    if not (written := name.text()):
        return [], []
    train, test = root["dataset_train_split"], root["dataset_test_split"]
    trained = datasets.located(name, written, draft, config.text(), train.text())
    trained.sources += [config, train]
    if root.first("eval_strategy", "evaluation_strategy").word() in ("", "no", "false"):
        test.drop("is unused unless eval_strategy is set.")
    elif trained.places[0].startswith("/"):
        draft.note("data.eval", f"a split of {written} cannot be chosen. Name the files of each split.")
    else:
        held_out = datasets.located(name, written, draft, config.text(), test.text() or "test")
        held_out.sources.append(test)
        return [trained], [held_out]
    return [trained], []


def _mixed(section: Entry, draft: Draft) -> Dataset:
    path, config = section.first("id", "path"), section.first("config", "name")
    section["columns"].drop("picks the columns to keep. Here the row's shape decides which are read.")
    dataset = datasets.described(path, config, section["split"], section["data_files"], draft)
    _weigh(dataset, section["weight"])
    return dataset


def _mixer(root: Entry, draft: Draft) -> tuple[list[Dataset], list[Dataset]]:
    """The handbook's older form, in which a split's name says what it is for."""
    mixer, splits, configs = root["dataset_mixer"], root["dataset_splits"], root["dataset_configs"]
    if not isinstance(mixer.value, dict):
        raise mixer.wrong("a mapping of data sets to their shares")
    if configs.given and len(configs.names()) != len(mixer.value):
        raise configs.wrong("one name for each data set of dataset_mixer")
    train: list[Dataset] = []
    held_out: list[Dataset] = []
    for index, share in enumerate(mixer.children()):
        name = printable(share.path[-1])
        config = configs.names()[index] if configs.given else None
        for split in splits.names() or ["train", "test"]:
            dataset = datasets.located(share, name, draft, config, split)
            dataset.sources += [mixer, splits, configs]
            (train if "train" in split else held_out).append(dataset)
            if "train" in split:
                _weigh(dataset, share)
    return train, held_out


def _weigh(dataset: Dataset, share: Entry) -> None:
    if (share.number() or 0) < 0:
        raise share.wrong("a share of at least 0")
    dataset.weigh(share.number(), share)


def _learned_tokens(root: Entry, draft: Draft) -> None:
    if draft.get("task") != "sft":
        return
    switches = [root[name] for name in ("assistant_only_loss", "completion_only_loss")]
    for entry in switches:
        if entry.switch():
            entry.use()
        else:
            entry.drop("has no counterpart: the loss mask covers only replies.")
    if not any(entry.used for entry in switches):
        draft.note("task", "TRL learns every token of a chat, the user's too. sft learns only the replies.")


def _adapter(root: Entry, draft: Draft) -> None:
    root["use_peft"].use()
    if not root["use_peft"].switch():
        lora.drop_unused(root, "is unused unless use_peft is true.")
        return
    lora.carry_sizes(root, draft, "lora_r", rank=16, alpha=32, dropout=0.05)
    lora.carry_targets(root["lora_target_modules"], draft)
    lora.carry_parameters(root["lora_target_parameters"], draft)
    lora.carry_whole_modules(root["lora_modules_to_save"], draft)
    disables = draft.get("task") in ("dpo", "orpo", "kto", "distill")
    if disables and draft.get("lora.dropout") and root["disable_dropout"].switch() is not False:
        draft.note("lora.dropout", "TRL switches all dropout off for this method. Set it to 0 to match.")
