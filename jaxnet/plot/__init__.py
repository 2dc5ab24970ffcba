"""Pictures of plain values: arrays, dicts of lists and functions.

Each function returns a Matplotlib figure. A notebook shows it, and `figure.savefig(path)` saves it. The figures are
not registered with pyplot, so they need no display and no closing.
"""

from .classifiers import confusion as confusion
from .classifiers import images as images
from .classifiers import mistakes as mistakes
from .plane import decision_regions as decision_regions
from .plane import landscape as landscape
from .progress import curves as curves
