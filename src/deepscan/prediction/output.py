"""The sinks of the pipeline: a frame in memory, or a file with a resumable run directory.

Shards never communicate. Each one checks on finishing whether every window has a checkpoint, and
the one that finds the run complete writes the output.
"""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import override

import geopandas as gpd
import pandas as pd

import deepscan
from deepscan.errors import OutputError, RunError, SettingsError
from deepscan.geo.grid import WindowSpan
from deepscan.io.classmap import build_class_map_paths, write_class_map
from deepscan.io.sidecar import JsonObject, get_sidecar_path, read_sidecar, write_sidecar
from deepscan.io.writer import resolve_output_crs, write_frames
from deepscan.models.accelerate.tensor_formats import resolve_precision
from deepscan.models.devices import list_available_devices
from deepscan.prediction.checkpoint import CheckpointStore
from deepscan.prediction.manifest import STORED_SUMMARY_FIELDS, RunManifest, read_file_stats
from deepscan.prediction.merge import CompletedRun, find_changed_inputs, merge_class_map
from deepscan.prediction.plan import Plan
from deepscan.prediction.summary import RunSummary
from deepscan.raster.sources import RUN_SUFFIX
from deepscan.results.frame import ResultFrame
from deepscan.system.cluster import Shard
from deepscan.system.files import (
    check_output_path,
    commit_file,
    load_or_compute,
    write_atomically,
)
from deepscan.system.locks import acquire_lock, check_shared_locking

logger = logging.getLogger(__name__)

#: The version of the run directory's format, which includes the file names in this module.
FORMAT_VERSION = 1


class ResultSink:
    """Receives the result of a plan. The defaults suit one shard that cannot be resumed.

    Attributes:
        plan: The plan.
        checkpoints: Where finished windows are saved.
        crs: The CRS of the result, as WKT.
        cache_directory: Where crop classifiers cache their results for a resumed run, if anywhere.
    """

    def __init__(
        self,
        plan: Plan,
        checkpoints: CheckpointStore,
        crs: str | None,
        cache_directory: Path | None = None,
    ) -> None:
        self.plan, self.checkpoints, self.crs = plan, checkpoints, crs
        self.cache_directory = cache_directory

    def prepare_run(self, spans: Sequence[WindowSpan]) -> list[WindowSpan] | None:
        """Return the unfinished parts of `spans`, or `None` if the output is already complete."""
        return list(spans)

    def lock_shard(self, shard: Shard) -> AbstractContextManager[object]:
        """Exclude a second process from running `shard` inside the block."""
        return nullcontext()

    @contextmanager
    def finish_shard(self, shard: Shard, summary: RunSummary) -> Iterator[bool]:
        """Yield whether `shard` must write the result, which it then does inside the block."""
        if not self._has_all_checkpoints():
            raise RunError("The run ended with windows left unfinished.")
        yield True

    def write(
        self, frames: Iterator[gpd.GeoDataFrame], run: CompletedRun, summary: RunSummary
    ) -> None:
        """Consume `frames`, or for a segmentation model merge the class maps of `run`."""
        raise NotImplementedError

    def _has_all_checkpoints(self) -> bool:
        self.checkpoints.scan()
        if self.checkpoints.find_unfinished(self.plan.spans, retry_failed=False):
            return False
        self.checkpoints.delete_corrupt_files(self.plan.spans)
        return not self.checkpoints.find_unfinished(self.plan.spans, retry_failed=False)


class FrameSink(ResultSink):
    """Collects the result in `frame`. Checkpoints go to a temporary `scratch_directory`."""

    def __init__(self, plan: Plan, scratch_directory: Path) -> None:
        # No other run uses the directory, so the keys need not hash the weights.
        keys = [str(index) for index in range(len(plan.rasters))]
        super().__init__(plan, CheckpointStore(scratch_directory, plan.rasters, keys), plan.crs)
        self.frame = ResultFrame()

    @override
    def write(
        self, frames: Iterator[gpd.GeoDataFrame], run: CompletedRun, summary: RunSummary
    ) -> None:
        self.frame = ResultFrame(pd.concat(frames, ignore_index=True))
        _check_inputs_unchanged(run)
        images_with_rows = self.frame["image_path"].unique().tolist()
        metadata = replace(run.build_metadata(self.crs), images_with_rows=images_with_rows)
        self.frame.attrs = metadata.to_attrs()


