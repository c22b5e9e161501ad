"""What the generic shrinker cannot know about an architecture."""

_MIXED = ["linear_attention", "full_attention"]
_GEMMA4_TEXT = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
_GEMMA4_TEXT["layer_types"] = ["sliding_attention", "full_attention"] * 2

# Before shrinking: where a config's defaults are not valid, or lack what the published models have.
PUBLISHED = {
    "gemma4": {"text_config": _GEMMA4_TEXT, "vision_config": {"use_clipped_linears": True}},
    "gemma4_text": _GEMMA4_TEXT,
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": _MIXED},
    "lfm2": {"full_attn_idxs": [1]},
}

# After shrinking: sizes that must fit each other.
TINY = {
    "llama4": {"vision_config": {"intermediate_size": 256, "image_size": 56}},
}
