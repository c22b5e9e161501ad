"""Tiny models in the forms in which quantized ones are published, each beside a plain twin with the same values.

The twins are dequantized here, a block or a byte at a time, with none of the product's code.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def scheme(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    form = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    return form | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def in_fp8(block, suffix):
    """A `block` of None rows or columns spans them all."""

    def quantize(name, weight):
        if not name.endswith("proj.weight") or weight.ndim != 2:
            return None
        height, width = (step or size for step, size in zip(block, weight.shape, strict=True))
        stored, plain, scales = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight), []
        for top in range(0, weight.shape[0], height):
            scales.append([])
            for left in range(0, weight.shape[1], width):
                part = slice(top, top + height), slice(left, left + width)
                # Unlike scales, so that a value which gets its neighbour's is far off.
                scale = weight[part].abs().max() / 448 * 2 ** ((top // height + left // width) % 3)
                stored[part] = (weight[part] / scale).to(stored.dtype)
                plain[part] = stored[part].float() * scale
                scales[-1].append(scale)
        scales = torch.tensor(scales)
        return {name: stored, name + suffix: scales.flatten() if block == (None, None) else scales}, plain

    return quantize


def drawn_in_fp4(shape):
    """Packed bytes, their scales, and the values that these stand for."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, shape, generator=generator)
    powers = torch.randint(-8, -5, (*shape[:-1], shape[-1] // 32), generator=generator)
    values = torch.tensor(FP4)[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** powers.repeat_interleave(32, -1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), (powers + 127).to(torch.uint8), values


def in_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    packed, scales, values = drawn_in_fp4(weight.mT.shape)
    return {f"{name}_blocks": packed.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, values.mT.contiguous()


def in_fp8_and_fp4(name, weight):
    if not name.endswith("up_proj.weight"):
        return in_fp8((16, 16), "_scale_inv")(name, weight)
    packed, scales, values = drawn_in_fp4(weight.shape)
    return {name: packed.view(torch.int8), name.replace(".weight", ".scale"): scales.view(torch.float8_e8m0fnu)}, values


FORMS = {
    "fp8": ({"quant_method": "fp8", "weight_block_size": [16, 16]}, in_fp8((16, 16), "_scale_inv")),
    # 64 rows are then two blocks, of 48 and 16, which the number of scales would pass off as 32 and 32.
    "partial blocks": ({"quant_method": "fp8", "weight_block_size": [48, 48]}, in_fp8((48, 48), "_scale_inv")),
    "partly fp4": ({"quant_method": "fp8", "weight_block_size": [16, 16]}, in_fp8_and_fp4),
    "by channel": (scheme(strategy="channel"), in_fp8((1, None), "_scale")),
    "by tensor": (scheme(strategy="tensor"), in_fp8((None, None), "_scale")),
    "by block": (scheme(strategy="block", block_structure=[16, 32]), in_fp8((16, 32), "_scale")),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, in_fp8((1, None), "_scale")),
    "mxfp4": ({"quant_method": "mxfp4"}, in_mxfp4),
}


def declare(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def publish(folder, form):
    """Quantises a plain model's folder in place, and returns that of its twin."""
    settings, quantize = FORMS[form]
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    stored, plain = {}, load_file(twin / "model.safetensors")
    for name, weight in plain.items():
        parts, plain[name] = quantize(name, weight) or ({name: weight}, weight)
        stored |= parts
    assert len(stored) > len(plain)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    declare(folder, settings)
    return twin


def from_4bit(weight):
    state, packed = weight.quant_state, weight.data.flatten().long()
    codes = torch.stack([packed >> 4, packed & 15], dim=1).view(-1, state.blocksize)
    return (state.code[codes] * state.absmax[:, None]).view(state.shape)


def publish_packed(folder, bits):
    """By transformers and bitsandbytes themselves, as such models are."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    # Not the product's own settings, so that quantizing anew could not pass for using what is stored.
    settings = BitsAndBytesConfig(**{f"load_in_{bits}": True}, bnb_4bit_quant_type="fp4", llm_int8_threshold=0.0)
    model = AutoModelForCausalLM.from_pretrained(twin, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    # On a CPU with AVX-512, bitsandbytes' own kernel gives rows that are narrower than a block the wrong scales.
    unpacked = {name: from_4bit(each) for name, each in model.named_parameters() if hasattr(each, "quant_state")}
    plain = {name: each.clone() for name, each in model.dequantize(torch.float32).state_dict().items()} | unpacked
    names, stored = load_file(twin / "model.safetensors"), load_file(folder / "model.safetensors")
    for name in (name for name in names if "proj" not in name):  # Published models keep the rest in bf16.
        stored[name], plain[name] = stored[name].bfloat16(), plain[name].bfloat16().float()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file({name: plain[name] for name in names}, twin / "model.safetensors", {"format": "pt"})
    return twin
