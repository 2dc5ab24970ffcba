"""The operations under the layers: one meaning each, lowered to the fastest form for the platform.

Arrays are channels-last. GPUs and TPUs get their vendors' kernels, and CPUs get forms that XLA runs well there.
"""

from jaxnet.ops.attending import attention
from jaxnet.ops.convolution import conv
from jaxnet.ops.elementwise import dropout
from jaxnet.ops.normalizing import batch_norm, layer_norm, moments
from jaxnet.ops.pooling import avg_pool, max_pool
from jaxnet.ops.products import dense, embed
from jaxnet.ops.recurrence import lstm

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "dense",
    "dropout",
    "embed",
    "layer_norm",
    "lstm",
    "max_pool",
    "moments",
]
