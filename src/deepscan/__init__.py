"""Run a model over aerial and satellite rasters of any size and get map-ready results."""

from importlib import import_module
from typing import TYPE_CHECKING

from deepscan.errors import DeepscanError, PartialResultError
from deepscan.system.process import disable_garbage_collection

#: The module of each public name. It is imported on first use, so that `import deepscan` and
#: `deepscan --help` do not import torch.
_LAZY_EXPORTS = {
    "predict_tile": "prediction.pipeline",
    "predict_to_file": "prediction.pipeline",
    "inspect": "prediction.inspection",
    "list_models": "models.registry",
    "load_model": "models.loading",
    "plot": "plotting.api",
    "summarize": "summary.summarize",
    "sample": "sampling.draw",
    "read_annotations": "annotations.reader",
    "evaluate": "evaluation.api",
    "train": "training.api",
    "merge_windows": "mosaic.api",
    "PredictionModule": "prediction.inference",
    "PartWriter": "prediction.pipeline",
}
__all__ = ["DeepscanError", "PartialResultError", *_LAZY_EXPORTS]

if TYPE_CHECKING:
    from deepscan.annotations.reader import read_annotations as read_annotations
    from deepscan.evaluation.api import evaluate as evaluate
    from deepscan.models.loading import load_model as load_model
    from deepscan.models.registry import list_models as list_models
    from deepscan.mosaic.api import merge_windows as merge_windows
    from deepscan.plotting.api import plot as plot
    from deepscan.prediction.inference import PredictionModule as PredictionModule
    from deepscan.prediction.inspection import inspect as inspect
    from deepscan.prediction.pipeline import PartWriter as PartWriter
    from deepscan.prediction.pipeline import predict_tile as predict_tile
    from deepscan.prediction.pipeline import predict_to_file as predict_to_file
    from deepscan.sampling.draw import sample as sample
    from deepscan.summary.summarize import summarize as summarize
    from deepscan.training.api import train as train

    __version__: str


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("deepscan")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'deepscan' has no attribute {name!r}")
    with disable_garbage_collection():
        globals()[name] = getattr(import_module(f"deepscan.{_LAZY_EXPORTS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
