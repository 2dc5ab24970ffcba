"""Prompts and answers as examples for a language model, with a loss that counts the answers only."""

import bisect
import warnings
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jaxnet.batches import Packed, Padded
from jaxnet.models.text.buckets import bucket, stacked
from jaxnet.models.text.chatting import template_of
from jaxnet.models.text.records import Records, placed_records
from jaxnet.models.text.tokenizing import Chat, Tokenizer, as_messages
from jaxnet.pipeline import Dataset


class _Example(NamedTuple):
    """The tokens that are read, the one after each, and whether that one is of the answer."""

    inputs: list[int]
    targets: list[int]
    counted: list[int]


def answers(
    records: Records,
    tokenize: Tokenizer,
    *,
    fields: tuple[str, str] = ("prompt", "answer"),
    max_length: int | None = None,
    pack: bool = False,
) -> Dataset:
    """Make examples `(x, y, weights)` that teach a language model to answer. Shuffle and batch them to train.

    `y` holds each next token, and `weights` is 1 where that belongs to the answer or is the stop token after it. The
    model's chat template is used if it has one. Otherwise the answer follows the prompt with nothing between them.

    Args:
        records: The path of a JSON Lines file, or dicts. A prompt is a text, or a list of messages as for `chat`.
            A record may instead be a whole chat, `{"messages": [...]}`, in which each reply of the assistant counts.
        tokenize: The model's tokenizer.
        fields: The names under which a record has its prompt and its answer.
        max_length: The most tokens in a row; by default the model's limit. Longer records are cut, with a warning.
        pack: Put several records in each row, as `nn.Packed`, where they do not see each other. Rows then have
            `max_length` tokens, or by default as many as they would have without packing.
    """
    limit, examples, too_long = tokenize.limit(max_length), [], []
    if not tokenize.stop:
        raise ValueError(f"{tokenize.name} has no token that ends a text, so it cannot learn where an answer ends.")
    for place, record in placed_records(records):
        try:
            is_chat = isinstance(record, Mapping) and "messages" in record and fields[1] not in record
            found = _turns(tokenize, record) if is_chat else [_example(tokenize, *_fields(record, fields))]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{place}: {error}") from error
        if limit and any(len(example.inputs) > limit for example in found):
            too_long.append(place)
            found = [_Example(*(part[:limit] for part in example)) for example in found]
        examples += [example for example in found if any(example.counted)]
    if not examples:
        raise ValueError(f"No answer begins within {limit} tokens. Raise max_length." if too_long else "No records.")
    if too_long:
        warnings.warn(
            f"{too_long[0]} is longer than {limit} tokens ({len(too_long)} in all). Such records lose their ends, and "
            "those whose prompts are that long are left out.",
            stacklevel=2,
        )

    lengths = [len(example.inputs) for example in examples]
    width = max_length if pack and max_length else bucket(max(lengths), limit)
    rows = _packed(lengths, width) if pack else [[number] for number in range(len(examples))]
    inputs, targets, counted = (
        [[*chain(*(part[n] for n in row))] for row in rows] for part in zip(*examples, strict=True)
    )
    segments = stacked([[at for at, n in enumerate(row, 1) for _ in range(lengths[n])] for row in rows], width)
    ids = stacked(inputs, width, tokenize.padding)
    x = Packed(ids, segments) if pack else Padded(ids, segments > 0)
    return Dataset.from_arrays((x, stacked(targets, width), stacked(counted, width, dtype=np.float32)))


def _fields(record: Any, fields: tuple[str, str]) -> tuple[Chat, str]:
    if not isinstance(record, Mapping):
        raise TypeError(f"expected one object with the fields {fields}, but got {record!r:.80}.")
    if missing := [name for name in fields if name not in record]:
        raise ValueError(f"there is no field {missing[0]!r}, only {list(record)}. Name the two to use with fields=.")
    prompt, answer = (record[name] for name in fields)
    for name, value, kinds in ((fields[0], prompt, (str, list)), (fields[1], answer, (str,))):
        if not isinstance(value, kinds):
            raise TypeError(f"{name!r} must be a text in quotes, but is {value!r:.80}.")
    return prompt, answer


def _turns(tokenize: Tokenizer, record: Mapping[str, Any]) -> list[_Example]:
    """Make an example of each reply. One that the next begins with, as under most templates, is merged into it."""
    messages, tools = record["messages"], record.get("tools")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise TypeError(f"'messages' must be a list of objects with a role and a content, but is {messages!r:.80}.")
    examples: list[_Example] = []
    for at, message in enumerate(messages):
        if (weight := message.get("weight")) not in (None, 0, 1):
            raise ValueError(f"a message's weight is 0 to leave it out of the loss, or 1, but not {weight!r}.")
        if not at or message.get("role") != "assistant" or weight == 0:
            continue
        new = _example(tokenize, messages[:at], message, tools)
        if examples and [part[: len(examples[-1].inputs)] for part in new[:2]] == [*examples[-1][:2]]:
            earlier = examples.pop().counted
            new.counted[: len(earlier)] = earlier
        examples.append(new)
    if not examples:
        raise ValueError("no reply with the role 'assistant' counts, so there is nothing to learn.")
    return examples


def _example(tokenize: Tokenizer, prompt: Chat, answer: Any, tools: Any = None) -> _Example:
    if isinstance(prompt, str) and template_of(tokenize.files) is None:
        before, whole, special = prompt, prompt + answer, True
    else:
        messages = [
            *as_messages(prompt),
            {"role": "assistant", "content": answer} if isinstance(answer, str) else answer,
        ]
        before = tokenize.chat_text(prompt, tools=tools)
        whole = tokenize.chat_text(messages, add_generation_prompt=False, tools=tools)
        special = False
        if not whole.startswith(before):
            raise ValueError(
                "the chat template begins a finished reply otherwise than a new one, so it cannot be used."
            )
    given, ids = (tokenize.encode(text, special=special).tolist() for text in (before, whole))
    if not given:
        raise ValueError("the prompt is empty, so the answer's first token would follow nothing.")
    # A token may span the seam. But a model that generates gets the prompt's own tokens, so those must stay.
    said = ids[len(given) :] if ids[: len(given)] == given else _continuation(tokenize, whole[len(before) :])
    stops = [at for at, token in enumerate(said) if token in tokenize.stop and (not special or at == len(said) - 1)]
    ids = given + (said[: stops[-1] + 1] if stops else [*said, tokenize.stop[0]])
    return _Example(ids[:-1], ids[1:], [at >= len(given) for at in range(1, len(ids))])


def _continuation(tokenize: Tokenizer, text: str) -> list[int]:
    """Encode a text that follows another, without the space that some tokenizers put before a first word."""
    start, both, alone = (tokenize.encode(each, special=False).tolist() for each in ("\n", "\n" + text, text))
    return both[len(start) :] if both[: len(start)] == start else alone


def _packed(lengths: list[int], width: int) -> list[list[int]]:
    """Put each example, the longest first, into the fullest row that has room for it."""
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        at = bisect.bisect_left(room, (lengths[number], 0))
        free, row = room.pop(at) if at < len(room) else (width, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(number)
        bisect.insort(room, (free - lengths[number], row))
    return rows
