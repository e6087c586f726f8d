"""The prediction pipeline and its entry points.

plan -> read -> infer -> checkpoint -> merge -> classify -> write
"""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import geopandas as gpd
import torch
from pytorch_lightning import LightningModule, Trainer

from deepscan.errors import OutputError
from deepscan.geo.grid import WindowSpan, count_windows, shard_spans
from deepscan.io.vector import is_class_map
from deepscan.models.adapters.modules import ModuleModel
from deepscan.models.devices import select_devices
from deepscan.prediction.classify import classify_chunks
from deepscan.prediction.frames import iter_frames
from deepscan.prediction.inference import PredictionModule
from deepscan.prediction.merge import CompletedRun, merge_detections
from deepscan.prediction.output import FileSink, FrameSink, ResultSink, resolve_shared_precision
from deepscan.prediction.plan import build_plan, resolve_path_or_image
from deepscan.prediction.ranks import CheckpointCallback, predict_spans
from deepscan.prediction.summary import RunSummary
from deepscan.raster.gdal import gdal_session
from deepscan.raster.inputs import ResolvedInputs, resolve_inputs
from deepscan.settings.base import PathLike, RasterLike, add_settings_signature
from deepscan.settings.prediction import PredictSettings
from deepscan.system.cluster import Shard
from deepscan.system.files import check_output_name
from deepscan.system.signals import handle_stop_signals

logger = logging.getLogger(__name__)


def run_pipeline(
    sink: ResultSink,
    summary: RunSummary,
    shard: Shard,
    spans: list[WindowSpan] | None = None,
    devices: Sequence[torch.device] = (),
) -> None:
    """Predict one shard of a plan, and write the result if every window is then finished.

    Args:
        sink: The destination of the result, which holds the plan and its checkpoints.
        summary: Filled in with the counts and timings.
        shard: This process's shard.
        spans: The windows to predict, instead of the shard's.
        devices: The devices to use, instead of those that the settings select.
    """
    plan, checkpoints = sink.plan, sink.checkpoints
    if spans is None:
        spans = shard_spans(plan.spans, shard.index, shard.count)
    pending_spans = sink.prepare_run(spans)
    summary.already_done = pending_spans is None
    if pending_spans:
        window_count = count_windows(pending_spans)
        with sink.lock_shard(shard):
            rank_devices = devices or select_devices(plan.settings, window_count, shard)
            summary.seconds |= predict_spans(plan, pending_spans, checkpoints, rank_devices)
        summary.windows_run = window_count
        summary.hectares = sum(
            plan.rasters[raster_index].hectares_per_window * (stop - start)
            for raster_index, start, stop in pending_spans
        )

    with sink.finish_shard(shard, summary) as should_write, gdal_session:
        if not should_write:
            return
        run = CompletedRun.from_checkpoints(plan, checkpoints)
        summary.failures = run.failures
        summary.images = len(run.image_names)
        summary.windows = count_windows(plan.spans)
        summary.windows_skipped = run.skipped_window_count
        # The stages are chained generators, so memory does not grow with the result.
        chunks = summary.measure_iterator("merging", merge_detections(run))
        if plan.classifiers:
            devices = devices or select_devices(plan.settings, summary.windows, shard)
            classified_chunks = classify_chunks(chunks, plan, devices, sink.cache_directory)
            chunks = summary.measure_iterator("classifying", classified_chunks)
        with summary.measure_stage("writing"):
            sink.write(iter_frames(chunks, run, sink.crs, summary), run, summary)


@add_settings_signature(PredictSettings)
def predict_tile(
    path: RasterLike | None = None,
    image: RasterLike | None = None,
    **settings: Any,
) -> gpd.GeoDataFrame:
    """Detect the objects in one or many rasters of any size, and return them as a frame.

    Args:
        path: A file, URL, directory, zip archive, glob, or `.txt` or `.csv` list of files; or a
            sequence of them.
        image: A NumPy array, PIL image or open rasterio dataset; or a sequence of them. Pass either
            `path` or `image`.

    Returns:
        A `GeoDataFrame` with one row for each object, which is empty if there are none. Its columns
        are `xmin, ymin, xmax, ymax` (for points `x, y`) in raster pixels from the top-left corner,
        `label`, `score`, `image_path`, and `geometry` in map coordinates. Boxes and polygons have
        `size_x_m`, `size_y_m` and `area_m2` if the resolution is known. A crop classifier adds
        `cropmodel_label` and `cropmodel_score`.

    Raises:
        PartialResultError: Some rasters failed. Its `result` holds the rows of the others.
        InputError: An input is missing, or every raster failed.
        ModelError: The model cannot be loaded, or its output is invalid.
        SettingsError: A setting is unknown or invalid.
    """
    summary = RunSummary()
    with (
        handle_stop_signals(),
        summary.measure_stage("total"),
        tempfile.TemporaryDirectory() as scratch_directory,
    ):
        parsed_settings = PredictSettings.parse(settings)
        plan = build_plan(resolve_path_or_image(path, image), parsed_settings)
        sink = FrameSink(plan, Path(scratch_directory))
        run_pipeline(sink, summary, Shard())
    logger.info("%s", summary)
    summary.raise_on_failures(sink.frame)
    return sink.frame


