"""DeepSpeed's JSON, whether given as a file, named by another config or written inside one."""

from pathlib import Path

from trainwright.backend.errors import InputError
from trainwright.backend.importers.draft import Draft, Entry, read_entries
from trainwright.backend.importers.recognition import recognise
from trainwright.backend.importers.settings.batch import ACCUMULATION, PER_DEVICE

_STAGES = {0: "ddp", 1: "zero2", 2: "zero2", 3: "zero3"}
_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}


def carry(root: Entry, draft: Draft) -> None:
    zero = root["zero_optimization"]
    carry_stage(zero["stage"], draft)
    for device in (zero["offload_optimizer"]["device"], zero["offload_param"]["device"]):
        carry_offload(device, draft)
    if zero["cpu_offload"].switch():
        draft.set("compute.offload", True, zero["cpu_offload"])
    _precision(root.first("bf16", "bfloat16")["enabled"], root["fp16"]["enabled"], draft)
    draft.set("train.batch_size", root["train_batch_size"].whole(1), root["train_batch_size"])
    draft.set(PER_DEVICE, root["train_micro_batch_size_per_gpu"].whole(1), root["train_micro_batch_size_per_gpu"])
    carry_step(root, draft)
    _optimizer(root["optimizer"], draft)
    _scheduler(root["scheduler"], draft)


def follow(reference: Entry, draft: Draft) -> None:
    """Carry the settings that a key holds or names."""
    if isinstance(reference.value, dict):
        carry(reference, draft)
        return
    if reference.word() in ("false", "none") or not (written := reference.text()):
        return
    path = reference.locate_file(written)
    if path is None and draft.deepspeed_given:
        reference.drop("names a file that was not found. The DeepSpeed file given with it was read instead.")
    elif path is None:
        draft.lose(reference, f"{written} was not found. Import it together with this file, or set compute.strategy.")
    elif draft.has_read(path):
        reference.use()
    elif root := _read(path):
        reference.use()
        carry(draft.begin("DeepSpeed", root), draft)
    else:
        draft.lose(reference, f"{written} cannot be read as DeepSpeed settings. Import it alone to see why.")


def _read(path: Path) -> Entry | None:
    try:
        root = read_entries(path)
    except InputError:
        return None
    return root if recognise(root) == "DeepSpeed" else None


def carry_stage(entry: Entry, draft: Draft, *also: Entry) -> None:
    stage = entry.whole()
    if stage is None:
        return
    if stage not in _STAGES:
        raise entry.wrong("a ZeRO stage from 0 to 3")
    draft.set("compute.strategy", _STAGES[stage], entry, *also)
    if stage == 1:
        draft.note(entry.name, "stage 1 became zero2, which shards gradients too and learns the same.")


def carry_offload(device: Entry, draft: Draft) -> None:
    if device.word() in ("cpu", "nvme"):
        draft.set("compute.offload", True, device)
    elif device.word() == "none":
        draft.default("compute.offload", False, device)
    if device.word() == "nvme":
        draft.note(device.name, "offloading goes to main memory here, never to disk. Check that the run fits.")


def carry_step(section: Entry, draft: Draft) -> None:
    """The two keys that accelerate's `deepspeed_config` spells in the same way."""
    draft.set(ACCUMULATION, section["gradient_accumulation_steps"].whole(1), section["gradient_accumulation_steps"])
    draft.set("train.max_grad_norm", section["gradient_clipping"].number(), section["gradient_clipping"])


def _precision(bf16: Entry, fp16: Entry, draft: Draft) -> None:
    if bf16.switch() or fp16.switch():
        draft.set("compute.precision", "bf16" if bf16.switch() else "fp16", bf16, fp16)
    elif bf16.switch() is False and fp16.switch() is False:
        draft.set("compute.precision", "fp32", bf16, fp16)


def _optimizer(section: Entry, draft: Draft) -> None:
    kind, params = section["type"], section["params"]
    # DeepSpeed's Adam decouples weight decay unless told otherwise, which makes it AdamW.
    if kind.word() in ("adam", "adamw"):
        draft.set("train.optimizer", "adamw", kind, overrules=True)
    else:
        draft.lose(kind, f"{kind.shown} has no counterpart. Check train.optimizer and train.learning_rate.")
    draft.set("train.learning_rate", params["lr"].number(), params["lr"])
    draft.set("train.weight_decay", params["weight_decay"].number(), params["weight_decay"])
    betas = params["betas"]
    if isinstance(betas.value, list) and len(betas.value) == 2 and all(type(b) in (int, float) for b in betas.value):
        draft.set("train.betas", betas.value, betas)
    if params["eps"].number() == 1e-8:
        params["eps"].use()


def _scheduler(section: Entry, draft: Draft) -> None:
    """Where DeepSpeed has a scheduler, the trainer's own is not used."""
    kind, params = section["type"], section["params"]
    if kind.word() not in _SCHEDULES:
        draft.lose(kind, f"{kind.shown} has no counterpart. Choose train.schedule.")
        return
    draft.set("train.schedule", _SCHEDULES[kind.word()], kind, overrules=True)
    draft.set("train.warmup_steps", params["warmup_num_steps"].whole(), params["warmup_num_steps"])
    draft.set("train.learning_rate", params["warmup_max_lr"].number(), params["warmup_max_lr"])
    if params["warmup_type"].word() == "linear":
        params["warmup_type"].use()
    else:
        draft.note(kind.name, "DeepSpeed warms up along a logarithm unless told otherwise. Here the climb is linear.")
