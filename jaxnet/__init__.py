"""A functional training framework for JAX. Each name is imported on first use, which keeps `import jaxnet` instant."""

__lazy_modules__ = [
    "jaxnet", "jaxnet.checkpoints.exporting", "jaxnet.checkpoints.folder", "jaxnet.checkpoints.storage",
    "jaxnet.datasets.readers.idx", "jaxnet.devices.hosts", "jaxnet.dtypes", "jaxnet.engine.state",
    "jaxnet.engine.stops", "jaxnet.landscapes", "jaxnet.nn.summary", "jaxnet.pipeline", "jaxnet.plot.terminal",
    "jaxnet.reports.averages", "jaxnet.reports.history", "jaxnet.reports.logs", "jaxnet.training.ema",
    "jaxnet.training.evaluation", "jaxnet.training.fitting", "jaxnet.training.objective", "jaxnet.training.step",
    "jaxnet.engine.weights", "jaxnet.targets", "jaxnet.training.calibrating", "jaxnet.training.predicting",
    "jaxnet.training.supervision", "jaxnet.training.augmenting", "jaxnet.nn.activations",
    "jaxnet.training.sweeps.results", "jaxnet.training.sweeps.sweeping", "jaxnet.training.norms",
    "jaxnet.training.profiling", "jaxnet.devices.sharding", "jaxnet.models.splitting", "jaxnet.engine.memory",
]  # fmt: skip

from jaxnet import datasets, errors, landscapes, losses, metrics, models, nn, ops, plot, tree
from jaxnet.checkpoints.exporting import export
from jaxnet.checkpoints.folder import Checkpoints
from jaxnet.checkpoints.storage import consolidate, load, restore, save
from jaxnet.datasets.readers.idx import load_idx
from jaxnet.devices.hosts import join_hosts
from jaxnet.devices.sharding import shard
from jaxnet.dtypes import as_features, as_labels, preprocess
from jaxnet.engine.memory import OutOfMemory
from jaxnet.engine.state import TrainState
from jaxnet.engine.stops import Diverged, Interrupted
from jaxnet.engine.weights import Weights
from jaxnet.landscapes import check_gradients
from jaxnet.models.splitting import init_sharded
from jaxnet.nn.activations import activations
from jaxnet.nn.summary import summary
from jaxnet.pipeline import Dataset, iterate_batches
from jaxnet.plot.terminal import ascii_image
from jaxnet.reports.averages import Mean
from jaxnet.reports.history import EarlyStopping, History
from jaxnet.reports.logs import jsonl_logger, tensorboard_logger
from jaxnet.targets import Weighted
from jaxnet.training.augmenting import augmented
from jaxnet.training.calibrating import averaged_weights, measure_statistics
from jaxnet.training.ema import ema_params, with_ema
from jaxnet.training.evaluation import evaluate
from jaxnet.training.fitting import fit, loop
from jaxnet.training.norms import with_norms
from jaxnet.training.objective import Objective
from jaxnet.training.predicting import predict
from jaxnet.training.profiling import profile
from jaxnet.training.step import make_step
from jaxnet.training.supervision import supervised
from jaxnet.training.sweeps.results import Runs, SweepRun
from jaxnet.training.sweeps.sweeping import sweep

__all__ = [
    "Checkpoints", "Dataset", "Diverged", "EarlyStopping", "History", "Interrupted", "Mean", "Objective",
    "OutOfMemory", "Runs", "SweepRun", "TrainState",
    "Weighted", "Weights", "activations", "as_features", "as_labels", "ascii_image", "augmented", "averaged_weights",
    "check_gradients", "consolidate", "datasets", "ema_params", "errors", "evaluate", "export", "fit", "init_sharded",
    "iterate_batches", "join_hosts",
    "jsonl_logger", "landscapes", "load", "load_idx", "loop", "losses", "make_step", "measure_statistics", "metrics",
    "models", "nn", "ops", "plot", "predict", "preprocess", "profile", "restore", "save", "shard",
    "summary", "supervised", "sweep",
    "tensorboard_logger", "tree", "with_ema", "with_norms",
]  # fmt: skip
