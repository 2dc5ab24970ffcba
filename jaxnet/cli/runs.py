"""A run's folder. It names no path inside or outside itself that it needs, so it can be moved."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxnet as jn
from jaxnet.checkpoints.atomic import remove_unfinished, write_atomically
from jaxnet.checkpoints.folder import lock
from jaxnet.cli.networks import build, example_input
from jaxnet.cli.recipes import FORMAT, Settings
from jaxnet.datasets import Data, Encoding
from jaxnet.datasets.tables.delimited import name_key
from jaxnet.tree import PyTree, pick

VALIDATION = 0.1
CONFIG, MODEL, METRICS, CHECKPOINTS = "config.json", "model.safetensors", "metrics.json", "checkpoints"
PRETRAINED = "pretrained"
_PICTURES = ("curves.png", "confusion.png", "mistakes.png")
_RESULTS = (CONFIG, METRICS, "*.safetensors", f"{CHECKPOINTS}/[!.]*", f"{PRETRAINED}/*", *_PICTURES)


@dataclass(frozen=True)
class TrainedModel:
    """A finished run, ready to use."""

    encoding: Encoding
    model: jn.nn.Layer
    params: PyTree
    buffers: PyTree
    tokenize: jn.models.Tokenizer | None = None

    @classmethod
    def open(cls, folder: Path) -> "TrainedModel":
        settings, encoding = _read_config(folder)
        if not (folder / MODEL).exists():
            raise FileNotFoundError(f"{folder} has no {MODEL} yet. To finish the run, repeat its jaxnet train command.")
        x = example_input(encoding)
        if settings.published:
            tuned, params = jn.models.pretrained(folder / PRETRAINED)
            if encoding.kind == "images":
                return cls(encoding, tuned, params, tuned.init_buffers(x))
            return cls(encoding, tuned, params, None, jn.models.tokenizer(folder / PRETRAINED))
        model = build(settings.model, encoding)
        like = jax.eval_shape(lambda: {"params": model.init(jax.random.key(0), x), "buffers": model.init_buffers(x)})
        return cls(encoding, model, **jn.load(folder / MODEL, like))

    def save(self, folder: Path, settings: Settings) -> None:
        """Write the weights. A published model also goes whole into a folder, with any adapters merged."""
        if settings.published:
            jn.models.save_pretrained(folder / PRETRAINED, *jn.nn.merge_lora(self.model, self.params), self.buffers)
        params = pick(self.params, "*/lora_*") if self.encoding.kind == "answers" else self.params
        jn.save(folder / MODEL, {"params": params, "buffers": self.buffers})


def config_of(data: Data, settings: Settings) -> dict[str, Any]:
    """Describe a run for `config.json`."""
    return {"format": settings.format, "data": data.name, **asdict(settings), "encoding": data.encoding.to_dict()}


def identity(settings: Settings, encoding: Encoding) -> dict[str, Any]:
    """Return what two commands must share to be one run, by the names that a refusal gives. Epochs may differ."""
    chosen = {name: value for name, value in asdict(settings).items() if name not in ("epochs", "format")}
    # Stored checkpoints hold this dict, so a flag that came after format 1 is listed only where it is set.
    chosen |= {"split_by": encoding.split_by} if encoding.split_by else {}
    flags = {f"--{name.replace('_', '-')}": value for name, value in chosen.items()}
    return {"--target": (encoding.target or "").casefold(), "--task": encoding.task, "data": encoding.checksum, **flags}


def model_in(folder: Path | None) -> str | None:
    """Name the model of the run that a folder holds."""
    return _read_config(folder)[0].model if folder and _has_begun(folder) else None


def _has_begun(folder: Path) -> bool:
    return (folder / CONFIG).exists() and _results(folder) != [Path(CONFIG)]


def older_run(
    folder: Path | None, source: str, reading: dict[str, Any], flags: dict[str, Any]
) -> tuple[Data, Settings] | None:
    """Return the data and settings to resume a run of an older format, whose defaults were not today's.

    The data is read as the run read it, and the run's own settings stand in for the `flags` that are None.
    """
    if folder is None or not _has_begun(folder):
        return None
    settings, encoding = _read_config(folder)
    if settings.format == FORMAT:
        return None
    theirs = {"target": encoding.target, "task": encoding.task, "size": encoding.shape[0], "header": True}
    for name, value in reading.items():
        if value not in (None, []) and name_key(str(value)) != name_key(str(theirs.get(name))):
            flag = f"--{name.replace('_', '-')}"
            raise FileExistsError(
                f"{folder} holds a different run: its {flag} differs. Use another --out, or delete it."
            )
    data = jn.datasets.load(source, like=encoding, validation=VALIDATION)
    if data.encoding.checksum != encoding.checksum:
        raise FileExistsError(f"{folder} holds a different run: its data is not this one's. Use another --out.")
    given = {name: value for name, value in flags.items() if value is not None}
    given |= {"model": flags["model"].lower()} if flags["model"] else {}
    given |= {"batch_size": min(flags["batch_size"], len(data.train))} if flags["batch_size"] else {}
    return data, replace(settings, **given)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a file of the run, whole or not at all."""
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False).encode(errors="replace") + b"\n")


