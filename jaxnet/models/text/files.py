"""The files that a model publishes for its text, and the settings in them."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jaxnet.errors import import_extra
from jaxnet.models.hub import Source, find_optional, is_folder, settings_in

_VOCABULARIES = (("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"))
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_OF_THE_MODEL = ("config.json", "generation_config.json")


@dataclass(frozen=True, eq=False)
class Files:
    """The content of each file, by its name."""

    source: str
    contents: dict[str, bytes]

    @staticmethod
    def fetch(source: Source) -> "Files":
        """Read one vocabulary, and whichever settings there are, from the hub or a folder."""
        for names in _VOCABULARIES:
            if len(vocabulary := _read(source, names)) == len(names):
                return Files(str(source), vocabulary | _read(source, _SETTINGS + _OF_THE_MODEL))
        raise FileNotFoundError(
            f"{source} is not a folder or a model that holds tokenizer.json, vocab.txt, or vocab.json and merges.txt. "
            "If it has only a SentencePiece model, load its tokenizer in transformers and save that."
        )

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files, and remove another tokenizer's, which would be read along with them."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in sum(_VOCABULARIES, _SETTINGS):
            if name in self.contents:
                (folder / name).unlink(missing_ok=True)  # It may be a link into the hub's cache.
                (folder / name).write_bytes(self.contents[name])
            elif name == "tokenizer.json" or name in _SETTINGS or "tokenizer.json" not in self.contents:
                (folder / name).unlink(missing_ok=True)

    def text(self, name: str) -> str:
        try:
            return self.contents[name].decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{name} of {self.source} is not UTF-8 text ({error.reason}).") from error

    def json(self, name: str) -> dict[str, Any]:
        """Return a file's JSON object, which is empty if there is no such file."""
        return settings_in(self.contents.get(name, b"{}"), f"{name} of {self.source}")

    @cached_property
    def model(self) -> dict[str, Any]:
        return self.json("config.json")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """`tokenizer_config.json`, with the special tokens that older models keep in a file of their own."""
        settings = self.json("tokenizer_config.json")
        return settings if "added_tokens_decoder" in settings else settings | self.json("special_tokens_map.json")


def _read(source: Source, names: tuple[str, ...]) -> dict[str, bytes]:
    hub = None if is_folder(source) else import_extra("huggingface_hub", "pretrained")
    if hub and hub.is_offline_mode() and any(map(partial(_is_cached, hub, source), sum(_VOCABULARIES, ()))):
        names = tuple(name for name in names if _is_cached(hub, source, name))  # They were all fetched together.
    return {name: path.read_bytes() for name in names if (path := find_optional(source, name))}


def _is_cached(hub: Any, source: Source, name: str) -> bool:
    return isinstance(hub.try_to_load_from_cache(source, name), str)
