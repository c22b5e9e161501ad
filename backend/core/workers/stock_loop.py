"""Training as transformers' Trainer does it, with nothing of ours; with the argument `liger`, with Liger's kernels.

It imports its libraries and then waits for a `StockJob` on standard input, so it can be started ahead of its turn.
"""

import gc
import time
from importlib import import_module
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor
from transformers import LlamaForCausalLM

from trainwright.backend.core.device import DTYPES, peak_bytes
from trainwright.backend.core.monitor.throughput import peak_flops
from trainwright.backend.store.benchmark import StockAnswer, StockJob, StockResult
from trainwright.backend.workers import receive, send


class StockLoop:
    def __init__(self, job: StockJob) -> None:
        self.job, self.device, self.dtype = job, torch.device(job.device), DTYPES[job.precision]
        if self.device.type == "cuda":
            # So that torch runs out of memory first. cuBLAS and Triton need some too, and fail in other words.
            free, total = torch.cuda.mem_get_info(self.device)
            torch.cuda.set_per_process_memory_fraction(max(0, free - (1 << 30)) / total, self.device)
        model: Any = LlamaForCausalLM.from_pretrained(job.model, dtype=self.dtype, device_map={"": self.device})
        # Frozen weights in the run's precision and trained ones in fp32, as on our side.
        if adapter := job.adapter:
            config = peft.LoraConfig(r=adapter.rank, lora_alpha=round(adapter.alpha), target_modules=adapter.targets)
            self.model = peft.get_peft_model(model, config).train()
        else:
            self.model = model.float().train()
        self.trained = [value for value in self.model.parameters() if value.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, job.learning_rate, weight_decay=0, fused=True)
        self.scaler = torch.GradScaler(self.device.type, enabled=job.precision == "fp16")
        self.losses: list[float] = []

    def step(self, batch: Tensor, rows_at_once: int) -> float:
        """Returns the time at which the device had finished it."""
        parts, total = batch.split(rows_at_once), torch.zeros((), device=self.device)
        for ids in parts:
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss / len(parts)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.losses.append(total.item())
        return time.perf_counter()

    def measure(self) -> StockResult | None:
        """With the largest micro-batch that fits, and activation checkpointing only if none does or the job asks."""
        batches = torch.from_numpy(np.load(self.job.tokens)).to(self.device, torch.int64)
        _, rows, length = batches.shape
        for recompute in (True,) if self.job.always_checkpoints else (False, True):
            if recompute:
                self.model.gradient_checkpointing_enable({"use_reentrant": False})
            for rows_at_once in (count for count in range(rows, 0, -1) if rows % count == 0):
                self._start_afresh()
                try:
                    ends = [self.step(batch, rows_at_once) for batch in batches]
                except torch.OutOfMemoryError:
                    continue
                return StockResult(
                    step_ends=ends,
                    first_loss=self.losses[0],
                    peak_bytes=peak_bytes(self.device),
                    micro_batch_tokens=rows_at_once * length,
                    activation_checkpointing=recompute,
                    peak_flops_per_second=peak_flops(self.device, self.dtype),
                )
        return None

    def _start_afresh(self) -> None:
        """A setting that ran out of memory leaves half a step behind, and its peak."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        self.scaler = torch.GradScaler(self.device.type, enabled=self.scaler.is_enabled())
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)


def main(kernels: str = "") -> None:
    if kernels == "liger":
        import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    try:
        result = StockLoop(receive(StockJob)).measure()
    except torch.OutOfMemoryError:  # The weights alone are too much.
        result = None
    send(StockAnswer(result))
