"""Readers for the files that people have, and data sets known by name. `load` opens them all."""

from jaxnet.datasets.encoding import Encoding as Encoding
from jaxnet.datasets.loading import Data as Data
from jaxnet.datasets.loading import load as load
from jaxnet.datasets.unlabelled import load_inputs as load_inputs
