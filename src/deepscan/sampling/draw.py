"""`sample`: draw random plots from a result, and write them to a check file for correction."""

import hashlib
import json
import logging
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import geopandas as gpd
import numpy as np
import shapely

from deepscan.annotations.annotation_set import DEFAULT_LABEL
from deepscan.annotations.check_file import (
    CHECK_FILE_VERSION,
    PENDING,
    PlotRecord,
    write_check_file,
)
from deepscan.errors import InputError, OutputError
from deepscan.geo.crs import format_crs
from deepscan.geo.geometry import Array, extract_polygons
from deepscan.io.image_resolver import ImageResolver
from deepscan.io.sidecar import JsonObject, build_raster_records
from deepscan.raster.gdal import gdal_session
from deepscan.raster.read_config import ReadConfig
from deepscan.results.coverage import compute_coverage, compute_imaged_areas
from deepscan.results.georeferenced import (
    GeoreferencedResult,
    select_predicted_rasters,
    to_map_frame,
)
from deepscan.results.locate import locate_rasters
from deepscan.results.metadata import ResultMetadata
from deepscan.results.projection import (
    M2_PER_HECTARE,
    MetricProjection,
    build_grid,
    query_points_in_polygons,
)
from deepscan.results.reader import Predictions, load_predictions, warn_if_filtered
from deepscan.sampling.design import BASE_PLOT_SIZE_M, CellSample, draw_cells, select_plot_size
from deepscan.sampling.edits import compute_object_checksums
from deepscan.sampling.estimator import MIN_PLOTS
from deepscan.sampling.validation import read_pixel_sample
from deepscan.settings.base import CRSLike, PathLike, RasterLike, VectorLike
from deepscan.settings.summary import SampleSettings
from deepscan.system.files import check_output_path
from deepscan.system.locks import acquire_lock
from deepscan.system.signals import handle_stop_signals

logger = logging.getLogger(__name__)

_DEFAULTS = SampleSettings()
#: The columns of a result that are copied to the layer `objects`.
_OBJECT_COLUMNS_PATTERN = "^(label|score|geometry|cropmodel_label.*)$"


def sample(
    result: VectorLike,
    output: PathLike,
    plots: int = _DEFAULTS.plots,
    plot_size: float | None = _DEFAULTS.plot_size,
    seed: int = _DEFAULTS.seed,
    *,
    image: RasterLike | None = None,
    score_thresh: float = _DEFAULTS.score_thresh,
    image_crs: CRSLike | None = None,
    overwrite: bool = False,
) -> gpd.GeoDataFrame:
    """Draw random square plots, and save them with their detections for you to correct.

    Once corrected in a GIS, the file serves `summarize` as `checked`, and `evaluate` and `train` as
    labels. Areas with more detections are more likely to be drawn, and `summarize` corrects for it.

    Args:
        result: Detections, as a frame or a file. Their rasters need a CRS or a local grid.
        output: The GeoPackage to write, with the layers `plots` and `objects`.
        plots: The number of plots to draw. An interval for the count needs at least 8.
        plot_size: The side of a plot, in metres. By default it follows the density.
        seed: The seed of the random draw. Change it to draw further plots.
        image: The rasters or their directory, if they have moved or the result does not name them.
        score_thresh: Detections with a lower score are left out.
        image_crs: The CRS of rasters that state none or only a local grid.
        overwrite: Whether to replace an existing `output`.

    Returns:
        The plots, clipped to the imaged area, with the columns `plot` (numbered from 1), `plot_id`,
        `status` (`pending`), `detected` (the number of detections) and `geometry`.

    Raises:
        InputError: The rasters cannot be found, have no CRS, or have no imaged area.
        OutputError: `output` is not a `.gpkg`, cannot be written, is being written by another
            process, or exists without `overwrite`.
        SettingsError: A setting is out of range.
    """
    settings = SampleSettings.parse(
        {
            "plots": plots,
            "plot_size": plot_size,
            "seed": seed,
            "score_thresh": score_thresh,
            "image_crs": image_crs,
        }
    )
    path = Path(output).expanduser()
    if path.suffix.lower() != ".gpkg":
        raise OutputError(f"The plots are saved as a GeoPackage. End {path.name} in .gpkg.")
    lock = acquire_lock(
        path.with_name(f".{path.name}.lock"), f"Another process is already writing {path}."
    )
    with handle_stop_signals(), lock, gdal_session:
        check_output_path(path, overwrite, [result])
        sampling_frame = SamplingFrame.from_predictions(
            load_predictions(result), ImageResolver(image, image_crs), settings
        )
        cell_sample = sampling_frame.draw_sample(settings.plots, settings.seed)
        plot_layer, object_layer = _build_layers(sampling_frame, cell_sample, path)
        write_check_file(path, plot_layer, object_layer, sampling_frame.classes)
    logger.info("Each plot is a square of %g m.", sampling_frame.plot_size)
    plot_count = len(plot_layer)
    if plot_count == len(sampling_frame.cells):
        logger.warning("The survey has room for %d plots, so they cover all of it.", plot_count)
    elif plot_count < MIN_PLOTS:
        logger.warning("An interval for the count needs at least %d plots.", MIN_PLOTS)
    return plot_layer.drop(columns="record")


