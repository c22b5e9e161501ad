"""TRL's side of the GRPO benchmark, in a process of its own. The argument is a JSON job; it prints the figures."""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import trl
from datasets import Dataset
from speed_peer import Timer
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(job):
    grpo, train = job["grpo"], job["train"]
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[job["precision"]]
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype if job["rank"] else torch.float32)
    if rank := job["rank"]:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))

    def exact_match(completions, completion_ids, answer, **_):
        return [
            float(each[0]["content"].strip() == wanted and ids[-1] == tokenizer.eos_token_id)
            for each, ids, wanted in zip(completions, completion_ids, answer, strict=True)
        ]

    def length(completions, completion_ids, **_):
        target, most = grpo["target_length"], grpo["max_new_tokens"]
        return [
            1 - max(0, len(ids) - 1 - target) / (most - target)
            if ids[-1] == tokenizer.eos_token_id and each[0]["content"].strip()
            else 0.0
            for each, ids in zip(completions, completion_ids, strict=True)
        ]

    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    data = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows])
    timer, samples = Timer(job["steps"]), train["batch_size"] * grpo["generations"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(
            folder,
            max_steps=train["steps"],
            gradient_accumulation_steps=samples // job["options"]["per_device_train_batch_size"],
            learning_rate=train["learning_rate"],
            lr_scheduler_type=train["schedule"],
            num_generations=grpo["generations"],
            max_completion_length=grpo["max_new_tokens"],
            temperature=grpo["temperature"],
            beta=grpo["beta"],
            reward_weights=grpo["reward_weights"],
            shuffle_dataset=False,
            bf16=job["precision"] == "bf16",
            fp16=job["precision"] == "fp16",
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **job["options"],
        )
        trainer = trl.GRPOTrainer(
            model, [exact_match, length], arguments, data, processing_class=tokenizer, callbacks=[timer]
        )
        trainer.train()
    logged = [entry for entry in trainer.state.log_history if "reward" in entry]
    return {
        "seconds": [ended - began for began, ended in timer.spans],
        "rewards": [entry["reward"] for entry in logged],
        "lengths": [entry["completions/mean_length"] for entry in logged],
    }


if __name__ == "__main__":
    print("\n" + json.dumps(main(json.loads(sys.argv[1]))))
