"""Every operation that has kernels."""

from trainwright.backend.core.kernels.attention import AttentionSite
from trainwright.backend.core.kernels.cross_entropy import CrossEntropySite
from trainwright.backend.core.kernels.embedding import EmbeddingSite
from trainwright.backend.core.kernels.linear import LinearSite
from trainwright.backend.core.kernels.mlp import MlpSite
from trainwright.backend.core.kernels.norm import NormSite
from trainwright.backend.core.kernels.rotary import RotarySite
from trainwright.backend.core.kernels.site import Site

OPERATIONS: tuple[type[Site], ...] = (
    EmbeddingSite,
    NormSite,
    LinearSite,
    RotarySite,
    AttentionSite,
    MlpSite,
    CrossEntropySite,
)