@dataclass(frozen=True)
class SamplingFrame:
    """The population from which plots are drawn: a grid of cells over the imaged area.

    Attributes:
        metadata: The metadata of the result.
        result: The result in map coordinates.
        projection: The projection of all the geometry below.
        read_configs: The rasters, with adjacent tiles joined.
        coverage: The imaged area, as non-overlapping polygons.
        plot_size: The side of a cell, in meters.
        cells: The square of each cell that has imagery.
        imaged_areas: The imaged area of each cell, in square meters.
        detections: The counted detections. `_cell_index` is the cell of each one's `_count_point`.
        weighted_counts: The detections in each cell, weighted by the inverse square root of their
            class's frequency so that rare classes are sampled too.
    """

    metadata: ResultMetadata
    result: GeoreferencedResult
    projection: MetricProjection
    read_configs: list[ReadConfig]
    coverage: Array
    plot_size: float
    cells: Array
    imaged_areas: Array
    detections: gpd.GeoDataFrame
    weighted_counts: Array

    @classmethod
    def from_predictions(
        cls, predictions: Predictions, images: ImageResolver, settings: SampleSettings
    ) -> SamplingFrame:
        """Build the grid of `settings.plot_size` over the rasters of `predictions`.

        If that setting is `None`, the size follows the density of the detections.

        Raises:
            InputError: The rasters cannot be found, have no CRS, or have no imaged area.
        """
        warn_if_filtered(predictions)
        located = locate_rasters(predictions, images)
        raster_paths = select_predicted_rasters(predictions, located, suggest_assume_imaged=False)
        frame, raster_paths = to_map_frame(located, raster_paths)
        result = GeoreferencedResult.from_predictions(
            predictions, frame, raster_paths, located.images
        )
        projection = result.select_projection()
        read_configs = result.get_read_configs(list(raster_paths))

        detections = result.select_counted_detections(
            read_configs, projection, settings.score_thresh
        )
        points = detections["_count_point"].to_numpy()

        plot_size = settings.plot_size or BASE_PLOT_SIZE_M
        cells, imaged_areas, coverage = _build_cells(result, read_configs, projection, plot_size)
        cell_indices, rows = query_points_in_polygons(cells, points)
        if settings.plot_size is None:
            plot_size = select_plot_size(
                imaged_areas.sum(), np.bincount(cell_indices), settings.plots
            )
            if plot_size != BASE_PLOT_SIZE_M:
                cells, imaged_areas, coverage = _build_cells(
                    result, read_configs, projection, plot_size
                )
                cell_indices, rows = query_points_in_polygons(cells, points)
        detections = detections.iloc[rows].assign(_cell_index=cell_indices)
        class_sizes = detections.groupby("label")["_cell_index"].transform("size").to_numpy(float)
        return cls(
            metadata=predictions.metadata,
            result=result,
            projection=projection,
            read_configs=read_configs,
            coverage=coverage,
            plot_size=plot_size,
            cells=cells,
            imaged_areas=imaged_areas,
            detections=detections,
            weighted_counts=np.bincount(cell_indices, class_sizes**-0.5, len(cells)),
        )

    @property
    def classes(self) -> list[str]:
        """The labels of the detections, in descending order of frequency."""
        return self.detections["label"].value_counts().index.tolist() or [DEFAULT_LABEL]

    def draw_sample(self, plot_count: int, seed: int) -> CellSample:
        """Draw `plot_count` cells.

        The model's training plots enter the seed, so that the same `seed` does not draw them again
        for a retrained model.
        """
        training_hash = zlib.crc32(" ".join(sorted(self.metadata.trained_on)).encode())
        return draw_cells(
            self.imaged_areas, self.weighted_counts, plot_count, [seed, training_hash]
        )

    def clip_cells(self, cell_indices: Array) -> Array:
        """Return the imaged part of each of those cells. A fully imaged cell stays a square."""
        tree = shapely.STRtree(self.coverage)
        cells = self.cells[cell_indices]
        clipped = np.array(
            [shapely.union_all(self.coverage[tree.query(cell)]) & cell for cell in cells], object
        )
        is_fully_imaged = shapely.area(clipped) > shapely.area(cells) * (1 - 1e-6)
        return np.where(is_fully_imaged, cells, shapely.simplify(extract_polygons(clipped), 1e-6))


