"""The file that `accelerate config` writes."""

from trainwright.backend.importers.draft import Draft, Entry
from trainwright.backend.importers.settings.batch import PROCESSES
from trainwright.backend.importers.settings.fsdp import carry_accelerate_fsdp
from trainwright.backend.importers.tools import deepspeed

_PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "no": "fp32", "false": "fp32"}


def carry(root: Entry, draft: Draft) -> None:
    _processes(root, draft)
    _devices(root, draft)
    _strategy(root, draft)
    precision = root["mixed_precision"]
    if precision.word() in _PRECISIONS:
        draft.set("compute.precision", _PRECISIONS[precision.word()], precision)
    else:
        draft.lose(precision, f"{precision.shown} has no counterpart. Set compute.precision to bf16, fp16 or fp32.")
    backend = root["dynamo_config"]["dynamo_backend"]
    if backend.word() == "inductor":
        draft.set("compute.compile", True, backend)
    for size in root["parallelism_config"].children():
        if size.path[-1].endswith(("tp_size", "cp_size", "sp_size")) and (size.whole() or 1) > 1:
            draft.lose(size, "has no counterpart: each process takes rows of its own. Divide train.batch_size by it.")


def _processes(root: Entry, draft: Draft) -> None:
    """accelerate counts processes over all machines; we count them on each."""
    processes, machines = root["num_processes"], root["num_machines"]
    nodes = machines.whole(1) or 1
    total = None if processes.number() == -1 else processes.whole(1)
    if total and total % nodes:
        raise processes.wrong(f"a multiple of num_machines, {nodes}")
    if total:
        draft.set(PROCESSES, total, processes)
        draft.set("compute.processes", total // nodes, processes)
    if nodes > 1:
        draft.set("compute.nodes", nodes, machines)
        draft.note("compute.nodes", "several machines are reached through Slurm. Set compute.launcher to slurm.")
    else:
        machines.use()


def _devices(root: Entry, draft: Draft) -> None:
    ids = root["gpu_ids"]
    if root["use_cpu"].switch():
        draft.set("compute.devices", "cpu", root["use_cpu"])
        return
    root["use_cpu"].use()
    if ids.word() == "all":
        ids.use()
    elif ids.given:
        numbers = [name.strip("[] ") for name in ids.names()]
        if all(number.isdecimal() and len(number) < 5 for number in numbers):
            draft.set("compute.devices", [*map(int, numbers)], ids)
        else:
            draft.lose(ids, "is not a list of GPU numbers. Set compute.devices.")


def _strategy(root: Entry, draft: Draft) -> None:
    kind = root["distributed_type"]
    if kind.word() == "fsdp":
        carry_accelerate_fsdp(root, draft)
    elif kind.word() == "deepspeed":
        _deepspeed(root["deepspeed_config"], kind, draft)
    elif kind.word() in ("multi_gpu", "multi_cpu"):
        draft.set("compute.strategy", "ddp", kind)
        if kind.word() == "multi_cpu":
            draft.set("compute.devices", "cpu", kind)
    elif kind.word() in ("no", "false"):
        if root["num_processes"].given:
            kind.use()
        else:
            draft.set(PROCESSES, 1, kind)
            draft.set("compute.processes", 1, kind)
    else:
        draft.lose(kind, f"{kind.shown} has no counterpart. Choose compute.strategy, and check train.batch_size.")


def _deepspeed(section: Entry, kind: Entry, draft: Draft) -> None:
    deepspeed.follow(section["deepspeed_config_file"], draft)
    deepspeed.carry_stage(section["zero_stage"], draft, kind)
    for name in ("offload_optimizer_device", "offload_param_device"):
        deepspeed.carry_offload(section[name], draft)
    deepspeed.carry_step(section, draft)
    if not kind.used:
        why = "asks for DeepSpeed, but no ZeRO stage was carried. Set compute.strategy to zero2 or zero3."
        draft.lose_unless(draft.get("compute.strategy") in ("zero2", "zero3"), kind, why)
