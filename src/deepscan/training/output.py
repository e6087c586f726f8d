"""The output directory of a run: a checkpoint while it trains, then the model and its record."""

import json
import logging
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import deepscan
from deepscan.errors import ModelError, OutputError
from deepscan.models.config import ModelConfig, save_model
from deepscan.models.registry import CONFIG_FILENAME, WEIGHTS_FILENAME
from deepscan.models.weights import read_checkpoint
from deepscan.settings.training import TrainSettings
from deepscan.system.files import check_file_unlocked, write_atomically
from deepscan.training.validation import Metrics, TrainingVerdict

logger = logging.getLogger(__name__)

CHECKPOINT_FILENAME = "checkpoint.ckpt"
RECORD_FILENAME = "training.json"
_OVERWRITE_HINT = "--overwrite (in Python, overwrite=True)"


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`. It is path-like, so it can be passed as `model` or `crop_model`.

    A detector's metrics are `precision`, `recall`, `f1`, `count_bias`, `average_precision` and the
    `score_thresh` that they were measured at, and `label_accuracy` if there are several classes.
    `f1` and `count_bias` also have `_low` and `_high` bounds. A classifier's metrics are `accuracy`
    and `balanced_accuracy`, which is the mean of each class's accuracy.

    Attributes:
        path: The model directory.
        history: The metrics of each validation, as a dict that includes its `step`. Step 0 is the
            model that was fine-tuned. The list is empty if there were no validation labels.
        verdict: How the model compares with the one that was fine-tuned, or `None` if they could
            not be compared. Its `word` is "better", "worse", "about the same" or "too few labels to
            tell", and its `change` states the difference.
    """

    path: Path
    history: list[Metrics]
    verdict: TrainingVerdict | None = None

    @property
    def before(self) -> Metrics | None:
        """The metrics of the starting model, or `None` if it was not scored on the same labels."""
        if self.history and self.history[0]["step"] == 0:
            return self.history[0]
        return None

    @property
    def after(self) -> Metrics | None:
        """The metrics of the saved model, or `None` if there were no validation labels."""
        return self.history[-1] if self.history else None

    def __fspath__(self) -> str:
        return os.fspath(self.path)


@dataclass(frozen=True)
class OutputDirectory:
    """The directory that a run saves to. Only the four files that a run writes are ever replaced.

    Attributes:
        path: The directory, which need not exist yet.
        overwrite: Whether a model, or a checkpoint that cannot be resumed, may be replaced.
    """

    path: Path
    overwrite: bool

    @property
    def checkpoint_path(self) -> Path:
        """The Lightning checkpoint of an unfinished run."""
        return self.path / CHECKPOINT_FILENAME

    def check_writable(self) -> None:
        """Check, before any training, that the model can be saved.

        Raises:
            OutputError: `path` is a file, it holds a model and `overwrite` is false, or another
                program has locked one of the model's files.
        """
        if self.path.exists() and not self.path.is_dir():
            raise OutputError(f"{self.path} is a file. Name a directory for the model.")
        filenames = (WEIGHTS_FILENAME, CONFIG_FILENAME, RECORD_FILENAME)
        existing = [name for name in filenames if (self.path / name).exists()]
        if existing and not self.overwrite:
            raise OutputError(
                f"{self.path} already holds {existing[0]}. Name another directory, or pass "
                f"{_OVERWRITE_HINT}."
            )
        for name in existing:
            check_file_unlocked(self.path / name)

    def can_resume(self, fingerprint: str) -> bool:
        """Return whether the directory holds an intact checkpoint with this plan `fingerprint`.

        Raises:
            OutputError: The checkpoint is damaged or from another job, and `overwrite` is false.
        """
        if not self.checkpoint_path.exists():
            return False
        saved_fingerprint = self._read_checkpoint_fingerprint()
        if saved_fingerprint is None:
            if not self.overwrite:
                raise OutputError(
                    f"{self.checkpoint_path} is damaged, so its run cannot be continued. Restore "
                    f"the file from a copy, or pass {_OVERWRITE_HINT} to start again."
                )
            logger.warning("%s is damaged. Starting again.", self.checkpoint_path)
            return False
        if saved_fingerprint != fingerprint and not self.overwrite:
            raise OutputError(
                f"{self.path} holds an unfinished run with other labels, weights or settings. "
                "Repeat its command to continue it (with --model crowns-v1, if that was the "
                f"default when it began), or pass {_OVERWRITE_HINT} to start again."
            )
        return saved_fingerprint == fingerprint

    def _read_checkpoint_fingerprint(self) -> str | None:
        """Return the fingerprint in the checkpoint, or `None` if the file is damaged."""
        try:
            with zipfile.ZipFile(self.checkpoint_path) as archive:
                if archive.testzip():  # torch reads the archive without verifying its checksums.
                    return None
            _, metadata = read_checkpoint(self.checkpoint_path)
        except zipfile.BadZipFile, ModelError, EOFError, ValueError, RuntimeError, zlib.error:
            return None
        return str(metadata.get("fingerprint"))

    def save_result(
        self,
        config: ModelConfig,
        weights: Mapping[str, Tensor],
        settings: TrainSettings,
        history: list[Metrics],
        verdict: TrainingVerdict | None,
    ) -> None:
        """Write the model and `training.json`, with null for NaN, and delete the checkpoint."""
        save_model(self.path, config, weights)
        record = {
            "versions": {"deepscan": deepscan.__version__, "torch": torch.__version__},
            "settings": dict(settings),
            "verdict": {"word": verdict.word, "change": verdict.change} if verdict else None,
            "history": [
                {name: None if math.isnan(value) else value for name, value in metrics.items()}
                for metrics in history
            ],
        }
        text = json.dumps(record, indent=2, default=_serialize_setting)
        with write_atomically(self.path / RECORD_FILENAME) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8")
        self.checkpoint_path.unlink(missing_ok=True)

    def read_result(self) -> TrainResult:
        """Read the result of the finished run from `training.json`."""
        record = json.loads((self.path / RECORD_FILENAME).read_bytes())
        history = [
            {name: math.nan if value is None else value for name, value in metrics.items()}
            for metrics in record["history"]
        ]
        verdict = None
        if stored_verdict := record.get("verdict"):
            verdict = TrainingVerdict(word=stored_verdict["word"], change=stored_verdict["change"])
        return TrainResult(self.path, history, verdict)


def _serialize_setting(value: object) -> str:
    """Return a path as a string, and any other value that JSON cannot hold as its type name."""
    return os.fspath(value) if isinstance(value, os.PathLike) else f"<{type(value).__name__}>"
