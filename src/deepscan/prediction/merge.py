"""Merging: from the checkpoints of overlapping windows to each raster's objects or class map."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import shapely

from deepscan.geo.detections import Detections, OutputKind
from deepscan.geo.geometry import Array
from deepscan.geo.grid import WindowSpan
from deepscan.geo.region import PixelRegion
from deepscan.io.sidecar import JsonObject, build_raster_records, describe_footprint
from deepscan.mosaic.blend import ClassScores, blend_rows
from deepscan.mosaic.merger import DetectionMerger
from deepscan.prediction.checkpoint import CheckpointStore
from deepscan.prediction.footprints import iter_footprints, retrace_windows
from deepscan.prediction.plan import Plan, find_first_crs
from deepscan.prediction.windows import RasterPlan
from deepscan.raster.provenance import Provenance, log_grouped
from deepscan.results.metadata import ResultMetadata


@dataclass(frozen=True)
class CompletedRun:
    """A plan whose every window has a checkpoint.

    Attributes:
        plan: The plan.
        checkpoints: Its checkpoints, scanned and verified.
        failures: The error message for each input that gives no result, by image name.
        skipped_window_count: The number of windows that were unreadable or entirely nodata.
    """

    plan: Plan
    checkpoints: CheckpointStore
    failures: dict[str, str]
    skipped_window_count: int

    @classmethod
    def from_checkpoints(cls, plan: Plan, checkpoints: CheckpointStore) -> Self:
        """Collect the failures, and log the nodata findings that planning could not know."""
        failures = plan.failures | checkpoints.get_failures(plan.spans) | find_changed_inputs(plan)
        skipped_counts = {
            span.raster_index: len(checkpoints.get_skipped_indices(span)) for span in plan.spans
        }
        run = cls(plan, checkpoints, failures, sum(skipped_counts.values()))
        warnings: list[tuple[str, str]] = []
        notes: list[tuple[str, str]] = []
        for raster_index, raster in run.iter_successful_rasters():
            name = str(raster.profile.source)
            collar = run.collar_provenances[raster_index]
            if skipped_counts.get(raster_index) == len(raster):
                warnings.append((name, "it showed only nodata, transparency or plain fill"))
            elif collar and collar.is_uncertain:
                warnings.append((name, collar.text))
            elif collar:
                notes.append((name, collar.text))
        log_grouped(warnings)
        log_grouped(notes, logging.INFO)
        return run

    @property
    def image_names(self) -> list[str]:
        """The inputs that were predicted."""
        return [name for name in self.plan.image_names if name not in self.failures]

    @property
    def kind(self) -> OutputKind:
        """The geometry type of the result."""
        return self.checkpoints.kind or self.plan.model.spec.kind or "boxes"

    @cached_property
    def collar_provenances(self) -> list[Provenance | None]:
        """The result of each raster's collar scan, if it needed one.

        A raster of a single color cannot show whether it is ground. It is a collar if another
        raster has a collar of that color.
        """
        scans = [self.checkpoints.get_collar_provenance(i) for i in range(len(self.plan.rasters))]
        colors = {tuple(np.ravel(color)) for scan in scans if scan for color in scan.collar_colors}
        for index, scan in enumerate(scans):
            color = scan.uniform_color if scan else None
            if color is not None and tuple(np.ravel(color)) in colors:
                text = "it is all of the colour of another raster's collar, so it is fill"
                scans[index] = Provenance("inferred", text, False, [color], color)
        return scans

    def _build_footprints(self, raster_index: int) -> Iterable[PixelRegion]:
        """Return the footprint of each of a raster's files."""
        raster, collar = self.plan.rasters[raster_index], self.collar_provenances[raster_index]
        if collar and collar.uniform_color in collar.collar_colors:
            return [PixelRegion.from_disjoint([])] * len(raster.profile.members)
        span = WindowSpan(raster_index, 0, len(raster))
        regions, untraced_indices = self.checkpoints.get_nodata_regions(span)
        if untraced_indices:
            regions |= retrace_windows(raster, untraced_indices)
        return iter_footprints(raster, regions, self.checkpoints.get_skipped_indices(span))

    def iter_successful_rasters(self) -> Iterator[tuple[int, RasterPlan]]:
        """Yield the index and plan of each raster that has at least one file without a failure."""
        for raster_index, raster in enumerate(self.plan.rasters):
            if any(member.source.name not in self.failures for member in raster.profile.members):
                yield raster_index, raster

    def build_metadata(self, crs: str | None) -> ResultMetadata:
        """Describe what the result covers. `crs` is the result's CRS, as WKT."""
        plan = self.plan
        records: dict[str, JsonObject] = {}
        for raster_index, raster in self.iter_successful_rasters():
            collar = self.collar_provenances[raster_index]
            records |= build_raster_records(raster.read_config, collar)
            footprints = self._build_footprints(raster_index)
            for member, footprint in zip(raster.profile.members, footprints, strict=True):
                records[member.source.name] |= describe_footprint(footprint, collar)
        aoi_wkt = None
        if plan.aoi:
            aoi = replace(plan.aoi, crs=plan.aoi.crs or find_first_crs(plan.rasters))
            aoi_wkt = aoi.to_crs(crs).wkt
        rasters = {name: records[name] for name in self.image_names}
        training_plots = [
            plot for model in (plan.model, *plan.classifiers) for plot in model.spec.trained_on
        ]
        gsd = plan.settings.gsd or plan.model.spec.gsd
        return ResultMetadata(self.image_names, [], aoi_wkt, crs, rasters, training_plots, gsd)