class FileSink(ResultSink):
    """Writes the result atomically, and keeps unfinished work in a run directory beside it.

    Args:
        plan: The plan.
        output: The output file.
        overwrite: Whether to replace a file that is not this job's result.
        force_rerun: Whether to replace even this job's complete result.
        shard_count: The number of shards that write `output` together.

    Raises:
        OutputError: There are several shards, and the file system has no file locking.
        SettingsError: There are several shards, and they cannot verify that they run the same job.
    """

    def __init__(
        self,
        plan: Plan,
        output: Path,
        overwrite: bool,
        force_rerun: bool = False,
        shard_count: int = 1,
    ) -> None:
        self.output, self.overwrite, self._force_rerun = output, overwrite, force_rerun
        self.run_directory = _get_run_directory(output)
        crs = resolve_output_crs(output, plan.crs, plan.settings.output_crs is not None)
        manifest = self._manifest = RunManifest.from_plan(plan, crs)
        checkpoints = CheckpointStore(
            self.run_directory, plan.rasters, manifest.checkpoint_keys, plan.checkpoint_keys
        )
        cache_directory = self.run_directory / (manifest.classifier_state or "")[:12]
        super().__init__(plan, checkpoints, crs, cache_directory)
        self._lock_path = self.run_directory / "output.lock"
        if shard_count > 1:
            check_shared_locking(self._lock_path)
        if manifest.unhashable_type:
            _report_unhashable_state(manifest.unhashable_type, shard_count)
        self._staging_directory = self.run_directory / "drafts"
        self._sidecar_path = get_sidecar_path(output)
        #: Holds the new sidecar while the output files are being committed.
        self._pending_sidecar_path = self.run_directory / "next.json"
        #: For a segmentation model, the output files of each raster.
        self._class_map_paths = []
        self._output_paths = [output]
        if plan.is_segmentation:
            profiles = [raster.profile for raster in plan.rasters]
            is_single_raster = len(profiles) == 1 and not plan.failures
            self._class_map_paths = build_class_map_paths(
                output, profiles, is_single_raster, plan.settings.probabilities
            )
            self._output_paths = [path for paths in self._class_map_paths for path in paths]

    @override
    def prepare_run(self, spans: Sequence[WindowSpan]) -> list[WindowSpan] | None:
        if self._force_rerun and (sidecar := read_sidecar(self._sidecar_path)):
            write_sidecar(self._sidecar_path, sidecar | {"fingerprint": None})
        # Locking creates the run directory, so check first: an error then leaves nothing behind.
        if not self.run_directory.exists():
            if self._find_complete_sidecar():
                return None
            self._check_output_paths()
        with self._lock_run_directory():
            if self._find_complete_sidecar():
                return None
            self._check_output_paths()
            self._ensure_format_version()
            self.checkpoints.scan()
            self.checkpoints.delete_corrupt_files(spans)
        return self.checkpoints.find_unfinished(spans, retry_failed=True)

    @override
    @contextmanager
    def lock_shard(self, shard: Shard) -> Iterator[None]:
        lock_path = self.run_directory / f"{shard}.lock"
        with acquire_lock(lock_path, f"Another process is already writing {self.output}."):
            self._get_end_marker(shard).unlink(missing_ok=True)
            with self._suppress_missing_file_if_complete():
                yield

    @override
    @contextmanager
    def finish_shard(self, shard: Shard, summary: RunSummary) -> Iterator[bool]:
        with self._lock_run_directory() if self.run_directory.exists() else nullcontext():
            if sidecar := self._find_complete_sidecar():
                summary.outputs = self._output_paths
                for name in STORED_SUMMARY_FIELDS:
                    setattr(summary, name, sidecar["summary"][name])
                yield False
            elif self._has_all_checkpoints():
                self._check_output_paths()
                yield True
            else:
                self._mark_shard_ended(shard)
                yield False
                return
            if summary.failures:  # Keep the run directory, so that only the failures are retried.
                self.checkpoints.delete_failed_windows()
                return
        shutil.rmtree(self.run_directory, ignore_errors=True)

    @override
    def write(
        self, frames: Iterator[gpd.GeoDataFrame], run: CompletedRun, summary: RunSummary
    ) -> None:
        """Stage the output files in the run directory, then commit them and their sidecar."""
        if not run.image_names:  # An empty file would be mistaken for a result with no objects.
            return
        staging_directory = self._staging_directory
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        if self._class_map_paths:
            self._write_class_maps(run, summary)
        else:
            write_frames(staging_directory / self.output.name, frames, run.kind)
        _check_inputs_unchanged(run)
        file_stats = read_file_stats([staging_directory / path.name for path in self._output_paths])
        summary.outputs = [path for path in self._output_paths if path.name in file_stats]
        # The sidecar is saved first, so that a run that is killed between commits can recover.
        sidecar = self._manifest.build_sidecar(run, summary, self.output, file_stats)
        write_sidecar(self._pending_sidecar_path, sidecar)
        for path in summary.outputs:
            commit_file(staging_directory / path.name, path)
        commit_file(self._pending_sidecar_path, self._sidecar_path)

    def _write_class_maps(self, run: CompletedRun, summary: RunSummary) -> None:
        for raster_index, raster in run.iter_successful_rasters():
            strips = summary.measure_iterator("merging", merge_class_map(run, raster_index))
            paths = [
                self._staging_directory / path.name for path in self._class_map_paths[raster_index]
            ]
            write_class_map(paths, raster.profile, strips, self.plan.label_names, raster.aoi)

    def _find_complete_sidecar(self) -> JsonObject | None:
        """Return the sidecar of an earlier, complete run of this job if its files are unchanged."""
        sidecar = read_sidecar(self._sidecar_path)
        # With `overwrite`, another version's output is recomputed, since results may have improved.
        is_outdated = self.overwrite and sidecar.get("deepscan_version") != deepscan.__version__
        if is_outdated or not self._manifest.matches(sidecar) or sidecar["failures"]:
            return None
        return sidecar if sidecar["files"] == read_file_stats(self._output_paths) else None

    def _ensure_format_version(self) -> None:
        """Write the run directory's format version if it is missing, and reject any other."""
        version_path = self.run_directory / "format_version"
        if not version_path.exists():
            with write_atomically(version_path) as temporary_path:
                temporary_path.write_text(str(FORMAT_VERSION))
        if version_path.read_text().strip() != str(FORMAT_VERSION):
            raise RunError(f"{self.run_directory} is from a newer deepscan. Upgrade, or delete it.")

    @contextmanager
    def _lock_run_directory(self) -> Iterator[None]:
        """Wait for an exclusive lock, or until another shard finishes and deletes the directory."""
        with ExitStack() as stack:
            with self._suppress_missing_file_if_complete():
                stack.enter_context(acquire_lock(self._lock_path))
            yield

    @contextmanager
    def _suppress_missing_file_if_complete(self) -> Iterator[None]:
        """Tolerate that another shard has written the output and deleted the run directory."""
        try:
            yield
        except FileNotFoundError:
            if not self._find_complete_sidecar():
                raise

    def _get_end_marker(self, shard: Shard) -> Path:
        return self.run_directory / f"{shard}.ended"

    def _mark_shard_ended(self, shard: Shard) -> None:
        """Record that `shard` has ended while windows remain unfinished.

        Raises:
            RunError: Every shard has ended. Otherwise all would succeed without an output.
        """
        self._get_end_marker(shard).touch()
        markers = [self._get_end_marker(Shard(index, shard.count)) for index in range(shard.count)]
        if all(marker.exists() for marker in markers):
            for marker in markers:
                marker.unlink()
            raise RunError(
                "Every task has ended, but windows are left. Saved work was damaged, or the tasks "
                "saw different inputs, settings or hardware. Run the same command again."
            )

    def _check_output_paths(self) -> None:
        """Raise `OutputError` unless the output files may be replaced."""
        sidecar = read_sidecar(self._sidecar_path)
        can_replace = self.overwrite or self._is_incomplete_output_of_job(sidecar)
        if sidecar and self.output.exists() and not can_replace:
            raise OutputError(
                f"{self.output} already exists, and {self._manifest.describe_mismatch(sidecar)}. "
                "Pass --overwrite (in Python, overwrite=True) to replace it."
            )
        for path in self._output_paths:
            check_output_path(path, can_replace)

    def _is_incomplete_output_of_job(self, sidecar: JsonObject) -> bool:
        """Return whether the existing files are this job's partial or half-committed output."""
        candidates = [read_sidecar(self._pending_sidecar_path)]
        if sidecar.get("failures"):
            candidates.append(sidecar)
        recorded_stats = [
            item
            for candidate in candidates
            if self._manifest.is_superset_of(candidate)
            for item in candidate["files"].items()
        ]
        if not recorded_stats:
            return False
        return all(item in recorded_stats for item in read_file_stats(self._output_paths).items())


