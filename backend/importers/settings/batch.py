"""Rows in an optimizer step, whose factors may lie in three different files."""

from trainwright.backend.importers.draft import Draft

# Held in the draft like keys, so that files which disagree on them are reported in the same way.
PER_DEVICE = "rows a device"
ACCUMULATION = "accumulation steps"
PROCESSES = "processes in all"


def settle_batch_size(draft: Draft) -> None:
    per_device, accumulation, processes = (
        draft.settings.pop(key, None) for key in (PER_DEVICE, ACCUMULATION, PROCESSES)
    )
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
    if not processes:
        draft.note(
            "train.batch_size",
            f"counts rows over all processes, and no file says how many there were. {each} is {product} × 1 process. "
            "Multiply it by the number of GPUs you trained on, or import the accelerate file too.",
        )
