"""The public `train` function. It imports torch only after the settings are validated."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from deepscan.settings.base import LabelsLike, PathLike, add_settings_signature
from deepscan.settings.training import TrainSettings
from deepscan.system.cluster import Shard

if TYPE_CHECKING:
    from deepscan.training.output import TrainResult


@add_settings_signature(TrainSettings)
def train(
    labels: LabelsLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    **settings: Any,
) -> TrainResult:
    """Train a detector or a crop classifier, and save it as a model directory.

    By default, a detector is fine-tuned from the bundled model, which needs no download. If the run
    is stopped, the same call resumes it from its last checkpoint.

    Args:
        labels: Anything that `read_annotations` takes, a directory with a subdirectory of images
            for each class, or a directory that holds either kind as `train` and `valid`.
        output: The directory to write `model.safetensors`, `config.json` and `training.json` to.
            Pass it later as `model` or `crop_model`. Other files in it are left unchanged.
        overwrite: Replace a model in `output`, or a checkpoint that is damaged or from another job.

    Returns:
        The model's `path`, and its validation metrics `before` and `after` training.

    Raises:
        SettingsError: A setting is not valid, or does not suit the labels or the model.
        InputError: The labels cannot be read, hold no object, or overlap the validation labels.
        ModelError: The starting model or backbone cannot be loaded or trained.
        OutputError: `output` holds a model or another job's checkpoint and `overwrite` is false,
            or another run is writing to it.
        RunError: The loss is no longer finite, or one of several ranks failed.
        RunInterrupted: The process received SIGTERM. A checkpoint is saved first.
    """
    train_settings = TrainSettings.parse(settings)
    from deepscan.training.run import run_training

    return run_training(labels, output, overwrite, train_settings, Shard())
