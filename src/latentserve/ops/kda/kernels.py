"""Delta attention's kernels, where its operations look for them."""

from latentserve.ops.kda.chunk import kda_chunk
from latentserve.ops.kda.recurrent import kda_recurrent

__all__ = ["kda_chunk", "kda_recurrent"]
