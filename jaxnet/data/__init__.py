"""The input pipeline: lazy data sets of NumPy arrays, with tf.data's method names."""

from jaxnet.data.dataset import Dataset, iterate_batches
from jaxnet.data.sources import Source

__all__ = ["Dataset", "Source", "iterate_batches"]
