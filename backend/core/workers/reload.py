"""A fresh process that loads a saved folder with stock libraries, and checks that it is the model that was trained."""

import gc
from typing import Any

import torch
from transformers import AutoTokenizer

from trainwright.backend.checkpoints.outputs import Finding, Job, Probe, Recorded, read_recorded
from trainwright.backend.core.device import DTYPES, is_out_of_memory
from trainwright.backend.core.merging.merge import merge
from trainwright.backend.core.modeling.probing import difference_from, image_logits_of, logits_of
from trainwright.backend.core.modeling.processor import load_processor
from trainwright.backend.core.modeling.stock import add_adapter, as_trained, best_device, load_base, load_whole
from trainwright.backend.core.workers.converting import cast_files
from trainwright.backend.core.workers.log_probs import write_log_probs
from trainwright.backend.errors import in_brief
from trainwright.backend.workers import receive, send


class _NoBaseError(Exception):
    """The fault is the base model's, and says nothing of the folder."""


def do(job: Job) -> Finding:
    """A fault is found only where the folder is to blame. Anything else is an obstacle."""
    recorded = read_recorded(job.model)
    if recorded.probe is None:
        return Finding(obstacle=recorded.obstacle)
    # A model that was sharded over several GPUs may fit none of them alone.
    for device in dict.fromkeys([best_device(), torch.device("cpu")]):
        try:
            with torch.no_grad():
                if job.log_probs:
                    return write_log_probs(job, job.log_probs, recorded, device)
                if job.conversion is None:
                    return _compare(job, recorded, recorded.probe, device)
                if job.conversion.merge:
                    return merge(job, job.conversion, recorded, device)
                return cast_files(job.model, job.conversion)
        except Exception as error:  # Loading can fail in any way.
            if not is_out_of_memory(error):
                return _explained(error, job)
        gc.collect()
    return Finding(obstacle="there was not enough memory to load the model; free some, or use a larger machine")


def _explained(error: Exception, job: Job) -> Finding:
    if isinstance(error, _NoBaseError):
        return Finding(obstacle=f"the base model could not be loaded ({error})")
    of_the_machine = isinstance(error, ImportError | torch.AcceleratorError) or getattr(error, "errno", None)
    if job.conversion or job.log_probs or of_the_machine or "CUDA" in str(error):
        return Finding(obstacle=f"a library failed ({in_brief(error)})")
    return Finding(faults=[f"Stock libraries could not load and run it ({in_brief(error)}). Use another checkpoint."])


def _compare(job: Job, recorded: Recorded, probe: Probe, device: torch.device) -> Finding:
    found = Finding(bound=recorded.bound(device.type), loaded_as=recorded.loading.base_class)
    tokenizer: Any = AutoTokenizer.from_pretrained(job.model, trust_remote_code=job.trust_code)
    if tokenizer.encode(probe.text, add_special_tokens=False) != probe.text_ids:
        found.faults.append(
            "The tokenizer, once loaded, splits text otherwise than in training. Use the transformers version that "
            "the model card names."
        )
    model = None
    if job.base is None:
        dtype = DTYPES[recorded.exported_as or recorded.precision]
        network = load_whole(job.model, recorded, device, dtype, job.trust_code)
    else:
        dtype = DTYPES[recorded.precision]
        try:
            network = load_base(job.base, recorded, device, dtype, job.trust_code)
        except Exception as error:
            raise _NoBaseError(in_brief(error)) from error
        model = add_adapter(network, job.model)
    processor = load_processor(job.model, job.trust_code) if probe.image else None
    found.saw_image = processor is not None

    def difference() -> float:
        of_text = difference_from(probe, logits_of(network, probe.rows, device))
        if probe.image is None:
            return of_text
        logits = image_logits_of(network, processor, probe.image.text, device, dtype)
        return max(of_text, difference_from(probe.image, logits))

    with as_trained(recorded, device, dtype):
        found.difference = difference()
        if model is not None and not recorded.loading.labels:  # Without the adapter, a new head is only noise.
            with model.disable_adapter():
                found.base_difference = difference()
    return found


def main() -> None:
    send(do(receive(Job)))
