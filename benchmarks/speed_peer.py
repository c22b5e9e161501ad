"""TRL's side of the speed benchmark, in a process of its own. The argument is a JSON job; it prints the figures."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback


class Timer(TrainerCallback):
    def __init__(self, most):
        self.most, self.spans = most, []

    def on_step_begin(self, *_, **__):
        self.began = time.time()

    def on_step_end(self, _arguments, _state, control, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.spans.append((self.began, time.time()))
        control.should_training_stop = len(self.spans) == self.most


class Tokenised(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_, **__):
        return dataset


def main(job):
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[job["precision"]]
    # Frozen weights in the run's precision and trained ones in fp32, as on our side.
    loading = {"dtype": dtype if job["lora.rank"] else torch.float32}
    if job["model.quantize"]:
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(job["model"], **loading)
    if rank := job["lora.rank"]:
        torch.manual_seed(0)
        variant = {"use_dora": bool(job["lora.dora"]), "lora_dropout": job["lora.dropout"] or 0.0}
        adapter = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", **variant)
        model = peft.get_peft_model(model, adapter)
    kind, settings = (Tokenised, trl.DPOConfig) if job["task"] == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    options = {"train_sampling_strategy": "sequential", "max_length": None} | job["options"]
    timer = Timer(job["steps"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = settings(
            folder,
            num_train_epochs=1,
            gradient_accumulation_steps=job["batch_size"] // options["per_device_train_batch_size"],
            learning_rate=job["rate"],
            lr_scheduler_type="constant",
            bf16=job["precision"] == "bf16",
            fp16=job["precision"] == "fp16",
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        data = Dataset.from_list(json.loads(Path(job["rows"]).read_text()))
        tokenizer = AutoTokenizer.from_pretrained(job["model"])
        trainer = kind(model, args=arguments, train_dataset=data, processing_class=tokenizer, callbacks=[timer])
        trainer.train()
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "spans": timer.spans,
        "peak_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else on_host,
    }


if __name__ == "__main__":
    print("\n" + json.dumps(main(json.loads(sys.argv[1]))))
