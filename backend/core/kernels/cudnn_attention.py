"""cuDNN's attention, for runs whose rows are long and of one length, as when pretraining on long texts.

On Hopper it is much faster than torch's flash kernel. But a call takes only rows of one length, and it plans anew
for each shape, so it suits no other run.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from trainwright.backend.core.attention import RowLayout, Scores
from trainwright.backend.core.device import capability
from trainwright.backend.store.records import RunSpec

_LEAST_LENGTH, _LEAST_FILL = 1024, 0.98
_LENGTH_STEP = 128
_MOST_HEAD_SIZE = 128


def suits_cudnn(spec: RunSpec, device: torch.device) -> bool:
    """For the whole run, so that the kernel that asked / ran observes is that of every step."""
    asked, data = spec.config.compute, spec.data
    is_even = data.train_tokens >= _LEAST_FILL * data.train_rows * data.longest_row
    is_free = asked.attention == "auto" and not asked.deterministic
    return is_free and capability(device)[0] == 9 and data.longest_row >= _LEAST_LENGTH and is_even


def has_cudnn(query: Tensor, _key: Tensor, _value: Tensor, _layout: RowLayout, scores: Scores) -> bool:
    fits = query.shape[-1] % 8 == 0 and query.shape[-1] <= _MOST_HEAD_SIZE
    return fits and query.is_cuda and query.dtype != torch.float32 and scores.window is None


def cudnn_rows(query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, scores: Scores) -> Tensor:
    """One call for each run of rows that are equally long."""
    heads, runs = layout.whole_rows(query, key, value), [list(run) for _, run in groupby(layout.lengths)]
    if len(runs) == 1:
        return layout.computed(_equal_rows(heads, runs[0][0], scores.scale))
    parts = zip(*(each.split([sum(run) for run in runs]) for each in heads), strict=True)
    outputs = [_equal_rows(part, run[0], scores.scale) for part, run in zip(parts, runs, strict=True)]
    return layout.computed(torch.cat(outputs))


def _equal_rows(heads: Sequence[Tensor], length: int, scale: float) -> Tensor:
    """They are filled up to one of few lengths, with zeros that come after their tokens and so are never seen."""
    rows, filling = [each.unflatten(0, (-1, length)) for each in heads], -length % _LENGTH_STEP
    query, key, value = ((pad(each, (0, 0, 0, 0, 0, filling)) if filling else each).transpose(1, 2) for each in rows)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    # Cut after the transpose, so that the gradient has one layout. torch keeps a backward plan for the inputs' shapes,
    # with the strides of the first gradient that it met, and would misread any other without an error.
    return output.transpose(1, 2)[:, :length].flatten(0, 1)
