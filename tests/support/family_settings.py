"""What the generic shrinker cannot know about an architecture."""


def _text(**settings):
    return {"text_config": settings}


def _sections(*sections, **rope):
    """How a model with images shares its rotary frequencies between time, height and width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **rope}}


_GEMMA4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_COMPASS = {"rope_parameters": {"full_attention": _sections(4, 2, 2)["rope_parameters"]}}
_GLM = _text(**_sections(8, 12, 12, partial_rotary_factor=0.5))
_QWEN_VL = _text(**_sections(16, 24, 24))
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_HEAD = {"head_dim": 128}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "num_hidden_layers": 4}
_ZAMBA |= {"layers_block_type": ["linear_attention", "hybrid"] * 2}

# Before shrinking: where a config's defaults are not valid, or lack what the published models have.
PUBLISHED = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 350, "IMGIMGAZ": 351}},
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0, "kv_n_heads": 8}},
    "deepseek_ocr2": _text(num_experts_per_tok=6, mlp_layer_types=["dense"] + ["sparse"] * 31),
    "deepseek_v2": {"num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "diffusion_gemma": _text(**_GEMMA4_EXPERTS),
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "emu3": {"vocabulary_map": {"<image>": 350, "<|extra_200|>": 351, "<|visual token 000000|>": 352}},
    "ernie4_5_vl_moe": _text(**_sections(22, 22, 20)),
    "gemma4": {"text_config": _GEMMA4, "vision_config": {"use_clipped_linears": True}},
    "gemma4_assistant": _text(hidden_size_per_layer_input=0, vocab_size_per_layer_input=0, num_hidden_layers=2),
    "gemma4_text": _GEMMA4 | _GEMMA4_EXPERTS | {"enable_moe_block": True},
    "glm46v": _GLM,
    "glm4v": _GLM,
    "glm4v_moe": _text(**_HEAD, **_GLM["text_config"]),
    "glm_ocr": _text(**_sections(8, 12, 12)),
    "glmga": _GLM,
    "granite4_vision": {"downsample_rate": "1/1", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 4, "moe_topk": 2},
    "hunyuan_vl": _text(**_HEAD, **_sections(16, 16, 16, 16)),
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "paddleocr_vl": _QWEN_VL,
    "qwen2_5_omni_thinker": _QWEN_VL | {"vision_start_token_id": 151652},
    "qwen2_5_vl": _QWEN_VL,
    "qwen2_vl": _QWEN_VL,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "qwen4_exp": _text(**_INDEXER),
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True},
    "step3p7": _text(sliding_window=512),
    "xmod": {"default_language": "en_XX"},
}

# After shrinking: sizes that must fit each other.
TINY = {
    "apertus1p5": {"image_token_offset": 352, "audio_token_offset": 368}
    | {"vision_config": {"codebook_size": 16}, "audio_config": {"codebook_size": 16}},
    "cohere_compass": _text(**_COMPASS),
    "cohere_compass_text": _COMPASS,
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    # With larger weights, stock's own gradients differ by 1e-4 between its two attention kernels.
    "gemma3n_text": {"initializer_range": 0.02},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "llama4": {"vision_config": {"intermediate_size": 256, "image_size": 56}},
    # As by default. Each load would zero a padding token's row, whatever the file holds.
    "youtu": {"pad_token_id": None},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 3]},
}
