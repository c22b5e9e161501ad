"""FSDP settings, which accelerate, the Trainer and Axolotl each spell a little differently."""

from trainwright.backend.importers.draft import Draft, Entry

# FSDP1 names or numbers its strategies. FSDP2 has only a switch, under a key that FSDP1 may use for a name.
_STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true", "shard_grad_op", "2", "false"), "fsdp"),
    **dict.fromkeys(("no_shard", "3"), "ddp"),
    **dict.fromkeys(("hybrid_shard", "4", "hybrid_shard_zero2", "5"), "hsdp"),
}
_KEEPS_WEIGHTS = ("shard_grad_op", "2", "false", "hybrid_shard_zero2", "5")


def carry_trainer_fsdp(root: Entry, draft: Draft) -> None:
    options, section = root["fsdp"], root["fsdp_config"]
    if options.word() == "false":
        section.drop("is unused while fsdp is off.")
        return
    words = [] if options.value is True else " ".join(options.names()).lower().split()
    if "offload" in words:
        draft.set("compute.offload", True, options)
    named = next((word for word in words if word in _STRATEGIES), None)
    if named:
        _strategy(named, draft, options)
    if isinstance(section.value, str):
        draft.lose(section, "names a file, which is not read. Check compute.strategy and compute.offload.")
    if not _carry_section(section, draft, options) and not named:
        draft.set("compute.strategy", "fsdp" if options.given else None, options)
        if section.children():
            draft.default("compute.strategy", "fsdp", section)


def carry_accelerate_fsdp(root: Entry, draft: Draft) -> None:
    if not _carry_section(root["fsdp_config"], draft, root["distributed_type"]):
        draft.set("compute.strategy", "fsdp", root["distributed_type"])


def _carry_section(section: Entry, draft: Draft, switch: Entry) -> bool:
    """Whether the section names a strategy."""

    def entry(name: str) -> Entry:
        return section.first(f"fsdp_{name}", name)

    for key, name in (("offload", "offload_params"), ("activation_checkpointing", "activation_checkpointing")):
        if entry(name).switch():
            draft.set(f"compute.{key}", True, entry(name))
        elif entry(name).switch() is False:
            draft.default(f"compute.{key}", False, entry(name))
    for choice in (entry("sharding_strategy"), entry("reshard_after_forward")):
        if choice.word() in _STRATEGIES:
            # A switch that already names a strategy stands or falls by that name.
            _strategy(choice.word(), draft, choice, *([] if switch.used else [switch]))
            return True
    return False


def _strategy(word: str, draft: Draft, source: Entry, *also: Entry) -> None:
    draft.set("compute.strategy", _STRATEGIES[word], source, *also)
    if word in _KEEPS_WEIGHTS:
        draft.note(source.name, "weights are sharded again after each forward pass here. What is learned is the same.")
