"""Running Lightning's predict loop on this machine, in one process or in one for each device."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from deepscan.geo.geometry import Array
from deepscan.geo.grid import WindowSpan, count_windows, shard_spans
from deepscan.models.devices import validate_device
from deepscan.models.lightning import create_quiet_trainer
from deepscan.prediction.checkpoint import CheckpointStore, WindowResults
from deepscan.prediction.datasets import create_dataset
from deepscan.prediction.inference import PredictionModule
from deepscan.prediction.plan import Plan
from deepscan.prediction.summary import ProgressReporter
from deepscan.system.files import create_scratch_directory
from deepscan.system.launcher import launch_ranks
from deepscan.system.signals import handle_stop_signals, raise_if_interrupted

logger = logging.getLogger(__name__)

#: A checkpoint is written after this interval, or when the unsaved results reach this size.
CHECKPOINT_INTERVAL_SECONDS = 20.0
_MAX_UNSAVED_BYTES = 16 * 2**20

#: The counters of one rank. They are a NumPy record, so that a subprocess can map them to a file.
_COUNTERS_DTYPE = np.dtype(
    [("window_count", np.int64), ("reading_seconds", float), ("model_seconds", float)]
)


class CheckpointCallback(Callback):
    """Saves the results of the predict loop periodically, at its end, and on an exception.

    Args:
        checkpoints: Where to save them.
        counters: An array of one `_COUNTERS_DTYPE` record, which is updated in place.
        on_progress: Called after each batch with the number of finished windows.
    """

    def __init__(
        self,
        checkpoints: CheckpointStore,
        counters: Array | None = None,
        on_progress: Callable[[int], object] = lambda _: None,
    ) -> None:
        self.checkpoints = checkpoints
        self.counters = np.zeros(1, _COUNTERS_DTYPE) if counters is None else counters
        self._on_progress = on_progress
        self._unsaved_results: list[WindowResults] = []
        self._unsaved_bytes = 0
        self._last_save_time = self._timer_start = time.monotonic()

    @property
    def window_count(self) -> int:
        """The number of windows that this rank has finished."""
        return self.counters["window_count"].item()

    def on_predict_start(self, *_: object) -> None:
        self._reset_timer()

    def on_predict_batch_start(self, *_: object, **__: object) -> None:
        self.counters["reading_seconds"] += self._reset_timer()

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: list[WindowResults],
        *_: object,
        **__: object,
    ) -> None:
        self._unsaved_results += outputs
        self.counters["window_count"] += sum(len(result.windows) for result in outputs)
        self.counters["model_seconds"] += self._reset_timer()
        self._unsaved_bytes += sum(result.estimate_bytes() for result in outputs)
        is_due = time.monotonic() - self._last_save_time >= CHECKPOINT_INTERVAL_SECONDS
        if is_due or self._unsaved_bytes >= _MAX_UNSAVED_BYTES:
            self.flush_results()
            self._reset_timer()
        self._on_progress(self.window_count)
        raise_if_interrupted()

    def on_predict_end(self, *_: object) -> None:
        self.flush_results()

    def on_exception(self, *_: object) -> None:
        try:
            self.flush_results()
        except OSError as error:  # It must not mask the exception that ended the run.
            logger.debug("The last windows could not be saved: %s", error)

    def flush_results(self) -> None:
        """Write the unsaved results as a checkpoint."""
        if self._unsaved_results:
            self.checkpoints.write(self._unsaved_results)
        self._unsaved_results = []
        self._unsaved_bytes = 0
        self._last_save_time = time.monotonic()

    def _reset_timer(self) -> float:
        """Restart the timer, and return the seconds since its previous start."""
        previous_start, self._timer_start = self._timer_start, time.monotonic()
        return self._timer_start - previous_start


def predict_spans(
    plan: Plan,
    spans: list[WindowSpan],
    checkpoints: CheckpointStore,
    devices: Sequence[torch.device],
) -> dict[str, float]:
    """Read, predict and checkpoint `spans`, with one rank for each of `devices`.

    Returns:
        The mean seconds that a rank spent in the stages `reading` and `model`.
    """
    create_dataset(plan, spans)  # Raise any SettingsError before a rank starts.
    counters = np.zeros(len(devices), _COUNTERS_DTYPE)
    with ProgressReporter(count_windows(spans), plan.settings.progress) as progress:
        if len(devices) == 1:
            callback = CheckpointCallback(checkpoints, counters, progress.update)
            _run_predict_loop(plan, spans, callback, devices[0])
        else:
            # Inside the run directory, so that a killed run leaves no files elsewhere.
            with create_scratch_directory(checkpoints.directory) as directory:
                # Only the ranks memory-map this file, because Windows cannot delete a mapped file.
                counters_path = directory / "counters.npy"
                np.save(counters_path, counters)

                def report_progress() -> None:
                    progress.update(int(np.load(counters_path)["window_count"].sum()))

                target = partial(_run_rank, plan, spans, checkpoints, devices, counters_path)
                launch_ranks(target, len(devices), directory, on_poll=report_progress)
                counters = np.load(counters_path)
    return {
        "reading": counters["reading_seconds"].mean(),
        "model": counters["model_seconds"].mean(),
    }


def _run_predict_loop(
    plan: Plan, spans: list[WindowSpan], callback: CheckpointCallback, device: torch.device
) -> None:
    # Freeing a block this large raises glibc's dynamic mmap threshold, as it does in any program.
    # Activations then stay on the heap, instead of being faulted in again for every window.
    np.empty(31 * 2**20, np.uint8)
    device = validate_device(device, allow_cpu_fallback=plan.settings.accelerator == "auto")
    module = PredictionModule(create_dataset(plan, spans))
    with create_quiet_trainer(
        device, plugins=[LightningEnvironment()], callbacks=[callback]
    ) as trainer:
        trainer.predict(module, return_predictions=False)


def _run_rank(
    plan: Plan,
    spans: list[WindowSpan],
    checkpoints: CheckpointStore,
    devices: Sequence[torch.device],
    counters_path: Path,
    rank: int,
) -> None:
    """Predict one rank's shard of `spans`, in its subprocess."""
    with handle_stop_signals():
        rank_spans = shard_spans(spans, rank, len(devices))
        counters = np.load(counters_path, mmap_mode="r+")[rank : rank + 1]
        callback = CheckpointCallback(checkpoints, counters)
        _run_predict_loop(plan, rank_spans, callback, devices[rank])
