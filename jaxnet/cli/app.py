"""The commands and their flags. Their work is imported lazily, which keeps `--help` instant."""

__lazy_modules__ = ["jaxnet.cli"]

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from jaxnet.cli import choosing, hardware, inspection, prediction, scoring, training

app = typer.Typer(
    help="Train neural networks with JAX.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

DataArgument = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="digits, mnist, fashion-mnist, kmnist, cifar10 or tinyshakespeare; a table, an .npz or .txt file; or a "
        "folder of IDX files or of images with one sub-folder per class.",
    ),
]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder that `jaxnet train` wrote.")]
Target = Annotated[str | None, Option(metavar="COLUMN", help="The column of a table to predict.")]
TaskOption = Annotated[
    Literal["multiclass", "binary", "regression"] | None, Option(help="By default, what the targets suggest.")
]
Drop = Annotated[list[str] | None, Option(metavar="COLUMN", help="A column not to learn from; may be repeated.")]
SplitBy = Annotated[
    str | None, Option(metavar="COLUMN", help="Hold out the latest rows by a column of dates, or whole groups.")
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a table has a row of names. Without one, columns count from 1."),
]
Size = Annotated[int | None, Option(min=1, help="The side to which a folder's images are resized.")]
Device = Annotated[Literal["cpu", "gpu", "tpu"] | None, Option(help="By default the best kind that JAX sees.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds everything random but the choice of held-out rows.")]


@app.command()
def train(
    source: DataArgument = "digits",
    model: Annotated[
        str | None,
        Option(
            help="ensemble, mlp, linear, cnn, lenet, resnet, resnet18, resnet50, gpt or lstm; or a pretrained model, "
            "as OWNER/NAME on the Hugging Face hub or as a folder. By default by the data."
        ),
    ] = None,
    epochs: Annotated[int | None, Option(min=1, help="By default, more for a small data set.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Examples per step, over all devices.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak of a rate that warms up and then decays.")] = None,
    optimizer: Annotated[Literal["adamw", "adam", "sgd", "rmsprop"], Option(help="sgd has momentum.")] = "adamw",
    seed: Seed = 0,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The run's folder, resumed if it exists; by default a new one in runs/."),
    ] = None,
    target: Target = None,
    task: TaskOption = None,
    drop: Drop = None,
    split_by: SplitBy = None,
    header: Header = None,
    size: Size = None,
    precision: Annotated[Literal["float32", "bfloat16"], Option(help="The dtype to compute in.")] = "float32",
    save_every: Annotated[float | None, Option(min=0, metavar="SECONDS", help="The time between checkpoints.")] = None,
    device: Device = None,
    fsdp: Annotated[
        bool, Option("--fsdp", help="Split the weights and the optimiser's state over the devices.")
    ] = False,
    coordinator: Annotated[str | None, Option(metavar="HOST:PORT", help="Where process 0 listens.")] = None,
    processes: Annotated[int | None, Option(min=1, help="The number of processes on all hosts.")] = None,
    process_id: Annotated[int | None, Option(min=0, help="This process's number, from 0.")] = None,
    distributed: Annotated[bool, Option("--distributed", help="Have JAX detect Slurm, Open MPI or a TPU pod.")] = False,
) -> None:
    """Train a model, test it, and keep it in a run folder."""
    devices = hardware.start(device, hardware.Cluster(distributed, coordinator, processes, process_id))
    reading: dict[str, Any] = {"target": target, "task": task, "size": size}
    reading |= {"drop": drop or [], "split_by": split_by, "header": header}
    flags: dict[str, Any] = {"model": model, "epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    flags |= {"optimizer": optimizer, "seed": seed, "precision": precision}
    data, settings = choosing.choose(source, out, reading, flags)
    training.train(data, settings, out, devices, fsdp=fsdp, save_every=save_every)


@app.command()
def evaluate(run: RunFolder, source: DataArgument, device: Device = None) -> None:
    """Score a run's model on the test part of some data, or on all of it if it is new and has none."""
    scoring.evaluate(run, source, hardware.start(device))


@app.command()
def predict(
    run: RunFolder,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Images or folders of them, tables, or arrays.")],
    ids: Annotated[
        list[str] | None, Option("--id", metavar="COLUMN", help="A column to copy to the output; may be repeated.")
    ] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    device: Device = None,
) -> None:
    """Print a run's predictions as CSV, after repeating its preprocessing."""
    prediction.predict(run, files, ids or [], probabilities, hardware.start(device))


@app.command()
def sample(
    run: RunFolder,
    prompt: Annotated[str, Option(help="The text to continue or to answer.")] = "",
    length: Annotated[int, Option(min=1, max=1_000_000, help="The most characters or tokens to write.")] = 500,
    temperature: Annotated[float, Option(min=0, help="Lower is safer; 0 always takes the likeliest.")] = 0.8,
    top_k: Annotated[int | None, Option(min=1, help="Choose among only so many of the likeliest.")] = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Write text with a run that was trained on text."""
    hardware.start(device)
    print(prediction.sample(run, prompt, length, temperature, top_k, seed))


@app.command()
def inspect(
    source: DataArgument = "digits",
    target: Target = None,
    task: TaskOption = None,
    drop: Drop = None,
    split_by: SplitBy = None,
    header: Header = None,
    size: Size = None,
) -> None:
    """Show the shapes, dtypes and class counts of some data, and a sample."""
    print(
        *inspection.overview(source, target, header, task=task, drop=drop or [], split_by=split_by, size=size), sep="\n"
    )


@app.command()
def devices() -> None:
    """List the devices that JAX sees."""
    print(*hardware.listing(), sep="\n")
