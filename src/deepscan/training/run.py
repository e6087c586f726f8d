"""A training run from start to end: check the output, plan, fit and report."""

import logging
from contextlib import nullcontext
from pathlib import Path

from deepscan.evaluation.intervals import TOO_FEW_LABELS
from deepscan.models.devices import (
    limit_threads_per_rank,
    list_available_devices,
    select_local_device,
)
from deepscan.settings.base import LabelsLike, PathLike
from deepscan.settings.prediction import PredictSettings
from deepscan.settings.training import TrainSettings
from deepscan.system.cluster import Shard
from deepscan.system.locks import acquire_lock
from deepscan.training.loop import fit_rank, launch_ddp
from deepscan.training.output import OutputDirectory, TrainResult
from deepscan.training.plan import TrainingPlan, plan_training

logger = logging.getLogger(__name__)

_ADVICE_BY_VERDICT = {
    "worse": " Keep the model that you started from, or try more labels or a lower lr.",
    TOO_FEW_LABELS: " To choose between the two models, score both on more plots.",
}


def run_training(
    labels: LabelsLike, output: PathLike, overwrite: bool, settings: TrainSettings, shard: Shard
) -> TrainResult:
    """Run one process of a training job.

    Args:
        labels: As in `train`.
        output: As in `train`.
        overwrite: As in `train`.
        settings: The validated settings.
        shard: This process's rank under a launcher such as `srun`. Without a launcher, the process
            starts a rank for each of `settings.devices` itself.

    Returns:
        The result. On any rank but 0, it has only its `path`.
    """
    output_directory = OutputDirectory(Path(output).expanduser(), overwrite)
    output_directory.check_writable()
    device_settings = PredictSettings(accelerator=settings.accelerator, devices=settings.devices)
    if shard.local_topology:
        devices = [select_local_device(device_settings, shard.local_topology[0])]
    else:
        devices = list_available_devices(device_settings)
    limit_threads_per_rank(shard)
    plan = plan_training(labels, settings, max(shard.count, len(devices)))

    is_rank_zero = shard.index == 0
    lock_path = output_directory.path / ".lock"
    locked_message = f"Another run is training into {output_directory.path}."
    with acquire_lock(lock_path, locked_message) if is_rank_zero else nullcontext():
        resume = output_directory.can_resume(plan.fingerprint)
        if is_rank_zero:
            _log_plan(plan)
        if len(devices) > 1:
            launch_ddp(plan, output_directory, resume, devices)
        else:
            fit_rank(plan, output_directory, resume, devices[0], shard)
    if not is_rank_zero:
        return TrainResult(output_directory.path, [])
    result = output_directory.read_result()
    _log_result(result)
    return result


def _log_plan(plan: TrainingPlan) -> None:
    config, dataset = plan.learner.config, plan.dataset
    logger.info(
        "Training a %s%s for %s steps on %s objects in %s image(s). Classes: %s.",
        f"detector of {config.kind}" if config.kind else "crop classifier",
        f" at {config.gsd:g} m a pixel" if config.gsd else "",
        f"{plan.settings.max_steps:,}",
        f"{len(dataset.object_indices):,}",
        f"{len(dataset.rasters):,}",
        ", ".join(config.label_dict),
    )
    if plan.validation is None:
        logger.info("Neither validation nor holdout is set, so the model will not be scored.")


def _log_result(result: TrainResult) -> None:
    if verdict := result.verdict:
        logger.log(
            logging.INFO if verdict.word == "better" else logging.WARNING,
            "Fine-tuning changed the validation %s: %s.%s",
            verdict.change,
            verdict.word,
            _ADVICE_BY_VERDICT.get(verdict.word, ""),
        )
    logger.info("Wrote the model to %s.", result.path)