def new_folder(data: Data, settings: Settings) -> Path:
    """Make a folder under `runs/` that no run has used, and agree on it with the other hosts."""
    names = Path(data.name).absolute().stem, Path(settings.model).name
    name = "-".join(re.sub(r"\W+", "-", each, flags=re.ASCII).strip("-")[:40] or "data" for each in names)
    number = 0
    if jax.process_index() == 0:
        for number in itertools.count(1):
            try:
                Path(f"runs/{name}-{number}").mkdir(parents=True)
                break
            except FileExistsError:
                if not Path("runs").is_dir():
                    raise
    if jax.process_count() > 1:
        number = int(multihost_utils.broadcast_one_to_all(np.int32(number)))
    return Path(f"runs/{name}-{number}")


@contextmanager
def claimed(folder: Path, data: Data, settings: Settings) -> Iterator[None]:
    """Hold a folder for this run, or refuse it untouched if it is another's. Only the first host holds and writes."""
    with ExitStack() as stack:
        _refuse_another_run(folder, data, settings)
        if jax.process_index() == 0:
            stack.enter_context(lock(folder, "Wait for it, or use another --out."))
            _refuse_another_run(folder, data, settings)  # one may have ended since the first look
            remove_unfinished(folder)
            if not (folder / MODEL).exists():
                write_json(folder / CONFIG, config_of(data, settings))
        yield


def _results(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for pattern in _RESULTS for path in folder.glob(pattern)]


def _refuse_another_run(folder: Path, data: Data, settings: Settings) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--out must name a folder, but {folder} is a file.")
    if not (found := _results(folder)):
        return
    if not (folder / CONFIG).exists():
        raise FileExistsError(f"{folder} holds {found[0]}, which is not from a run of this command. Use another --out.")
    theirs, ours = identity(*_read_config(folder)), identity(settings, data.encoding)
    differences = [
        "data is not this one's" if name == "data" else f"{name} is {theirs.get(name)}, not {ours.get(name)}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if differences and found != [Path(CONFIG)]:  # a run that failed before it saved anything has nothing to lose
        raise FileExistsError(
            f"{folder} holds a different run: its {'; its '.join(differences)}. Use another --out, or delete it."
        )
    if Path(MODEL) in found and not any(CHECKPOINTS in path.parts for path in found):
        raise FileExistsError(f"{folder} holds a finished run but no checkpoints to go on from. Use another --out.")


def _read_config(folder: Path) -> tuple[Settings, Encoding]:
    path = folder / CONFIG
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} is no run folder: it has no {CONFIG}. Give a folder that jaxnet train wrote."
        )
    try:
        config = json.loads(path.read_bytes())
        if config["format"] <= FORMAT:
            settings = Settings(**{name: config[name] for name in Settings.__dataclass_fields__})
            return settings, Encoding.from_dict(config["encoding"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not from jaxnet train ({error!r}). Use another folder.") from error
    raise ValueError(f"{path} is in format {config['format']}, from a newer jaxnet. Upgrade jaxnet.")
