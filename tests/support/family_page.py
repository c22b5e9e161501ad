"""The page of architectures, written from a whole sweep."""

from collections import Counter, defaultdict
from importlib.metadata import version

from support.families import CLASS_NAMES
from support.family_verdict import CRASHED, EXACT, REFUSED, UNBUILT, WRONG

_METHOD = """
`make families` writes this page. It builds a tiny random model of each of the {total} model types in transformers'
causal-LM and image-text-to-text mappings, saved by the class that a publisher would use, and takes it through `check`,
LoRA, verification, a merge and full fine-tuning. These results are from transformers {transformers}, peft {peft} and
torch {torch}, on a CPU.

{counts}

In {uncached} of the exact ones, transformers' cached decoding differs from the training pass or cannot be run: see the
*Cache* column.

To find a model, look up the `model_type` in its `config.json`. A model with code of its own (`model.trust_remote_code`)
is not covered here, though each run still proves its fast paths and compares its training pass with cached generation.

## What exact means

The judge is stock transformers and peft, on the class that the base's config names, with eager attention and one row at
a time. The runs are `sft` in fp32 on one process, with three chats of uneven length that share a system prompt and are
longer than any attention window. LoRA is `all-linear`, with activation checkpointing.

- The loss of each step is within 1e-4 of stock's, relatively. The largest error is {loss}.
- So is the gradient of every tensor, read from an SGD step between two checkpoints: LoRA's second, since A has none in
  the first. A tensor's error is relative to its own gradient's norm, or to a hundredth of the whole gradient's if that
  is more. The largest is {gradient}.
- The adapter, loaded by peft onto that class, changes its logits. It lies in no tower or router. The merge gives those
  same logits within 1e-4, and changes no other tensor.
- The merge and the fully tuned checkpoint hold every tensor of the base and its licence, and load with none missing,
  and each passes all three levels of [verification](checkpoints.md).
- No token's logits depend on a later token.

The sweep trains on text, so it shows that towers come back whole, but not that a model reads [images](images.md)
rightly. It does not cover 16-bit precision, quantisation, several ranks or a GPU. Random weights and a config's default
settings may leave out a branch that a published model takes.

`make families ARGS="qwen3 gemma4"` tries only those, and `ARGS=--resume` goes on with a sweep and tries its failures
again. It exits with an error if any architecture crashes after `check` or is silently wrong. `tests/families` runs a
dozen.
"""

_FAST_PATHS = """
Each run proves these fast paths on its own model, and does without any that is not exact. Its asked / ran table gives
the reason. *Packing* is padding-free packing, *prefixes* computes the tokens that begin several rows once, and
*chunked* computes logits in chunks, at trained tokens only. *Kernels* are the operations for which one of
[ours](kernels.md) ran. *Cache* says whether transformers' cached decoding equals the training pass; where it differs,
the run says so in an alert.
"""

_REFUSALS = """
`check` has no list of architectures. It reads the config, and tries a shrunk random copy of the model on text. A copy
that cannot be built, or that fails where the full-size model does not, is no ground for a refusal.
"""

_KERNELS = {
    "RMS norms": "norm",
    "linear layers": "linear",
    "rotary embeddings": "rotary",
    "gated MLPs": "MLP",
    "cross-entropy": "loss",
}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|").replace("<", "\\<") for cell in line) + " |" for line in lines
    )


def _row(result):
    ran = result.ran
    paths = (ran["batches"] == "unpadded", ran["shared_prefixes"], ran["logits"] == "chunked")
    used = result.notes["kernels"].partition(";")[0]
    kernels = used.removeprefix("native: ").split(", ") if ran["kernels"] == "native" else []
    return [
        f"`{result.model_type}`",
        CLASS_NAMES[result.model_type],
        *("yes" if each else "" for each in paths),
        ", ".join(sorted((_KERNELS.get(each, each) for each in kernels), key=str.lower)),
        ran["cached_generation"],
    ]


def _by_reason(results):
    groups = defaultdict(list)
    for result in results:
        reason = result.reason.removeprefix("the model cannot be used: ").removesuffix(" Choose another model.")
        start = f"it is a {result.model_type} model, "
        reason = reason.replace(f"{start}whose ", "its ").removeprefix(f"{start}and ").removeprefix(f"{start}but ")
        groups[reason].append(f"`{result.model_type}`")
    return _table(["Model types", "Reason"], [(", ".join(names), reason) for reason, names in sorted(groups.items())])


def page(results):
    counts = Counter(result.verdict for result in results)
    exact, refused, unbuilt, *failed = (
        [result for result in results if result.verdict == verdict]
        for verdict in (EXACT, REFUSED, UNBUILT, CRASHED, WRONG)
    )
    titles = {
        EXACT: "[Exact](#exact)",
        REFUSED: "[Refused by `check`](#refused-by-check)",
        UNBUILT: "[Could not be built](#could-not-be-built)",
        CRASHED: "Crashed after `check`",
        WRONG: "Silently wrong",
    }
    method = _METHOD.format(
        total=len(results),
        uncached=sum(each.ran["cached_generation"] != "equal" for each in exact),
        counts=_table(["Verdict", "Model types"], [(title, counts[verdict]) for verdict, title in titles.items()]),
        loss=f"{max(each.loss_error for each in exact):.0e}".replace("-0", "-"),
        gradient=f"{max(each.gradient_error for each in exact):.0e}".replace("-0", "-"),
        **{name: version(name) for name in ("transformers", "peft", "torch")},
    )
    parts = ["# Models", method.strip(), "## Exact", _FAST_PATHS.strip()]
    parts += [_table(["Model type", "Class", "Packing", "Prefixes", "Chunked", "Kernels", "Cache"], map(_row, exact))]
    parts += ["## Refused by `check`", _REFUSALS.strip(), _by_reason(refused)]
    parts += ["## Could not be built", "The sweep says nothing about these.", _by_reason(unbuilt)]
    for verdict, each in zip((CRASHED, WRONG), failed, strict=True):
        parts += [f"## {titles[verdict]}", _by_reason(each)] * bool(each)
    return "\n\n".join(parts) + "\n"