@add_settings_signature(PredictSettings)
def predict_to_file(
    path: RasterLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    **settings: Any,
) -> RunSummary:
    """Predict as `predict_tile` does, and stream the result to a file in bounded memory.

    Finished windows are saved in a run directory beside `output`, so repeating an interrupted call
    resumes it. Repeating a completed call does nothing.

    Args:
        path: Anything that `predict_tile` accepts as `path` or `image`.
        output: A `.gpkg`, `.parquet`, `.fgb`, `.geojson`, `.shp` or `.csv` file; or for a
            segmentation model, a `.tif`. It is written atomically.
        overwrite: Whether to replace an existing file that is not this job's result.

    Returns:
        A summary. `outputs` lists the files written. `detections`, `images`, `windows` and
        `windows_skipped` count the whole job, while `windows_run`, `hectares` and `seconds` (by
        stage) describe this call. `already_done` is true if the output was up to date.

    Raises:
        PartialResultError: Some rasters failed. The file holds the others, and repeating the call
            retries only the failed ones. Its `result` is the summary.
        OutputError: `output` exists without `overwrite`, cannot be written, or is being written by
            another process.
        InputError: An input is missing, or every raster failed.
        ModelError: The model cannot be loaded, or its output is invalid.
        SettingsError: A setting is unknown or invalid.
    """
    parsed_settings = PredictSettings.parse(settings)
    return run_shard(resolve_inputs(path), output, overwrite, parsed_settings, Shard())


def run_shard(
    inputs: ResolvedInputs,
    output: PathLike,
    overwrite: bool,
    settings: PredictSettings,
    shard: Shard,
) -> RunSummary:
    """Run one shard of a `predict_to_file` job, and write `output` if that completes the job."""
    summary, output_path = RunSummary(), Path(output).expanduser()
    with handle_stop_signals(), summary.measure_stage("total"):
        is_segmentation = is_class_map(output_path)
        check_output_name(output_path, [settings.aoi, *(source.file for source in inputs.sources)])
        plan = build_plan(inputs, settings, is_segmentation)
        if shard.count > 1 and settings.precision == "auto":
            plan = resolve_shared_precision(plan, output_path)
        # User code can change in ways that no fingerprint detects, such as through a file.
        has_user_code = isinstance(plan.model, ModuleModel) or settings.transform is not None
        force_rerun = overwrite and has_user_code and shard.count == 1
        sink = FileSink(plan, output_path, overwrite, force_rerun, shard.count)
        run_pipeline(sink, summary, shard)
    if summary.already_done:
        logger.warning("Nothing to do: %s is already the result of this job.", output_path)
    elif summary.outputs:
        logger.info("%s\nWrote %s.", summary, ", ".join(map(str, summary.outputs)))
    elif not summary.failures:
        logger.info(
            "Task %d ran %d windows. The last task to finish writes the output.",
            shard.index,
            summary.windows_run,
        )
    summary.raise_on_failures(summary)
    return summary


class PartWriter(CheckpointCallback):
    """A Lightning callback that writes the results of a `PredictionModule`, on any number of ranks.

    Each rank checkpoints its windows during `Trainer.predict`, and skips those that an earlier run
    saved. The last rank to finish merges them into `output`.

    Args:
        output: The file to write, in any format of `predict_to_file`. A `.tif` needs a dataset that
            was created with `segmentation=True`.
        overwrite: Whether to replace an existing file that is not this job's result.

    Attributes:
        summary: This rank's summary, as `predict_to_file` returns it. Only on the last rank to
            finish is `summary.outputs` certain to list the files.
    """

    def __init__(self, output: PathLike, overwrite: bool = False) -> None:
        # The base class is initialized in `setup`, once the plan is known.
        self.output, self.overwrite = Path(output).expanduser(), overwrite
        self.summary = RunSummary()
        self._is_segmentation = is_class_map(self.output)
        self._span_override = ExitStack()
        self._unsaved_results = []  # `on_exception` is also called for an error before `setup`.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        dataset = cast(PredictionModule, pl_module).dataset
        if self._is_segmentation != dataset.plan.is_segmentation:
            raise OutputError(
                f"output={self.output.name} does not match the dataset. A dataset created with "
                "segmentation=True needs a .tif output, and any other needs a vector file or table."
            )
        self._sink = FileSink(
            dataset.plan, self.output, self.overwrite, shard_count=trainer.world_size
        )
        super().__init__(self._sink.checkpoints)
        self._span_override.close()
        pending_spans = self._sink.prepare_run(dataset.get_rank_spans()) or []
        self._span_override.enter_context(dataset.override_spans(pending_spans))

    def on_predict_end(self, trainer: Trainer, *_: object) -> None:  # type: ignore[override]
        self.flush_results()
        self._span_override.close()
        self.summary = RunSummary(windows_run=self.window_count)
        shard = Shard(trainer.global_rank, trainer.world_size)
        # The trainer has predicted this rank's windows, so only merging and writing remain.
        devices = [trainer.strategy.root_device]
        run_pipeline(self._sink, self.summary, shard, spans=[], devices=devices)
        self.summary.raise_on_failures(self.summary)
