"""Operators that only CUDA has, by their formulas and with their rules."""

import warnings
from itertools import pairwise

import torch

from support.simulated_cuda.driver import gpu_generator, waits_put_back

_libraries = []


def _attention(query, key, value, bounds, longest, causal, scale, left):
    """Each row and its weights."""
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16), "flash attention takes 16 bits"
    assert torch.cuda.get_device_capability() >= (8, 0), "flash attention needs Ampere"
    assert all(each.is_cuda and each.stride(-1) == 1 for each in (query, key, value, bounds))
    assert bounds.dtype == torch.int32 and query.shape[2] % 8 == 0 and query.shape[2] <= 256
    assert query.shape[1] % key.shape[1] == 0 and causal
    with waits_put_back():
        ends = bounds.tolist()
    assert ends[0] == 0 and ends[-1] == len(query) and max(end - start for start, end in pairwise(ends)) <= longest
    weights = []
    for start, end in pairwise(ends):
        keys = key[start:end].float().repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        places = torch.arange(end - start, device=query.device)
        back = places[:, None] - places
        weights.append(scores.masked_fill((back < 0) | ((back > left) & (left >= 0)), -torch.inf).softmax(-1))
    return list(zip((slice(*each) for each in pairwise(ends)), weights, strict=True))


def _settings(query, causal, options):
    left, right = options["window_size_left"], options["window_size_right"]
    return causal or right == 0, options.get("scale") or query.shape[2] ** -0.5, left


def _flash_forward(query, key, value, bounds, _bounds, longest, _longest, dropout, causal, *_, **options):
    assert not dropout
    with torch.autocast("cuda", enabled=False):
        rows = _attention(query, key, value, bounds, longest, *_settings(query, causal, options))
        values = value.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
        output = torch.cat([torch.einsum("hqk,khd->qhd", weights, values[row]) for row, weights in rows])
    log_sums = query.new_zeros(query.shape[1], len(query), dtype=torch.float32)
    return output.to(query.dtype).contiguous(), log_sums, *(query.new_empty(0) for _ in range(3))


def _flash_backward(pull, query, key, value, _output, _sums, bounds, _b, longest, _l, _dropout, causal, *_, **options):
    causal, scale, left = _settings(query, causal, options)
    repeats, parts = query.shape[1] // key.shape[1], []
    keys, values = (each.float().repeat_interleave(repeats, 1) for each in (key, value))
    for row, weights in _attention(query, key, value, bounds, longest, causal, scale, left):
        of_weights = torch.einsum("qhd,khd->hqk", pull[row].float(), values[row])
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
        parts.append(
            (
                torch.einsum("hqk,khd->qhd", of_scores, keys[row]),
                torch.einsum("hqk,qhd->khd", of_scores, query[row].float()).unflatten(1, (-1, repeats)).sum(2),
                torch.einsum("hqk,qhd->khd", weights, pull[row].float()).unflatten(1, (-1, repeats)).sum(2),
            )
        )
    return tuple(torch.cat(each).to(query.dtype).contiguous() for each in zip(*parts, strict=True))


def _histogram(values, bins=100, min=0, max=0):
    """A CPU's takes no integers."""
    with waits_put_back():
        return torch.histc(values.cpu().float(), bins, min, max).to(values.device, values.dtype)


def _scaled_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    formula = torch.ops.aten._scaled_dot_product_attention_math
    return formula(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _widening(operator):
    """CUDA's softmax can take fp16 and give fp32."""

    def forward(values, dim, half_to_float):
        with waits_put_back():
            return operator(values.to("cpu", torch.float32 if half_to_float else None), dim, False).to(values.device)

    return forward


def _narrowing(operator):
    def backward(pull, output, dim, input_dtype):
        with waits_put_back():
            return operator(pull.cpu(), output.cpu(), dim, pull.dtype).to(pull.device, input_dtype)

    return backward


def _int8_matmul(left, right):
    """bitsandbytes' own stand-in goes through floats, which fp16 autocast would overflow."""
    return left.int() @ right.int().T


def _drawing(name):
    """A GPU has a generator of its own, so one seed gives it other values than a CPU."""

    def draw(tensor, *limits, generator=None):
        with waits_put_back():
            values = torch.empty_like(tensor, device="cpu")
            return tensor.copy_(getattr(values, name)(*limits, generator=generator or gpu_generator))

    return draw


def install():
    library, quantized = (torch.library.Library(name, "IMPL") for name in ("aten", "bitsandbytes"))
    quantized.impl("int8_linear_matmul", _int8_matmul, "CUDA")
    with warnings.catch_warnings(action="ignore"):
        library.impl("_flash_attention_forward", _flash_forward, "CUDA")
        library.impl("_flash_attention_backward", _flash_backward, "CUDA")
        for name in ("normal_", "uniform_"):
            library.impl(name, _drawing(name), "CUDA")
        library.impl("histc", _histogram, "CUDA")
        for name in ("_softmax", "_log_softmax"):
            library.impl(name, _widening(getattr(torch.ops.aten, name)), "CUDA")
            library.impl(f"{name}_backward_data", _narrowing(getattr(torch.ops.aten, f"{name}_backward_data")), "CUDA")
        # A CUDA build would ask the driver which of its kernels to take.
        for key in ("CUDA", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", _scaled_attention, key)
    _libraries.extend((library, quantized))
