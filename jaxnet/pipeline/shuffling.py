"""Random orders. Each is a function of its entropy alone, and a stream gets the same order as an index plan."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

type Entropy = tuple[int, ...]

# Past this length a stored permutation takes more memory than the tokens that it would shuffle.
_LONGEST_STORED = 2**22
_ROUNDS = 6
_DRAINING, _REPLACING, _CHOOSING, _SAMPLING = range(4)  # each purpose draws its own numbers from one entropy


def as_seed(seed: Any) -> int:
    """Check a seed. None stands for a fresh one, and a NumPy `Generator` is drawn from."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**63))
    if not isinstance(seed, (int, np.integer)) or seed < 0:
        raise ValueError(f"seed must be a whole number of at least 0, a NumPy Generator or None, but got {seed!r}.")
    return int(seed)


def permutation(length: int, buffer: int | None, entropy: Entropy) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from positions in the shuffled order to positions in the original one."""
    if buffer is not None and buffer < length:
        return _buffered_permutation(length, buffer, entropy).__getitem__
    if length <= _LONGEST_STORED:
        return _generator(entropy, _DRAINING).permutation(length).__getitem__
    return _computed_permutation(length, entropy)


def shuffled(elements: Iterable[Any], buffer: int | None, entropy: Entropy) -> Iterator[Any]:
    """Shuffle a stream: each new element pushes a random one out of the buffer, which is drained at the end."""
    held: list[Any] = []
    rng = _generator(entropy, _REPLACING)
    slots = itertools.chain.from_iterable(rng.integers(len(held), size=256).tolist() for _ in itertools.count())
    for element in elements:
        if buffer is None or len(held) < buffer:
            held.append(element)
        else:
            slot = next(slots)
            yield held[slot]
            held[slot] = element
    for slot in _generator(entropy, _DRAINING).permutation(len(held)).tolist():
        yield held[slot]


def choose(length: int, count: int, seed: int, labels: np.ndarray | None) -> np.ndarray:
    """Return a random mask with `count` places set, in which each label has its share to within one."""
    order = _generator((seed,), _CHOOSING).permutation(length)
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    mask = np.zeros(length, bool)
    mask[order[(2 * np.arange(count) + 1) * length // (2 * count)]] = True
    return mask


def uniform(positions: np.ndarray, entropy: Entropy) -> np.ndarray:
    """Return the numbers at these positions of one endless random sequence in [0, 1). This is SplitMix64."""
    bits = (positions.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    bits += _generator(entropy, _SAMPLING).integers(2**64, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * factor
    return ((bits ^ (bits >> 31)) >> 11) / 2**53


def _generator(entropy: Entropy, purpose: int) -> np.random.Generator:
    # Last comes the one number that may outgrow 64 bits, so that no two tuples give the same words.
    return np.random.default_rng(np.random.SeedSequence(entropy[0], spawn_key=(purpose, *entropy[1:])))


def _buffered_permutation(length: int, buffer: int, entropy: Entropy) -> np.ndarray:
    """`shuffled(range(length), ...)` without a loop: an element leaves when the next one is given its slot."""
    slots = np.concatenate([np.arange(buffer), _generator(entropy, _REPLACING).integers(buffer, size=length - buffer)])
    by_slot = np.argsort(slots.astype(np.min_scalar_type(buffer)), kind="stable")
    pushed_out = np.empty(length, np.intp)
    pushed_out[by_slot[1:]] = by_slot[:-1]
    left_over = by_slot[np.cumsum(np.bincount(slots)) - 1]
    return np.concatenate([pushed_out[buffer:], left_over[_generator(entropy, _DRAINING).permutation(buffer)]])


def _computed_permutation(length: int, entropy: Entropy) -> Callable[[np.ndarray], np.ndarray]:
    """A Feistel network over the next power of four, applied again to whatever lands past the end."""
    half = ((length - 1).bit_length() + 1) // 2
    keys = _generator(entropy, _DRAINING).integers(2**64, size=_ROUNDS, dtype=np.uint64)

    def permute(positions: np.ndarray) -> np.ndarray:
        left, right = np.divmod(positions.astype(np.uint64), 1 << half)
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (mixed >> (64 - half))
        result = (left << half) | right
        if (outside := result >= length).any():
            result[outside] = permute(result[outside])
        return result.astype(np.intp)

    return permute