def resolve_shared_precision(plan: Plan, output: Path) -> Plan:
    """Return `plan` with the precision that the first shard chose. Cluster nodes can differ."""
    device, supported = list_available_devices(plan.settings)[0], plan.model.spec.precisions
    cache_path = _get_run_directory(output) / f"precision-{device.type}-{'-'.join(supported)}.zip"
    shared_precision = load_or_compute(cache_path, plan.precision.encode).decode()
    return replace(plan, precision=resolve_precision(shared_precision, device, supported))


def _report_unhashable_state(type_name: str, shard_count: int) -> None:
    """Warn that the job cannot be resumed, or raise `SettingsError` if it has several shards."""
    cause = f"model, crop_model or transform uses a {type_name}, whose state cannot be read"
    remedy = "Keep it in a class whose __getstate__ returns the values that it is built from."
    if shard_count > 1:
        raise SettingsError(f"{cause}, so several tasks cannot share this job. {remedy}")
    logger.warning("%s, so this job starts again if it is stopped. %s", cause, remedy)


def _get_run_directory(output: Path) -> Path:
    return Path(f"{output}{RUN_SUFFIX}")


def _check_inputs_unchanged(run: CompletedRun) -> None:
    """Raise `RunError` if an input changed while the crop classifiers were reading it again."""
    if run.plan.classifiers:
        for name, message in find_changed_inputs(run.plan).items():
            if name not in run.failures:
                raise RunError(message)
