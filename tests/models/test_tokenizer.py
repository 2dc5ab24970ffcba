"""Tokenizers, chat templates and answers, on vocabularies so small that the ids can be worked out by eye."""

import gzip
import json

import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet import nn

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "##b", "A", "cafe"]
BYTES = {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "<end>": 4, "Ċ": 5, "<user>": 6, "<assistant>": 7, "<system>": 8}
TEMPLATE = """\
{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools here") }}{% endif %}
<{{ message.role }}>{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
RECORDS = [{"prompt": "a", "answer": "b b"}, {"prompt": "b a b", "answer": "a"}, {"prompt": "ab", "answer": ""}]


def folder_with(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def bert(folder, config=None, **settings):
    config = {"model_type": "bert", "max_position_embeddings": 100} | (config or {})
    files = {"vocab.txt": "\n".join(WORDS) + "\n", "config.json": config, "tokenizer_config.json": settings}
    return jn.models.tokenizer(folder_with(folder, files))


def gpt(folder, **settings):
    roles = ["<user>", "<assistant>", "<system>"]
    settings |= dict.fromkeys(["eos_token", "bos_token", "unk_token"], "<end>") | {"additional_special_tokens": roles}
    files = {"vocab.json": BYTES, "merges.txt": "#version: 0.2\na b\n", "tokenizer_config.json": settings}
    return jn.models.tokenizer(folder_with(folder, files | {"config.json": {"model_type": "gpt2"}}))


def real(values, mask):
    return [row[kept].tolist() for row, kept in zip(values, mask, strict=True)]


def test_a_tokenizer_from_a_folder_encodes_and_decodes(tmp_path):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
    described = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},  # MiniLM was saved with both
        "padding": padding,
        "added_tokens": [{"id": 4, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "<end>": 4}, "merges": ["a b"]},
    }
    tokenizer = jn.models.tokenizer(folder_with(tmp_path, {"tokenizer.json": described}))
    assert tokenizer.encode("ab ba<end>").tolist() == [3, 2, 1, 0, 4]
    assert tokenizer.decode([3, 2, 1, 0, 4]) == "ab ba<end>"
    assert tokenizer.decode([3, 4], special=False) == tokenizer.decode(3) == "ab"
    with pytest.raises(ValueError, match="row by row"):
        tokenizer.decode([[3, 4]])
    assert real(*tokenizer(["ab ba", "", "a"])) == [[3, 2, 1, 0], [], [0]]


def test_a_bare_vocabulary_follows_its_settings(tmp_path):
    texts = ["A ab c", "Café [MASK]"]
    assert real(*bert(tmp_path)(texts)) == [[2, 5, 5, 7, 1, 3], [2, 9, 4, 3]]
    assert real(*bert(tmp_path, do_lower_case=False)(texts)) == [[2, 8, 5, 7, 1, 3], [2, 1, 4, 3]]
    assert gpt(tmp_path / "gpt", add_prefix_space=True).encode("ab").tolist() == [2, 3]
    with pytest.raises(ValueError, match="says that the vocabulary is of BERT's"):
        bert(tmp_path, {"model_type": "mpnet"})


def test_pairs_have_types_only_for_a_model_that_reads_them(tmp_path):
    pairs = [("a", "b b"), ["a a a a a", "b b"]]
    values, mask = bert(tmp_path)(pairs, max_length=7)
    assert real(values["ids"], mask) == [[2, 5, 3, 6, 6, 3], [2, 5, 5, 3, 6, 6, 3]]
    assert real(values["types"], mask) == [[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 1, 1]]
    np.testing.assert_array_equal(
        bert(tmp_path, {"model_type": "distilbert"})(pairs, max_length=7).values, values["ids"]
    )


def test_texts_are_cut_and_padded_to_a_few_lengths(tmp_path):
    tokenize = bert(tmp_path)
    assert {tokenize(["a", "a " * n]).mask.shape[1] for n in range(200)} == {16, 32, 64, 100}
    assert real(*tokenize(["a b a b"], max_length=4)) == [[2, 5, 6, 3]]
    assert len(tokenize.encode("a " * 200)) == 202
    assert real(*bert(tmp_path, model_max_length=4, truncation_side="left")(["a a b b"])) == [[2, 6, 6, 3]]
    assert bert(tmp_path, {"model_type": "roberta"}, tokenizer_class="BertTokenizer").limit() == 98


def test_a_tokenized_data_set_is_an_index_plan_whose_batches_can_be_trimmed(tmp_path):
    lengths = np.array([70, *range(1, 20)])
    x = bert(tmp_path)(np.array(["a " * n for n in lengths]))
    batches = jn.Dataset.from_arrays((x, lengths)).shuffle(seed=0).batch(2)
    assert batches.source is not None
    for x, y in batches.map(lambda x, y: (jn.models.trim(x), y)):
        assert real(*x) == [[2, *[5] * n, 3] for n in y]
        assert x.values.shape[1] == next(width for width in (16, 32, 100) if width >= max(y) + 2)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", float("nan")], {}, "Item 1 is neither a text nor a pair"),
        (["a", ("a", "b")], {}, "one is a text and one a pair"),
        ({"a": ["b"]}, {}, "Pass one column"),
        (["a\ud83d"], {}, "half a character"),
        (["a"], {"max_length": 101}, "at most 100 tokens"),
        ([("a", "b")], {"max_length": 3}, "no room for text"),
    ],
)
def test_unclear_input_is_refused(tmp_path, texts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bert(tmp_path)(texts, **options)


def test_a_saved_tokenizer_replaces_another(tmp_path):
    bert(tmp_path / "out")
    gpt(tmp_path / "gpt", tokenizer_class="GPT2Tokenizer", chat_template=TEMPLATE).save(tmp_path / "out")
    assert jn.models.tokenizer(tmp_path / "out").chat("ab").tolist() == [6, 3, 4, 5, 7]


def test_a_file_that_is_out_of_reach_is_not_taken_for_absent(tmp_path, monkeypatch):
    import huggingface_hub.errors

    bert(tmp_path, do_lower_case=False)

    def download(name, filename, **_):
        if filename == "tokenizer_config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("no network")
        if not (tmp_path / filename).exists():
            raise absent.__new__(absent)
        return tmp_path / filename

    absent = huggingface_hub.errors.RemoteEntryNotFoundError
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(OSError, match="tokenizer_config.json could not be fetched"):
        jn.models.tokenizer("some/model")


def test_a_chat_template(tmp_path):
    tokenize, system = gpt(tmp_path, chat_template=TEMPLATE), {"role": "system", "content": "b"}
    assert tokenize.chat_text("a") == "<user>a<end>\n<assistant>"
    assert tokenize.chat([system], add_generation_prompt=False).tolist() == [8, 1, 4, 5]
    with pytest.raises(ValueError, match="no tools here"):
        tokenize.chat([{"role": "tool", "content": "a"}])
    with pytest.raises(ValueError, match='needs its "content"'):
        tokenize.chat([{"role": "user", "text": "a"}])
    with pytest.raises(TypeError, match="takes no continue_final_message"):
        tokenize.chat("a", continue_final_message=True)
    with pytest.raises(TypeError, match="each tool as its schema"):
        tokenize.chat("a", tools=[len])
    with pytest.raises(ValueError, match="has no chat template"):
        gpt(tmp_path).chat("a")
    folder_with(tmp_path, {"chat_template.jinja": "{{ tools | tojson }}"})
    assert gpt(tmp_path, chat_template=TEMPLATE).chat_text("a", tools={"b": "<é>", "a": 1}) == '{"b": "<é>", "a": 1}'


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__name__ }}", "{{ messages.append(1) }}", "{{ ('{0.__class__.a}' | attr('format'))(1) }}"],
)
def test_a_template_stays_in_its_sandbox(tmp_path, template):
    with pytest.raises(ValueError, match="unsafe"):
        gpt(tmp_path, chat_template=template).chat("a")


def test_only_the_answer_and_its_end_count(tmp_path):
    x, y, weights = next(iter(jn.models.answers(RECORDS, gpt(tmp_path, chat_template=TEMPLATE)).batch(3)))
    assert real(*x) == [[6, 0, 4, 5, 7, 1, 2, 1], [6, 1, 2, 0, 2, 1, 4, 5, 7, 0], [6, 3, 4, 5, 7]]
    assert real(y, weights > 0) == [[1, 2, 1, 4], [0, 4], [4]]
    assert [np.flatnonzero(row).tolist() for row in weights] == [[4, 5, 6, 7], [8, 9], [4]]

    x, y, weights = next(iter(jn.models.answers(RECORDS, gpt(tmp_path)).batch(1)))
    assert real(*x) == [[0, 1, 2, 1]]  # not the token "ab", which the prompt "a" alone would never end in
    assert real(y, weights > 0) == [[1, 2, 1, 4]]

    x, _, _ = next(iter(jn.models.answers(RECORDS, gpt(tmp_path, add_prefix_space=True)).batch(1)))
    assert real(*x) == [[2, 0, 1, 2, 1]]  # a space before the prompt, and none before the answer


def test_each_reply_in_a_whole_chat_counts(tmp_path):
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abba", strict=True)]
    x, y, weights = next(iter(jn.models.answers([{"messages": chat}], gpt(tmp_path, chat_template=TEMPLATE)).batch(9)))
    assert real(*x) == [[6, 0, 4, 5, 7, 1, 4, 5, 6, 1, 4, 5, 7, 0]]
    assert (real(y, weights > 0), np.flatnonzero(weights).tolist()) == ([[1, 4, 0, 4]], [4, 5, 12, 13])
    chat[1]["weight"] = 0
    _, _, weights = next(iter(jn.models.answers([{"messages": chat}], gpt(tmp_path, chat_template=TEMPLATE)).batch(9)))
    assert np.flatnonzero(weights).tolist() == [12, 13]
    with pytest.raises(ValueError, match=r"Record 0: .*nothing to learn"):
        jn.models.answers([{"messages": chat[:1]}], gpt(tmp_path, chat_template=TEMPLATE))


@pytest.mark.slow
def test_packed_records_give_the_loss_that_they_give_alone(tmp_path):
    tokenize = gpt(tmp_path, chat_template=TEMPLATE)
    model = nn.Sequential(nn.Embed(9, 4), nn.PositionEmbed(16), nn.MultiHeadAttention(1, causal=True), nn.Dense(9))
    params = model.init(jax.random.key(0), np.zeros((1, 16), int))
    losses = []
    for text, said in (("<user>a<end>\n<assistant>b b<end>", 4), ("<user>b a b<end>\n<assistant>a<end>", 2)):
        ids = tokenize.encode(text)
        losses += list(jn.losses.cross_entropy(jax.jit(model.apply)(params, ids[None, :-1])[0], ids[1:])[-said:])
    for pack, rows in ((False, 2), (True, 1)):
        examples = jn.models.answers(RECORDS[:2], tokenize, pack=pack, max_length=18)
        assert len(examples) == rows
        scores = jn.evaluate(jn.supervised(model, jn.losses.cross_entropy), params, examples.batch(2))
        assert scores["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_packing_keeps_every_record_whole(tmp_path):
    records = [{"prompt": "b", "answer": "a" * n} for n in range(16)]
    (ids, segments), _, _ = next(iter(jn.models.answers(records, gpt(tmp_path), pack=True).batch(99)))
    found = [row[owners == n].tolist() for row, owners in zip(ids, segments, strict=True) for n in set(owners) - {0}]
    assert sorted(found) == [[1, *[0] * n] for n in range(16)]
    assert len(ids) == 9  # 136 tokens in rows of 16


def test_long_records_are_cut_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Record 0 is longer than 3 tokens .2 in all"):
        _, y, weights = next(iter(jn.models.answers(RECORDS, gpt(tmp_path), max_length=3).batch(3)))
    assert real(y, weights > 0) == [[1, 2, 1], [4]]


LINES = "\n".join(map(json.dumps, RECORDS))


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n \r\n").encode() + b"\n\n",
        LINES.replace("\n", "\r").encode(),
        LINES.replace("\n", "\n\ufeff").replace("{", '{"note": "\u2028", ').encode(),
        gzip.compress(LINES.encode(), mtime=0),
    ],
    ids=["byte-order mark", "blank lines", "old line ends", "joined files", "gzip"],
)
def test_json_lines_as_people_save_them(tmp_path, content, same):
    tokenize = gpt(tmp_path)
    (tmp_path / "records").write_bytes(content)
    same(list(jn.models.answers(tmp_path / "records", tokenize)), list(jn.models.answers(RECORDS, tokenize)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "answer": "b"', "is not JSON"),
        (b'{"prompt": "caf\xe9", "answer": "b"}', "is not UTF-8"),
        (b'{"prompt": "a", "completion": "b"}', "no field 'answer', only .*completion"),
        (b'{"prompt": "a", "answer": null}', "'answer' must be a text"),
        (b'{"prompt": "a", "answer": "a", "answer": "b"}', "'answer' twice"),
        (b'{"prompt": "", "answer": "b"}', "prompt is empty"),
        (b'["a", "b"]', "expected one object"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "records").write_bytes(LINES.encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"Line 5 of .*records.*{message}"):
        jn.models.answers(tmp_path / "records", gpt(tmp_path))
