"""Prompts and answers in JSON Lines, as data for a language model."""

import json
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnet.datasets import Data, Encoding, splitting
from jaxnet.datasets.examples import listed
from jaxnet.datasets.files import suffix
from jaxnet.datasets.loading import TEXT_TEST_FRACTION
from jaxnet.datasets.opening import blaming, existing
from jaxnet.models import Tokenizer, answers
from jaxnet.models.text.records import placed_records


def load_answers(
    source: str,
    tokenize: Tokenizer,
    validation: float,
    target: str | None = None,
    drop: tuple[str, ...] = (),
    like: Encoding | None = None,
) -> Data:
    """Load records as `datasets.load` does a table. Each part's `arrays` are the tokens of its answers."""
    if suffix(path := existing(source)) not in (".jsonl", ".ndjson", ".json"):
        raise ValueError(f'A language model learns from a .jsonl file of {{"prompt": ..., "answer": ...}}, not {path}.')
    records = [record for _, record in placed_records(path)]
    with blaming(path):
        prompt, answer = (like.columns[0]["name"], str(like.target)) if like else _fields(records, target, drop)
        width = _rows(answers(path, tokenize, fields=(prompt, answer)))[1].shape[1]  # Its errors name the file's lines.
        checksum = f"{zlib.crc32(json.dumps([prompt, records], sort_keys=True).encode()):08x}"
        rows, notes = {"train": np.arange(0), "test": np.arange(len(records))}, list[str]()
        if like is None or like.checksum == checksum:
            groups = splitting.Groups(np.unique(_openings(records, prompt, answer), return_inverse=True)[1])
            rows = splitting.split(groups, None, {"test": TEXT_TEST_FRACTION, "validation": validation}, seed=0)
            counts = ", ".join(f"{len(chosen):,} {part}" for part, chosen in rows.items())
            notes.append(f"The records are {counts}. They are packed into rows of {width} tokens.")
        read = [(prompt, answer) if answer in record else ("messages", "tools") for record in records]
        if unread := {name for record, own in zip(records, read, strict=True) for name in record if name not in own}:
            notes.append(f"The model does not see the fields {listed(sorted(unread))}.")
    parts = {
        part: answers([records[at] for at in chosen], tokenize, fields=(prompt, answer), max_length=width, pack=True)
        for part, chosen in rows.items()
        if len(chosen)
    }
    arrays = {part: y[weights > 0] for part, examples in parts.items() for _, y, weights in [_rows(examples)]}
    encoding = Encoding("answers", (width,), "multiclass", target=answer, columns=[{"name": prompt}])
    train = parts.get("train", parts["test"].take(0))
    return Data(
        source, train, parts["test"], parts.get("validation"), arrays, replace(encoding, checksum=checksum), (*notes,)
    )


def _rows(examples: Any) -> Any:
    return next(iter(examples.batch(len(examples))))


def _openings(records: list[Any], prompt: str, answer: str) -> np.ndarray:
    """Return what each record asks. A chat that continues another holds its answer, and so counts as that one."""
    chats = [record[prompt] if answer in record else record["messages"][:-1] for record in records]
    chats = [chat if isinstance(chat, list) else [{"role": "user", "content": chat}] for chat in chats]
    starts = [[json.dumps(chat[:end], sort_keys=True) for end in range(1, len(chat) + 1)] or [""] for chat in chats]
    whole = {own[-1] for own in starts}
    return np.array([next(start for start in own if start in whole) for own in starts], object)


def _fields(records: list[Any], target: str | None, drop: tuple[str, ...]) -> tuple[str, str]:
    """Find the fields of the prompt and the answer. Where one is known, a lone other field is the other."""
    names = [name for name in (records[0] if records and isinstance(records[0], dict) else ()) if name not in drop]
    if not names or ("messages" in names and not target):
        return "prompt", "answer"
    others = [name for name in names if name != "prompt"]
    answer = target or (others[0] if "prompt" in names and len(others) == 1 else "answer")
    prompts = ["prompt"] if "prompt" in names else [name for name in names if name != answer]
    if answer not in names or len(prompts) != 1 or prompts == [answer]:
        raise ValueError(
            f"of the fields {listed(names)}, name the answer with --target, and --drop all others but the prompt."
        )
    return prompts[0], answer
