"""The model, its attention kernel, quantisation and chat template."""

from trainwright.backend.importers.draft import Draft, Entry

_KERNELS = {
    **dict.fromkeys(("flash_attention_2", "flash_attention_3", "fa2", "fa3"), "flash"),
    **dict.fromkeys(("eager", "disabled"), "eager"),
    **dict.fromkeys(("sdpa", "auto"), "auto"),
}


def carry_model(name: Entry, revision: Entry, draft: Draft) -> None:
    carry_model_name("model.name", name, name.text(), draft)
    draft.set("model.revision", revision.text(), revision)


def carry_model_name(key: str, source: Entry, written: str | None, draft: Draft) -> None:
    # Only a real model folder may take the place of what could be a hub id.
    config = written and source.locate_file(f"{written}/config.json")
    draft.set(key, str(config.parent) if config else written, source)
    if written and written.startswith((".", "/", "~")) and not source.locate(written):
        draft.note(key, f"{written} was not found. Give the folder's full path.")


def carry_attention(kernel: Entry, draft: Draft) -> None:
    if kernel.word() in _KERNELS:
        draft.set("compute.attention", _KERNELS[kernel.word()], kernel)
    else:
        kernel.drop(f"{kernel.shown} has no counterpart. Choose compute.attention.")


def carry_quantization(root: Entry, draft: Draft) -> None:
    for bits in ("4bit", "8bit"):
        entry = root[f"load_in_{bits}"]
        if entry.switch():
            draft.set("model.quantize", bits, entry)
        else:
            entry.use()


def carry_template_arguments(entry: Entry, draft: Draft) -> None:
    if entry.given and not isinstance(entry.value, dict):
        raise entry.wrong("a mapping of names to values")
    if draft.get("task") == "pretrain":
        entry.drop("is not used in pre-training.")
    elif entry.given:
        draft.set("model.chat_template_kwargs", entry.value, *entry.walk())


def carry_chat_template(entry: Entry, draft: Draft) -> None:
    """From whole Jinja, a file that holds it, or a name."""
    if not (written := entry.text()):
        return
    if draft.get("task") == "pretrain":
        entry.drop("is not used in pre-training.")
    elif "{" in written or written == "chatml":
        draft.set("model.chat_template", written, entry)
    elif "." in written and (path := entry.locate_file(written)):
        draft.set("model.chat_template", str(path), entry)
    else:
        cause = "was not found" if "/" in written else "names a template that only the other tool has"
        draft.lose(
            entry,
            f"{entry.shown} {cause}, so the model's own template is used. If that differs or is missing, put the "
            "Jinja in model.chat_template.",
        )
