"""Checkpoints: the results of finished windows, in Parquet files that are written atomically.

A file's rows are detections in raster pixels, or packed class scores. Its footer lists the window
ranges that it covers, under each raster's checkpoint key. A key hashes the weights, the settings
and the raster, so a file from another run matches nothing. Files may overlap, and each window is
read from the first that covers it.

The footer is a stored format. Each of its values is JSON:

    deepscan    [kind, [[key, tile fingerprint, start, stop, [first row, stop row],
                         skipped window indices, {image name: error message}], ...]]
    collars     {key: [basis, text, is uncertain, collar colors, uniform color]}
    nodata      {key: {window index: serialized `PixelRegion`}}, for the windows that have any
    precisions  [precision, ...]
"""

import io
import json
import logging
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely

from deepscan.errors import RunError
from deepscan.geo.detections import BOX_COLUMNS, Detections, OutputKind
from deepscan.geo.geometry import Array
from deepscan.geo.grid import WindowSpan
from deepscan.mosaic.blend import ClassScores
from deepscan.prediction.prefetch import Window
from deepscan.prediction.windows import RasterPlan
from deepscan.raster.provenance import Provenance
from deepscan.system.files import write_atomically

logger = logging.getLogger(__name__)

#: The delays in seconds between attempts to read a file, as a network file system may need.
_RETRY_DELAYS_SECONDS = (0.1, 0.4, 1.5)

type _Columns = dict[str, Array]


class WindowResults(NamedTuple):
    """The results of windows of one raster. Skipped windows have no detections or class scores.

    Attributes:
        windows: The finished windows.
        detections: A detector's results, in raster pixels.
        class_scores: A segmentation model's results, one for each window.
        precision: The precision that the model ran in. After a fallback it differs from the plan's.
    """

    windows: list[Window]
    detections: Detections | None = None
    class_scores: Sequence[ClassScores] = ()
    precision: str | None = None

    @property
    def kind(self) -> OutputKind | None:
        """The kind of the model's output, or `None` for skipped windows."""
        if self.class_scores:
            return "segmentation"
        return None if self.detections is None else self.detections.kind

    def estimate_bytes(self) -> int:
        """Estimate the memory that these results occupy."""
        bytes_per_detection = 1000 if self.kind == "polygons" else 50
        detection_bytes = len(self.detections or ()) * bytes_per_detection
        score_bytes = sum(array.nbytes for scores in self.class_scores for array in scores)
        return 500 * len(self.windows) + detection_bytes + score_bytes

    def filter_windows(self, *, failed: bool) -> WindowResults:
        """Keep the windows that overlap an unreadable file if `failed`, or else the others."""
        indices = [i for i, window in enumerate(self.windows) if bool(window.failures) == failed]
        if len(indices) == len(self.windows):
            return self
        windows = [self.windows[index] for index in indices]
        detections = self.detections
        if detections is not None:
            window_indices = [window.index for window in windows]
            detections = detections[np.isin(detections.window_indices, window_indices)]
        class_scores = [self.class_scores[index] for index in indices] if self.class_scores else []
        return WindowResults(windows, detections, class_scores, self.precision)


@dataclass(frozen=True)
class _Entry:
    """The windows `start` to `stop` of one raster, as listed in the footer of `path`."""

    path: Path
    kind: OutputKind | None
    precisions: list[str]
    collar_provenance: Provenance | None
    start: int
    stop: int
    #: The start and stop of these windows' rows in the file.
    row_range: tuple[int, int]
    skipped_indices: list[int]
    failures: dict[str, str]
    #: The nodata of the raster's windows in this file, or `None` if the file predates that key.
    nodata_regions: dict[int, str] | None


class _Segment(NamedTuple):
    """A range of window indices, and the entry that covers it, if any does."""

    entry: _Entry | None
    start: int
    stop: int


