"""Progress reporting during a run, and the summary of its counts and timings."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from tqdm import tqdm

from deepscan.errors import PartialResultError, RasterError
from deepscan.io.vector import CLASS_MAP_SUFFIXES
from deepscan.system.signals import raise_if_interrupted

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30
_LOG_FORMAT = "{n}/{total} windows ({percentage:.0f}%), {elapsed} elapsed, {remaining} remaining"
_MAX_LISTED_FAILURES = 10


@dataclass
class RunSummary:
    """The counts and timings of a prediction run.

    Attributes:
        outputs: The files written. Empty on a rank that finished before the others.
        detections: The number of rows in the result.
        images: The number of images that were predicted.
        windows: The number of windows in the whole job.
        windows_skipped: The number of those that were unreadable or entirely nodata.
        windows_run: The number that this call ran. Earlier calls or other ranks ran the rest.
        hectares: The area that this call covered, or 0 if the resolution is unknown.
        seconds: The wall-clock time of each stage, and the `total`. `reading` is the time that the
            model waited for pixels.
        failures: The error message for each image that could not be predicted.
        already_done: Whether the output already existed, from the same inputs, model and settings.
    """

    outputs: list[Path] = field(default_factory=list)
    detections: int = 0
    images: int = 0
    windows: int = 0
    windows_skipped: int = 0
    windows_run: int = 0
    hectares: float = 0.0
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("reading", "model", "merging", "writing"), 0.0)
    )
    failures: dict[str, str] = field(default_factory=dict)
    already_done: bool = False

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the block's duration to `seconds[stage]`. Only `total` includes nested stages."""
        start_time, recorded_seconds = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start_time
            if stage != "total":
                elapsed -= sum(self.seconds.values()) - recorded_seconds
            self.seconds[stage] = self.seconds.get(stage, 0) + elapsed

    def measure_iterator[T](self, stage: str, items: Iterator[T]) -> Iterator[T]:
        """Yield `items`, none of which may be `None`, adding their production time to `stage`."""
        while True:
            with self.measure_stage(stage):
                item = next(items, None)
            if item is None:
                return
            raise_if_interrupted()
            yield item

    def raise_on_failures(self, result: object) -> None:
        """Raise if any image failed.

        Raises:
            RasterError: Every image failed.
            PartialResultError: Some images failed. It carries `result`, for the others.
        """
        if not self.failures:
            return
        messages = list(dict.fromkeys(self.failures.values()))
        if not self.images:
            raise RasterError(messages[0])
        lines = [
            f"{len(self.failures)} of {self.images + len(self.failures)} images failed; the "
            "others' results are kept.",
            *messages[:_MAX_LISTED_FAILURES],
        ]
        if len(messages) > _MAX_LISTED_FAILURES:
            lines.append(f"and {len(messages) - _MAX_LISTED_FAILURES} more")
        raise PartialResultError("\n  ".join(lines), result, self.failures)

    def __str__(self) -> str:
        total = self.seconds.get("total", 0)
        throughput = f", {self.hectares / total:.3g} ha/s" if self.hectares and total else ""
        stages = ", ".join(
            f"{stage} {seconds:.1f} s"
            for stage, seconds in self.seconds.items()
            if stage != "total"
        )
        is_class_map = any(path.suffix.lower() in CLASS_MAP_SUFFIXES for path in self.outputs)
        prefix = "" if is_class_map else f"{self.detections:,} detections in "
        return (
            f"{prefix}{self.images:,} image(s): {self.windows:,} windows, "
            f"{self.windows_skipped:,} skipped, {self.windows_run:,} run now, "
            f"in {total:.1f} s{throughput} ({stages})."
        )


class ProgressReporter:
    """Shows a progress bar in a terminal or notebook, and otherwise logs a line periodically."""

    def __init__(self, window_count: int, enabled: bool) -> None:
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        shows_bar = enabled and is_interactive
        self._bar = tqdm(total=window_count, unit="window", disable=not shows_bar, leave=False)
        self._should_log = enabled and not is_interactive
        self._window_count = window_count
        self._start_time = self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def update(self, finished_count: int) -> None:
        """Report the cumulative number of finished windows."""
        self._bar.update(finished_count - self._bar.n)
        now = time.monotonic()
        if self._should_log and now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            elapsed = now - self._start_time
            logger.info(
                tqdm.format_meter(
                    finished_count, self._window_count, elapsed, bar_format=_LOG_FORMAT
                )
            )
