"""Every operation that has kernels."""

from trainwright.backend.core.kernels.ops.attention import AttentionSite
from trainwright.backend.core.kernels.ops.cross_entropy import CrossEntropySite
from trainwright.backend.core.kernels.ops.divergence import DivergenceSite
from trainwright.backend.core.kernels.ops.embedding import EmbeddingSite
from trainwright.backend.core.kernels.ops.linear import LinearSite
from trainwright.backend.core.kernels.ops.mlp import MlpSite
from trainwright.backend.core.kernels.ops.norm import NormSite
from trainwright.backend.core.kernels.ops.rotary import RotarySite
from trainwright.backend.core.kernels.site import Site

OPERATIONS: tuple[type[Site], ...] = (
    EmbeddingSite,
    NormSite,
    LinearSite,
    RotarySite,
    AttentionSite,
    MlpSite,
    CrossEntropySite,
    DivergenceSite,
)