def find_changed_inputs(plan: Plan) -> dict[str, str]:
    """Return an error message for each input that was modified after planning, by image name."""
    return {
        member.source.name: f"{member.source} changed while it was being read. Run it again."
        for raster in plan.rasters
        for member in raster.profile.members
        if member.has_changed()
    }


class DetectionChunk(NamedTuple):
    """A chunk of the merged detections of one raster.

    Attributes:
        raster: The raster.
        detections: N detections, in raster pixels.
        member_indices: For each, the index in `profile.members` of the file under its center.
        classifications: For each crop classifier, N label names and N scores.
    """

    raster: RasterPlan
    detections: Detections
    member_indices: Array
    classifications: Sequence[tuple[Array, Array]] = ()


def merge_detections(run: CompletedRun) -> Iterator[DetectionChunk]:
    """Yield each object once, in non-empty chunks that do not depend on how the run was sharded.

    Objects are dropped if they score under `score_thresh`, or if their center is outside the area
    of interest or in a file that failed.
    """
    for raster_index, raster in run.iter_successful_rasters():
        members = raster.profile.members
        is_successful = np.array([member.source.name not in run.failures for member in members])
        for detections in _merge_raster(run, raster_index):
            detections = detections[detections.scores >= np.float32(run.plan.score_thresh)]
            if raster.aoi is not None:
                shapely.prepare(raster.aoi)
                detections = detections[shapely.intersects_xy(raster.aoi, detections.centers)]
            member_indices = raster.profile.find_member_indices(detections.centers)
            keep = is_successful[member_indices]
            if keep.any():
                yield DetectionChunk(raster, detections[keep], member_indices[keep])


def _merge_raster(run: CompletedRun, raster_index: int) -> Iterable[Detections]:
    plan, checkpoints = run.plan, run.checkpoints
    raster = plan.rasters[raster_index]
    if len(raster) == 1:
        return [checkpoints.read_detections(WindowSpan(raster_index, 0, 1))]

    def read_windows(start: int, stop: int) -> tuple[Detections, Array]:
        """Return the detections of a range of windows, and the indices that were predicted."""
        span = WindowSpan(raster_index, start, stop)
        skipped_indices = checkpoints.get_skipped_indices(span)
        predicted_indices = np.setdiff1d(np.arange(start, stop), skipped_indices)
        return checkpoints.read_detections(span), predicted_indices

    extent = np.array([0, 0, raster.grid.x.length, raster.grid.y.length])
    merger = DetectionMerger(
        extent,
        plan.settings.iou_threshold,
        plan.settings.point_distance,
        max(raster.scale),
        plan.score_tiers[:-1],
    )
    return merger.iter_merged(len(raster), raster.compute_bounds, read_windows, len(raster.grid.x))


def merge_class_map(run: CompletedRun, raster_index: int) -> Iterator[tuple[Array, Array]]:
    """Yield strips of one raster's class map from top to bottom, as `blend_rows` does."""
    raster = run.plan.rasters[raster_index]

    def read_scores(grid_index: int) -> ClassScores | None:
        window_index = grid_index
        if raster.selection is not None:
            window_index = int(raster.selection.searchsorted(grid_index))
        if window_index >= len(raster) or raster.to_grid_indices(window_index) != grid_index:
            return None  # The window is not selected.
        return run.checkpoints.read_class_scores(raster_index, window_index)

    probability_band_count = 0
    if run.plan.settings.probabilities:
        all_scores = map(read_scores, range(len(raster.grid)))
        probability_band_count = next((len(scores.top) for scores in all_scores if scores), 1)
    return blend_rows(raster.grid, read_scores, probability_band_count)