class CheckpointStore:
    """The checkpoint files in a directory. Queries reflect the last call of `scan`.

    Args:
        directory: The directory of the files, which several ranks may write at once.
        rasters: The rasters of the plan.
        keys: The checkpoint key of each raster.
        legacy_keys: The key that version 0.2.0 wrote for each raster, which is read as well.
    """

    def __init__(
        self,
        directory: Path,
        rasters: Sequence[RasterPlan],
        keys: Sequence[str],
        legacy_keys: Sequence[str] = (),
    ) -> None:
        self.directory, self.rasters, self.keys = directory, rasters, keys
        self._legacy_keys = legacy_keys
        self._entries_by_key: dict[str, list[_Entry]] = {}
        self._verified_paths: set[Path] = set()
        self._read_cached_columns = lru_cache(maxsize=2)(_read_columns)

    def __reduce__(self) -> tuple[object, ...]:
        return CheckpointStore, (self.directory, self.rasters, self.keys, self._legacy_keys)

    def write(self, results: Sequence[WindowResults]) -> None:
        """Save `results`. Failed windows go into a separate file, so that they can be retried."""
        for prefix, failed in (("part", False), ("failed", True)):
            filtered = (result.filter_windows(failed=failed) for result in results)
            file_results = [result for result in filtered if result.windows]
            if not file_results:
                continue
            buffer = io.BytesIO()
            pq.write_table(self._build_table(file_results), buffer, use_dictionary=False)
            # The name is short because Windows limits a path to 260 characters.
            name = f"{prefix}-{token_hex(6)}-{_compute_checksum(buffer.getbuffer())}.parquet"
            with write_atomically(self.directory / name) as temporary_path:
                temporary_path.write_bytes(buffer.getbuffer())

    def _build_table(self, results: list[WindowResults]) -> pa.Table:
        """Build one file's rows and footer, ordered by raster and then by window."""
        results_by_raster: dict[int, list[WindowResults]] = defaultdict(list)
        for result in results:
            results_by_raster[result.windows[0].raster_index].append(result)
        entries: list[list[object]] = []
        chunks, collars, nodata, row_count = [], {}, {}, 0
        for raster_index, raster_results in results_by_raster.items():
            raster, key = self.rasters[raster_index], self.keys[raster_index]
            columns = _build_columns(raster_results)
            entries += _serialize_entries(key, raster, raster_results, columns["window"], row_count)
            if provenance := raster.read_config.collar_provenance:
                collars[key] = _serialize_collar(provenance)
            nodata[key] = {
                window.index: window.nodata_region
                for result in raster_results
                for window in result.windows
                if window.nodata_region
            }
            if len(columns["window"]):
                chunks.append(columns)
                row_count += len(columns["window"])
        chunks = chunks or [columns]  # A file without rows still needs a schema.
        data = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        if "shape" in data:
            data["shape"] = pa.array(data["shape"], pa.large_binary())
        kind = next((result.kind for result in results if result.kind), None)
        precisions = sorted({result.precision for result in results if result.precision})
        footer = {"deepscan": [kind, entries], "collars": collars, "precisions": precisions}
        footer["nodata"] = {key: regions for key, regions in nodata.items() if regions}
        return pa.table(data, metadata={name: json.dumps(value) for name, value in footer.items()})

    def scan(self) -> None:
        """Index the footers of the files that are now in the directory."""
        self._entries_by_key = defaultdict(list)
        rasters_by_key = dict(zip(self.keys, self.rasters, strict=True))
        rasters_by_key |= zip(self._legacy_keys, self.rasters, strict=False)
        current_keys = dict(zip(self._legacy_keys, self.keys, strict=False))
        for path in sorted(self.directory.glob("*.parquet")):
            # A corrupt footer can hold any values. Its windows are predicted again.
            with suppress(OSError, ValueError, LookupError, TypeError):
                for key, entry in _read_entries(path, rasters_by_key):
                    self._entries_by_key[current_keys.get(key, key)].append(entry)
        for entries in self._entries_by_key.values():
            entries.sort(key=lambda entry: entry.start)

    def delete_corrupt_files(self, spans: Sequence[WindowSpan]) -> None:
        """Verify each file that `spans` would be read from, and delete those that are corrupt."""
        # Deleting a file can expose an overlapping one that has not been verified.
        while paths := {entry.path for entry in self._iter_entries(spans)} - self._verified_paths:
            corrupt_paths = {path for path in paths if not _is_intact(path)}
            self._verified_paths |= paths - corrupt_paths
            for path in corrupt_paths:
                logger.warning("%s is damaged, so its windows are run again.", path)
                path.unlink(missing_ok=True)
            if corrupt_paths:
                self.scan()

    def delete_failed_windows(self) -> None:
        """Delete the files of failed windows, so that no rank attributes them to a later run."""
        for path in self.directory.glob("failed-*.parquet"):
            path.unlink(missing_ok=True)

    @property
    def kind(self) -> OutputKind | None:
        """The kind of the model's output, or `None` if every window was skipped."""
        entries = (entry for key in self.keys for entry in self._entries_by_key.get(key, ()))
        return next((entry.kind for entry in entries if entry.kind), None)

    def find_unfinished(
        self, spans: Sequence[WindowSpan], *, retry_failed: bool
    ) -> list[WindowSpan]:
        """Return the parts of `spans` that have no checkpoint or, with `retry_failed`, failed."""
        return [
            WindowSpan(span.raster_index, start, stop)
            for span in spans
            for entry, start, stop in self._partition_span(span)
            if entry is None or (retry_failed and entry.failures)
        ]

    def get_failures(self, spans: Sequence[WindowSpan]) -> dict[str, str]:
        """Return the error message for each unreadable file under `spans`, by image name."""
        failures: dict[str, str] = {}
        for entry in self._iter_entries(spans):
            failures |= entry.failures
        return failures

    def list_precisions(self, spans: Sequence[WindowSpan]) -> list[str]:
        """List the precisions that `spans` ran in. The first release's files record none."""
        return sorted({name for entry in self._iter_entries(spans) for name in entry.precisions})

    def get_collar_provenance(self, raster_index: int) -> Provenance | None:
        """Return the result of a raster's collar scan, if any rank needed one."""
        entries = self._entries_by_key.get(self.keys[raster_index], ())
        return next((entry.collar_provenance for entry in entries if entry.collar_provenance), None)

    def get_nodata_regions(self, span: WindowSpan) -> tuple[dict[int, str], list[int]]:
        """Return the nodata of the windows in `span`, and the windows for which none is stored."""
        regions: dict[int, str] = {}
        untraced_indices: list[int] = []
        for entry, start, stop in self._partition_span(span):
            if entry and entry.nodata_regions is None:
                untraced_indices += sorted(set(range(start, stop)) - set(entry.skipped_indices))
            elif entry and (stored := entry.nodata_regions):
                regions |= {index: stored[index] for index in range(start, stop) if index in stored}
        return regions, untraced_indices

    def get_skipped_indices(self, span: WindowSpan) -> Array:
        """Return the indices of the windows in `span` that were unreadable or entirely nodata."""
        indices = []
        for entry, start, stop in self._partition_span(span):
            if entry:
                indices += [index for index in entry.skipped_indices if start <= index < stop]
        return np.array(indices, np.int64)

    def read_detections(self, span: WindowSpan) -> Detections:
        """Read the detections of the finished windows in `span`, in window order."""
        chunks = []
        for kind, rows in self._iter_rows(span):
            bounds = np.column_stack([rows[name] for name in BOX_COLUMNS])
            polygons = shapely.from_wkb(rows["shape"]) if "shape" in rows else None
            chunks.append(
                Detections(kind, bounds, rows["score"], rows["label"], rows["window"], polygons)
            )
        return Detections.concatenate(chunks)

    def read_class_scores(self, raster_index: int, window_index: int) -> ClassScores | None:
        """Read one window's segmentation result, or return `None` if it was skipped."""
        for _, rows in self._iter_rows(WindowSpan(raster_index, window_index, window_index + 1)):
            if len(rows.get("shape", ())):
                return ClassScores.unpack(rows["shape"][0])
        return None

    def _iter_rows(self, span: WindowSpan) -> Iterator[tuple[OutputKind, _Columns]]:
        for entry, start, stop in self._partition_span(span):
            if entry and entry.kind:
                columns = self._read_cached_columns(entry.path)
                first_row, stop_row = entry.row_range
                window_indices = columns["window"][first_row:stop_row]
                rows = slice(*(first_row + np.searchsorted(window_indices, [start, stop])))
                yield entry.kind, {name: column[rows] for name, column in columns.items()}

    def _iter_entries(self, spans: Sequence[WindowSpan]) -> Iterator[_Entry]:
        """Yield the entries that `spans` would be read from."""
        return (entry for span in spans for entry, _, _ in self._partition_span(span) if entry)

    def _partition_span(self, span: WindowSpan) -> Iterator[_Segment]:
        """Partition `span` by covering entry. A successful entry takes precedence over a failed."""
        entries = [
            entry
            for entry in self._entries_by_key.get(self.keys[span.raster_index], ())
            if entry.start < span.stop and entry.stop > span.start
        ]
        successful_entries = [entry for entry in entries if not entry.failures]
        failed_entries = [entry for entry in entries if entry.failures]
        for segment in _partition_range(successful_entries, span.start, span.stop):
            if segment.entry:
                yield segment
            else:
                yield from _partition_range(failed_entries, segment.start, segment.stop)


