"""A 4-bit layer computes with the weights that were stored, whatever its width and the CPU."""

import pytest
import torch

from trainwright.backend.core.modeling.quantization import patch_bitsandbytes_on_cpu

bnb = pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(32, 32), (5, 48), (8, 64), (8, 96), (7, 100), (3, 33), (4, 4304)], ids=str)
def test_each_weight_gets_the_scale_of_its_own_block(shape, dtype):
    rows, width = shape
    count = rows * width
    # Each block of 64 has a scale of its own, and holds only values that NF4 stores exactly.
    signs = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    weight = (signs * (1 + torch.arange(count) // 64 % 7)).reshape(shape).to(dtype)
    layer = bnb.nn.Linear4bit(width, rows, bias=False, compute_dtype=dtype, quant_type="nf4")
    layer.weight = bnb.nn.Params4bit(weight, compress_statistics=False, quant_type="nf4", module=layer)
    patch_bitsandbytes_on_cpu(layer.to("cpu"))

    inputs = torch.eye(rows, width, dtype=dtype, requires_grad=True)
    outputs = layer(inputs)
    outputs.backward(torch.eye(rows, dtype=dtype))
    assert torch.equal(outputs, inputs @ weight.T)
    assert torch.equal(inputs.grad, weight)
