"""Calling scikit-learn's metrics, which take the targets first, and labels or probabilities in place of logits."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxnet.errors import OutOfRange


def adapted(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of scikit-learn as one of `(outputs, targets)`, and any other function as it is."""
    defined = fn.func if isinstance(fn, partial) else fn
    module = getattr(defined, "__module__", None) or ""
    if not module.startswith("sklearn."):
        return fn
    # scikit-learn names the second argument for what it takes.
    takes = "quantities" if "regression" in module else [*inspect.signature(defined).parameters, "", ""][1]
    convert = _CONVERSIONS.get(takes)

    def call(outputs: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None = None) -> Any:
        if convert and outputs.dtype.kind not in "iub":
            if outputs.shape[:-1] == targets.shape:
                _check_labels(defined.__name__, targets, outputs.shape[-1])
                if sample_weight is not None:
                    sample_weight = sample_weight.repeat(targets[0].size)
                outputs, targets = outputs.reshape(-1, outputs.shape[-1]), targets.ravel()
            outputs = convert(outputs.astype(np.float64), targets)
        return fn(targets, outputs, **({} if sample_weight is None else {"sample_weight": sample_weight}))

    return call


def auc(logits: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None = None) -> float:
    from sklearn.metrics import roc_auc_score

    logits, targets = (x[:, 0] if x.shape[1:] == (1,) else x for x in (logits.astype(np.float64), targets))
    if logits.ndim == targets.ndim:
        _refuse_one_hot(targets)
    else:
        _check_labels("auc", targets, logits.shape[-1])
    if (scores := _scores(logits, targets)).ndim > targets.ndim:
        present = np.unique(targets).astype(int)
        scores, targets = scores[:, present], targets[:, None] == present
    return roc_auc_score(targets, scores, sample_weight=sample_weight)


def r2(outputs: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None = None) -> float:
    from sklearn.metrics import r2_score

    return r2_score(targets.astype(np.float64), outputs.astype(np.float64), sample_weight=sample_weight)


def _check_labels(name: str, labels: np.ndarray, classes: int) -> None:
    if (outside := labels[(labels < 0) | (labels >= classes)]).size:
        raise OutOfRange(
            f"The label {outside[0]} is out of range: {name} got logits of {classes} classes. To leave examples out, "
            "give them no weight in batches of (x, y, weights)."
        )


def _labels(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    if logits.ndim > targets.ndim:
        return logits.argmax(-1)
    _refuse_one_hot(targets)
    if not np.isin(targets, (0, 1)).all():
        raise OutOfRange("With one logit per target, the targets must be 0 or 1. For more classes, give a logit each.")
    return (logits > 0).astype(targets.dtype)


def _probabilities(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    if logits.ndim == targets.ndim:
        _refuse_one_hot(targets)
        return np.exp(-np.logaddexp(0, -logits))
    if (logits >= 0).all() and np.allclose(logits.sum(-1), 1, atol=1e-4):  # The model ends in a softmax.
        probabilities = logits / logits.sum(-1, keepdims=True)
    else:
        probabilities = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
    return probabilities[:, 1] if logits.shape[-1] == 2 else probabilities


def _scores(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    if logits.ndim == targets.ndim:
        return logits
    # Probabilities would round to ties at 1.
    return logits[:, 1] - logits[:, 0] if logits.shape[-1] == 2 else _probabilities(logits, targets)


def _refuse_one_hot(targets: np.ndarray) -> None:
    if targets.ndim > 1 and np.allclose(targets.sum(-1), 1):
        raise ValueError(
            "Each row of these targets sums to 1, so they may be one class or several labels per example. Give "
            "integer labels, or say which with a function: whole(lambda logits, y: f1_score(y, logits > 0, ...))."
        )


_CONVERSIONS = {"y_pred": _labels, "y2": _labels, "labels_pred": _labels, "y_proba": _probabilities, "y_score": _scores}
