"""Readers for the files that people have, and data sets known by name. `load` opens them all."""

from jaxnet.datasets.encoding import Encoding
from jaxnet.datasets.loading import Data, load
from jaxnet.datasets.unlabelled import load_inputs

__all__ = ["Data", "Encoding", "load", "load_inputs"]
