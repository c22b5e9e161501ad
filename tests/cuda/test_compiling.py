"""The interpreter takes code that Triton's compiler refuses, so each kernel is also built for real GPUs."""

import json
import os
import subprocess
import sys
from itertools import product

import pytest

from support.on_cuda import needs_liger
from support.sweep import SWEEP

pytestmark = needs_liger

SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
"""The most that a block may take, by compute capability, from CUDA's programming guide."""
EVERY = [job for job in product(SHARED_BYTES, ("bf16", "fp16"), ("llama", "gemma2")) if job[:2] != (75, "bf16")]
JOBS = EVERY if SWEEP else [(90, "bf16", "llama"), (75, "fp16", "gemma2")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "support.compiling", json.dumps(JOBS)]
    output = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout
    return dict(zip(JOBS, json.loads(output.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_every_kernel_builds_at_the_widths_of_an_8b_model_and_fits_in_shared_memory(built, job):
    gating = "swiglu" if job[2] == "llama" else "geglu_tanh"
    for part in ("rms_norm_forward", "rms_norm_backward", "rope", f"{gating}_forward", f"{gating}_backward", "entropy"):
        assert any(part in name for name in built[job]), part
    assert max(built[job].values()) <= SHARED_BYTES[job[0]]
