"""The independent answer for preference losses: TRL's own trainers, at one micro-batch a step."""

import tempfile

import peft
import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

# It ends on the end-of-turn token, since TRL also learns whatever a template writes after that.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# transformers renamed it after 5.17.
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if name in trl.DPOConfig.__dataclass_fields__
)
_TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "orpo": (ORPOTrainer, ORPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
}


def _conversational(row, task):
    def turn(role, name):
        return [{"role": role, "content": row[name]}]

    if task == "kto":
        return {"prompt": turn("user", "prompt"), "completion": turn("assistant", "completion"), "label": row["label"]}
    return {"prompt": turn("user", "prompt")} | {name: turn("assistant", name) for name in ("chosen", "rejected")}


def train(task, model_dir, rows, *, lora, steps, batch_size, rate, beta):
    """Each step's loss and gradient norm, and the trained weights by name, after plain gradient descent."""
    torch.manual_seed(0)
    if task == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(model_dir, num_labels=1)
    else:
        model = AutoModelForCausalLM.from_pretrained(model_dir)
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    kind, settings = _TRAINERS[task]
    data = Dataset.from_list([_conversational(row, task) for row in rows])
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dataset, "shuffle", lambda self, **_: self)  # KTO's trainer shuffles whatever it is told.
        arguments = settings(
            folder,
            per_device_train_batch_size=batch_size,
            max_steps=steps,
            learning_rate=rate,
            lr_scheduler_type="constant",
            optim="sgd",
            train_sampling_strategy="sequential",
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **{CHECKPOINTING: False},
            **({} if task == "reward" else {"beta": beta}),
        )
        trainer = kind(
            model, args=arguments, train_dataset=data, processing_class=AutoTokenizer.from_pretrained(model_dir)
        )
        trainer.train()
    history = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    weights = peft.get_peft_model_state_dict(model) if lora else model.state_dict()
    return [entry["loss"] for entry in history], [entry["grad_norm"] for entry in history], weights
