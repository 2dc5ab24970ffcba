"""Free text as features: TF-IDF over the pieces of its words, which needs no download and no particular language."""

import re
from typing import Any

import numpy as np

_MOST_TERMS, _MOST_VALUES = 4096, 2**28
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\s\d]{2,}\S*")  # some scripts put no spaces between words


def is_prose(values: list[str]) -> bool:
    """Tell sentences and titles from codes and names, by the number of their words."""
    sample = values[:: len(values) // 200 + 1]
    return sum(len(_WORD.findall(value)) for value in sample) >= 2.5 * len(sample)


def fit_terms(texts: np.ndarray, rows_in_all: int) -> dict[str, Any]:
    """Choose the pieces that the most texts hold, and weigh each by its rarity."""
    counter = _counter(binary=True)
    counts = np.asarray(counter.fit_transform(texts[:: len(texts) // 20_000 + 1]).mean(axis=0)).ravel()
    # A stable sort, so that every machine chooses the same terms.
    kept = np.argsort(-counts, kind="stable")[: min(_MOST_TERMS, _MOST_VALUES // rows_in_all)]
    return {
        "terms": counter.get_feature_names_out()[kept].tolist(),
        "weights": (1 - np.log(counts[kept])).round(3).tolist(),
    }


def encode_terms(texts: np.ndarray, terms: list[str], weights: list[float]) -> np.ndarray:
    """Give each text a row of length 1, or of zeros if it has none of the terms."""
    features = _counter(binary=True, vocabulary=terms, dtype=np.float32).transform(texts).toarray()
    features *= np.float32(weights)
    features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)
    return features


def _counter(**options: Any) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer  # slow to import

    return CountVectorizer(analyzer="char_wb", ngram_range=(3, 4), **options)
