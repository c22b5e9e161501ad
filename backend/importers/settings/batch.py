"""Rows in an optimizer step, whose factors may lie in three different files."""

from trainwright.backend.importers.draft import Draft, Setting

# Held in the draft like keys, so that files which disagree on them are reported in the same way.
PER_DEVICE = "rows a device"
ACCUMULATION = "accumulation steps"
PROCESSES = "processes in all"
SAMPLED_TOGETHER = "samples drawn at once"
SAMPLED_STEPS = "forward passes that one draw feeds"


def settle_batch_size(draft: Draft) -> None:
    per_device, accumulation, processes = (
        draft.settings.pop(key, None) for key in (PER_DEVICE, ACCUMULATION, PROCESSES)
    )
    _settle_rows(per_device, accumulation, processes, draft)
    if draft.task_spec.has_rewards:
        _settle_draws(SAMPLED_STEPS, accumulation.value if accumulation else 1, draft)
        _settle_draws(SAMPLED_TOGETHER, draft.get("train.batch_size"), draft)
        _count_prompts(bool(processes), draft)


def _settle_rows(
    per_device: Setting | None, accumulation: Setting | None, processes: Setting | None, draft: Draft
) -> None:
    total = draft.get("train.batch_size")
    if per_device is None:
        for source in accumulation.sources if accumulation else []:
            source.drop("gives no train.batch_size without the rows a device, which a training config holds.")
        return
    steps = accumulation.value if accumulation else 1
    each = per_device.value * steps
    product = f"{per_device.value} a device × {steps} accumulated"
    if total:
        fits = total == each * processes.value if processes else total % each == 0
        if not fits:
            count = processes.value if processes else "any number of"
            draft.note(
                "train.batch_size",
                f"is DeepSpeed's train_batch_size, {total}, which is not {product} × {count} processes. Check it.",
            )
        return
    draft.set("train.batch_size", each * (processes.value if processes else 1), *per_device.sources)
    if not processes and not draft.task_spec.has_rewards:
        draft.note(
            "train.batch_size",
            f"counts rows over all processes, and no file says how many there were. {each} is {product} × 1 process. "
            "Multiply it by the number of GPUs you trained on, or import the accelerate file too.",
        )


def _settle_draws(key: str, for_one_step: int, draft: Draft) -> None:
    if (asked := draft.settings.pop(key, None)) and asked.value != for_one_step:
        why = f"has no counterpart: each optimizer step draws just its own samples, as if this were {for_one_step}."
        draft.lose(asked.sources[0], why)


def _count_prompts(knows_processes: bool, draft: Draft) -> None:
    """TRL's batch counts samples."""
    setting, generations = draft.settings["train.batch_size"], draft.get("grpo.generations")
    samples, setting.value = setting.value, -(-setting.value // generations)
    message = f"counts prompts, not samples: {samples} samples a step ÷ {generations} generations"
    message += ", rounded up." if samples % generations else "."
    if not knows_processes:
        message += (
            " No file says how many processes there were. If those are the samples of one, multiply them by the number "
            "of GPUs you trained on before you divide, or import the accelerate file too."
        )
    draft.note("train.batch_size", message)
