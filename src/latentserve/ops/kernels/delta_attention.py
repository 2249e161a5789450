"""Delta attention's kernels, where its operations look for them."""

from latentserve.ops.kernels.delta_chunked import chunked_delta
from latentserve.ops.kernels.delta_recurrent import recurrent_delta

__all__ = ["chunked_delta", "recurrent_delta"]
