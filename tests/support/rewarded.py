"""Tiny GRPO runs: their rows, reward functions that keep what they are shown, and TRL's answer on the same samples."""

import json
import random
import tempfile

import peft
import torch
import trl
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import peer, tiny

REWARDS = """
import json
from pathlib import Path


def letters(prompts, completions, completion_ids, letter, trainer_state, **others):
    seen = {"step": trainer_state.global_step, "prompts": prompts, "ids": completion_ids}
    if (run := Path(__file__).parents[2]).joinpath("run.json").exists():
        with (run / "seen.jsonl").open("a") as file:
            print(json.dumps(seen), file=file)
    return [sum(each % 7 == ord(wanted) % 7 for each in ids) for ids, wanted in zip(completion_ids, letter)]


async def brevity(completions, **others):
    return [1 / (1 + len(each[0]["content"])) if len(each[0]["content"]) % 3 else None for each in completions]


def constant(completions):
    return [0.1] * len(completions)


def fails_once_at_the_end(completions, trainer_state, **others):
    if trainer_state.global_step == 3 and not (mark := Path(__file__).parents[2] / "failed").exists():
        mark.touch()
        raise OSError("the judge is away")
    return [len(str(each)) for each in completions]


def fails_late(completions, number, trainer_state, **others):
    return [len(str(each)) / (at != 9) for each, at in zip(completions, number)]
"""
SETTINGS = {"generations": 4, "max_new_tokens": 7}
TRAIN = {"steps": 3, "batch_size": 4, "learning_rate": 0.06, "optimizer": "sgd", "schedule": "constant"}


def prompts(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": [{"role": "user", "content": tiny.sentence(rng)}], "letter": rng.choice("abcde"), "number": number}
        for number in range(count)
    ]


def stopping_often(folder):
    """All states lean one way, and EOS leans further, so that samples are of all lengths."""
    weights = load_file(file := folder / "model.safetensors")
    for name in weights:
        if name.endswith(("embed_tokens.weight", "lm_head.weight", "wte.weight", "word_embeddings.weight")):
            weights[name][:, 0] = 3.0
            weights[name][1, 0] = 5.4
    save_file(weights, file, {"format": "pt"})


def samples_of(run):
    """Each step's, as the reward function saw them. An evaluation shows it one answer to a prompt."""
    calls = map(json.loads, (run.folder.path / "seen.jsonl").read_text().splitlines())
    by_step = {each["step"]: each["ids"] for each in calls if each["prompts"][0] == each["prompts"][1]}
    return [by_step[step] for step in sorted(by_step)]


def trained_by_trl(model_dir, rows, samples, lora, weights=(1.0,), **settings):
    """Each step's log, and the weights by name, before and after plain gradient descent on the given samples."""

    class Given(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return samples[self.state.global_step], None, None

    functions = {"__file__": "/a/b/c/rewards.py"}
    exec(REWARDS, functions)
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    first = {name: each.clone() for name, each in weights_of(model).items()}
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=TRAIN["batch_size"] * SETTINGS["generations"],
            num_generations=SETTINGS["generations"],
            max_completion_length=SETTINGS["max_new_tokens"],
            max_steps=TRAIN["steps"],
            learning_rate=TRAIN["learning_rate"],
            reward_weights=list(weights),
            lr_scheduler_type="constant",
            optim="sgd",
            shuffle_dataset=False,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **{peer.CHECKPOINTING: False},
            **settings,
        )
        rewards = [functions[name] for name in ("letters", "brevity")[: len(weights)]]
        tokenizer = AutoTokenizer.from_pretrained(model_dir)
        trainer = Given(model, rewards, arguments, Dataset.from_list(rows), processing_class=tokenizer)
        trainer.train()
    history = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return history, first, weights_of(model)


def weights_of(model):
    return peft.get_peft_model_state_dict(model) if isinstance(model, peft.PeftModel) else model.state_dict()


def update_error(found, first, expected):
    """Relative to all that training changed. Under plain gradient descent, that is the sum of the gradients."""
    errors, updates = (
        torch.cat([(each[name] - expected[name]).flatten() for name in found]) for each in (found, first)
    )
    return float(errors.norm() / updates.norm())
