"""The keys of TRL's `GRPOConfig`, which Axolotl holds in its `trl` section."""

import re

from trainwright.backend.importers.draft import Draft, Entry
from trainwright.backend.importers.leftovers import Changes, note_changes
from trainwright.backend.importers.settings import sampling
from trainwright.backend.importers.settings.batch import SAMPLED_STEPS, SAMPLED_TOGETHER

LOSSES = ("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")

_SCALES = {"true": "group", "group": "group", "batch": "batch", "false": "none", "none": "none"}
_CHANGES: Changes = (
    ("loss_type", ("dapo",), "the loss is TRL's dapo, which divides by all sampled tokens of the step"),
    ("num_iterations", (1,), "each batch of samples gives one update, so every step takes new prompts"),
    ("importance_sampling_level", ("token",), "the probability ratio is that of each token"),
    ("multi_objective_aggregation", ("sum_then_normalize",), "rewards are summed first, and then normalised"),
    ("use_bias_correction_kl", (True,), "the KL term always has that correction"),
    ("sync_ref_model", (False,), "the reference stays the model as it starts"),
    ("entropy_coef|use_adaptive_entropy", (0,), "the loss has no entropy bonus"),
    ("top_entropy_quantile", (1,), "every sampled token counts in the loss"),
    ("off_policy_mask_threshold", (), "every sample is on-policy, and none is masked for its KL divergence"),
    ("async_prefetch|replay_buffer_size", (0,), "each step trains on samples of the model as it then is"),
    ("reroll_start_fraction", (1,), "a prompt whose samples all score the same is not tried again"),
)
_IDLE = {
    "epsilon(_high)?|delta": "has no effect: each batch of samples gives one update, so no ratio is ever clipped.",
    "(sapo|vespo)_.*": "tunes a loss that Trainwright lacks.",
    "ref_model_(mixup_alpha|sync_steps)": "tunes the syncing of the reference, which stays the model as it starts.",
    "entropy_(coef_.*|target)": "tunes an entropy bonus, which the loss lacks.",
}


def carry_grpo(section: Entry, beta: Entry, usual_length: int | None, draft: Draft) -> None:
    """`usual_length` is the tool's limit on a sample, if the file gives none."""
    draft.set("grpo.generations", section["num_generations"].whole(1), section["num_generations"], default=8)
    sampling.carry_sample_length("grpo.max_new_tokens", section["max_completion_length"], usual_length, draft)
    for name in ("temperature", "top_p"):
        draft.set(f"grpo.{name}", section[name].number(), section[name])
    top_k, scale, masks = section["top_k"], section["scale_rewards"], section["mask_truncated_completions"]
    top_k.use()  # vLLM's -1 and TRL's 0 both mean no limit.
    draft.set("grpo.top_k", max(top_k.whole(-1) or 0, 0) or None, top_k)
    draft.set("grpo.beta", beta.number(), beta)
    draft.set("grpo.mask_truncated", masks.switch(), masks)
    if scale.given and scale.word() not in _SCALES:
        raise scale.wrong("group, batch or none")
    draft.set("grpo.scale_rewards", _SCALES.get(scale.word()), scale)
    draft.set(SAMPLED_TOGETHER, section["generation_batch_size"].whole(1), section["generation_batch_size"])
    draft.set(SAMPLED_STEPS, section["steps_per_generation"].whole(1), section["steps_per_generation"])
    sampling.carry_sampling(section, draft)
    note_changes(section, draft, _CHANGES)
    for entry in section.children():
        if why := next((why for names, why in _IDLE.items() if re.fullmatch(names, entry.path[-1])), None):
            entry.drop(why)
