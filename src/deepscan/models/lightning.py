"""A Lightning `Trainer` that logs nothing, writes no files and never resumes by itself."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Trainer

_LOGGER_NAMES = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch")


@contextmanager
def suppress_lightning_output() -> Iterator[None]:
    """Suppress Lightning's log messages and warnings inside the block. Exceptions propagate."""
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGER_NAMES)}
    try:
        for logger in previous_levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            yield
    finally:
        for logger, level in previous_levels.items():
            logger.setLevel(level)


@contextmanager
def create_quiet_trainer(device: torch.device, **options: Any) -> Iterator[Trainer]:
    """Yield a `Trainer` with no logger, checkpointing, progress bar or model summary.

    Args:
        device: The single device of this process.
        **options: Further arguments of `Trainer`.
    """
    # Under SLURM, Lightning loads any hpc_ckpt file in its root directory, so use an empty one.
    with suppress_lightning_output(), tempfile.TemporaryDirectory() as root_directory:
        yield Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            default_root_dir=root_directory,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
