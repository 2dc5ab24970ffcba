import json

import jaxnet as jn


def test_a_tokenizer_from_a_folder_encodes_and_decodes(tmp_path):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    described = {
        "version": "1.0",
        "added_tokens": [{"id": 4, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "<end>": 4}, "merges": ["a b"]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    tokenizer = jn.models.tokenizer(tmp_path)
    assert tokenizer.encode("ab ba<end>").tolist() == [3, 2, 1, 0, 4]
    assert tokenizer.decode([3, 2, 1, 0, 4]) == "ab ba<end>"