def _build_cells(
    result: GeoreferencedResult,
    read_configs: list[ReadConfig],
    projection: MetricProjection,
    plot_size: float,
) -> tuple[Array, Array, Array]:
    """Return the `cells`, `imaged_areas` and `coverage` of a `SamplingFrame`."""
    # An origin at the rasters' north-west corner minimizes the number of partial cells.
    footprints = projection.compute_footprints([config.profile for config in read_configs])
    west, _, _, north = shapely.total_bounds(footprints)
    cells = build_grid(footprints, plot_size, "plot_size", origin=(west, north))
    tree = shapely.STRtree(cells)
    coverage = compute_coverage(tree, read_configs, projection, result.aoi)
    imaged_indices, imaged_areas = compute_imaged_areas(tree, coverage, projection)
    if not len(imaged_indices):
        raise InputError("The result covers no imaged ground, so there is nothing to check.")
    projection.check_distortion(cells[imaged_indices])
    return cells[imaged_indices], imaged_areas, coverage


def _build_layers(
    sampling_frame: SamplingFrame, cell_sample: CellSample, output: Path
) -> tuple[gpd.GeoDataFrame, gpd.GeoDataFrame]:
    """Build the layers `plots` and `objects` of the check file `output`."""
    result, projection = sampling_frame.result, sampling_frame.projection
    polygons = sampling_frame.clip_cells(cell_sample.cell_indices)
    detections = sampling_frame.detections
    detections = detections[detections["_cell_index"].isin(cell_sample.cell_indices)]
    plot_indices, rows = query_points_in_polygons(polygons, detections["_count_point"].to_numpy())
    objects = detections.iloc[rows].filter(regex=_OBJECT_COLUMNS_PATTERN)
    detection_counts = np.bincount(plot_indices, minlength=len(polygons))
    checksums = compute_object_checksums(
        polygons, objects.assign(_plot_index=plot_indices), include_classifiers=True
    )
    strata = cell_sample.strata

    raster_names = list(result.raster_paths)
    footprints = projection.compute_footprints(list(result.profiles.values()))
    raster_records = _build_relative_raster_records(sampling_frame, output)
    draw_id = _compute_draw_id(polygons, sampling_frame.metadata.trained_on)
    crs_code = format_crs(projection.crs)
    plot_rows = []
    for index, polygon in enumerate(polygons):
        overlap_areas = shapely.area(shapely.intersection(footprints, polygon))
        largest_first = np.argsort(-overlap_areas, kind="stable")
        overlapping_names = [raster_names[i] for i in largest_first if overlap_areas[i] > 0]
        main_raster_path = result.raster_paths[overlapping_names[0]]
        stratum_counts = detection_counts[strata == strata[index]]
        probability = float(cell_sample.inclusion_probabilities[index])
        min_probability = cell_sample.min_inclusion_probability if probability < 1 else 1
        record = PlotRecord(
            draw_id=draw_id,
            plot_count=len(polygons),
            detection_mean_std=[float(stratum_counts.mean()), float(stratum_counts.std())],
            min_inclusion_probability=min_probability,
            survey_area_ha=float(sampling_frame.imaged_areas.sum() / M2_PER_HECTARE),
            output_directory=str(output.resolve().parent),
            classes=sampling_frame.classes,
            inclusion_probability=probability,
            detection_count=int(detection_counts[index]),
            object_checksum=float(checksums[index]),
            bounds_and_area=[*polygon.bounds, polygon.area],
            crs=crs_code,
            rasters={name: raster_records[name] for name in overlapping_names},
            pixel_sample=read_pixel_sample(
                result.images, main_raster_path, polygon, projection.crs
            ),
            version=CHECK_FILE_VERSION,
            stratum_sizes=np.bincount(strata).tolist(),
            stratum=int(strata[index]),
            survey_detection_count=len(sampling_frame.detections),
        )
        number = index + 1
        plot_rows.append(
            (number, f"{draw_id}-{number}", PENDING, record.detection_count, record.to_json())
        )
    columns = ["plot", "plot_id", "status", "detected", "record"]
    plots = gpd.GeoDataFrame(plot_rows, columns=columns, geometry=polygons, crs=projection.crs)
    return plots, gpd.GeoDataFrame(objects).reset_index(drop=True)


def _build_relative_raster_records(
    sampling_frame: SamplingFrame, output: Path
) -> dict[str, JsonObject]:
    """Record each raster's current path, relative to `output`, and how it was predicted."""
    records_by_source: dict[str, JsonObject] = {}
    for config in sampling_frame.read_configs:
        records_by_source |= build_raster_records(config, None)
    records = {
        name: records_by_source[profile.source.name]
        for name, profile in sampling_frame.result.profiles.items()
    }
    return replace(sampling_frame.metadata, rasters=records).to_sidecar(output)["rasters"]


def _compute_draw_id(polygons: Array, trained_on: list[str]) -> str:
    """Hash the plots' bounds and the model's training plots into the prefix of each `plot_id`."""
    content = [shapely.bounds(polygons).round(2).tolist(), sorted(trained_on)]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]
