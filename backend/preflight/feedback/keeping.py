"""Giving a run its own copy of its rewards' code, and of a teacher or reward model that might be pruned."""

from pathlib import Path

from trainwright.backend.checkpoints.base.adapter import copy_adapter
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.scoring.rewards.functions import keep_rewards
from trainwright.backend.store.files import link_tree
from trainwright.backend.store.records import Recipe
from trainwright.backend.store.run_folder import RunFolder


def keep_feedback(run: RunFolder, config: RunConfig, recipe: Recipe) -> Recipe:
    """Returns the recipe with the hashes of the copies."""
    if (frozen := recipe.frozen_model) and frozen.adapter:
        run.path.mkdir(parents=True, exist_ok=True)
        copy_adapter(Path(frozen.name), run.frozen_model)
    elif frozen and frozen.is_kept:
        link_tree(Path(frozen.name), run.frozen_model)
    return recipe.model_copy(update={"reward_sha256": keep_rewards(run, config)})