def _partition_range(entries: list[_Entry], start: int, stop: int) -> Iterator[_Segment]:
    """Partition `start` to `stop` by the first of `entries`, sorted by start, that covers it."""
    for entry in entries:
        if entry.stop > start and entry.start < stop and start < stop:
            if entry.start > start:
                yield _Segment(None, start, entry.start)
            yield _Segment(entry, max(start, entry.start), min(stop, entry.stop))
            start = entry.stop
    if start < stop:
        yield _Segment(None, start, stop)


def _build_columns(results: list[WindowResults]) -> _Columns:
    """Convert the results of one raster to columns, in window order. The names are stored."""
    segmented = [
        pair
        for result in results
        for pair in zip(result.windows, result.class_scores, strict=False)
    ]
    if segmented:
        columns = {
            "window": np.array([window.index for window, _ in segmented]),
            "shape": np.array([scores.pack() for _, scores in segmented], object),
        }
    else:
        detections = Detections.concatenate(
            [result.detections for result in results if result.detections is not None]
        )
        columns = dict(zip(BOX_COLUMNS, detections.bounds.T, strict=True))
        columns["score"] = detections.scores
        columns["label"] = detections.labels
        columns["window"] = detections.window_indices
        if detections.polygons is not None:
            columns["shape"] = shapely.to_wkb(detections.polygons)
    order = np.argsort(columns["window"], kind="stable")
    return {name: column[order] for name, column in columns.items()}


def _serialize_entries(
    key: str,
    raster: RasterPlan,
    results: list[WindowResults],
    window_column: Array,
    row_offset: int,
) -> Iterator[list[object]]:
    """Yield a footer entry for each run of consecutive windows in one raster's `results`.

    `window_column` is the sorted window index of each of the raster's rows, which start at
    `row_offset` in the file.
    """
    windows = [window for result in results for window in result.windows]
    indices = np.sort([window.index for window in windows])
    skipped = np.array(
        [window.index for result in results if not result.kind for window in result.windows]
    )
    failures = {name: message for window in windows for name, message in window.failures.items()}
    for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
        start, stop = int(run[0]), int(run[-1]) + 1
        tile_fingerprint = raster.compute_tile_fingerprint(start, stop)
        row_range = (row_offset + np.searchsorted(window_column, [start, stop])).tolist()
        skipped_indices = skipped[(skipped >= start) & (skipped < stop)].tolist()
        yield [key, tile_fingerprint, start, stop, row_range, skipped_indices, failures]


def _read_entries(
    path: Path, rasters_by_key: dict[str, RasterPlan]
) -> Iterator[tuple[str, _Entry]]:
    """Yield each entry in the footer of `path` that matches one of the rasters, with its key."""
    try:
        footer = pq.read_metadata(path).metadata
    except OSError:  # pyarrow raises it both for a failed read and for a corrupt footer.
        footer = pq.read_metadata(io.BytesIO(_read_with_retries(path))).metadata
    kind, stored_entries = json.loads(footer[b"deepscan"])
    collars = json.loads(footer.get(b"collars", "{}"))
    precisions = json.loads(footer.get(b"precisions", "[]"))
    nodata = {
        key: {int(index): region for index, region in dict(regions).items()}
        for key, regions in dict(json.loads(footer.get(b"nodata", "{}"))).items()
    }
    for key, tile_fingerprint, start, stop, row_range, skipped, failures in stored_entries:
        raster = rasters_by_key.get(key)
        if raster is None or raster.compute_tile_fingerprint(start, stop) != tile_fingerprint:
            continue
        collar = _parse_collar(collars[key]) if key in collars else None
        start, stop = int(start), int(stop)
        regions = nodata.get(key, {}) if b"nodata" in footer else None
        entry = _Entry(
            path, kind, precisions, collar, start, stop, row_range, skipped, failures, regions
        )
        yield key, entry


def _serialize_collar(provenance: Provenance) -> list[object]:
    return list(provenance)


def _parse_collar(stored: Sequence[Any]) -> Provenance:
    """Parse a footer's collar entry. The colors are optional, and later fields are ignored."""
    return Provenance(*stored[: len(Provenance._fields)])


def _read_with_retries(path: Path) -> bytes:
    """Read a checkpoint file. A failed read says nothing about its content.

    Raises:
        FileNotFoundError: Another shard has deleted the file.
        RunError: Every attempt failed.
    """
    delays = list(_RETRY_DELAYS_SECONDS)
    while True:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            raise
        except OSError as error:
            if not delays:
                raise RunError(
                    f"Cannot read the saved work in {path}: {error}. Run the same command again "
                    "when it can be read, or delete that file to predict its windows again."
                ) from error
        time.sleep(delays.pop(0))


def _read_columns(path: Path) -> _Columns:
    return _decode_columns(_read_with_retries(path))


def _decode_columns(content: bytes) -> _Columns:
    with pq.ParquetFile(pa.BufferReader(content)) as file:
        table = file.read(use_threads=False)
    return {name: table[name].to_numpy() for name in table.column_names}


def _compute_checksum(content: bytes | memoryview) -> str:
    return f"{zlib.crc32(content):08x}"


def _is_intact(path: Path) -> bool:
    """Return whether the content of `path` matches the checksum in its name."""
    _prefix, _token, *checksum = path.stem.split("-")
    try:
        content = _read_with_retries(path)
        if not checksum:  # The first release's names have none, so its files only have to decode.
            return bool(_decode_columns(content))
        return checksum == [_compute_checksum(content)]
    except OSError, ValueError:
        return False
