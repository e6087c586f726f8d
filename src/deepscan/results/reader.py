"""Loading predictions, from deepscan or from another tool, together with their metadata."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.annotations.annotation_set import (
    DEFAULT_LABEL,
    UNKNOWN_LABEL,
    add_coordinate_columns,
    describe_source,
)
from deepscan.annotations.formats.table import GIS_SUFFIXES, parse_wkt_column, read_csv_table
from deepscan.annotations.loading import load_annotation_sets
from deepscan.errors import InputError, format_image_names
from deepscan.geo.crs import get_crs_wkt
from deepscan.geo.geometry import Array
from deepscan.io.aoi import AreaOfInterest
from deepscan.io.columns import (
    BOX_COLUMN_NAMES,
    POINT_COLUMN_NAMES,
    normalize_scores,
    rename_standard_columns,
)
from deepscan.io.sidecar import get_sidecar_path, read_sidecar
from deepscan.io.vector import read_vector
from deepscan.raster.sources import SIDECAR_SUFFIX
from deepscan.results.metadata import ResultMetadata
from deepscan.settings.base import VectorLike
from deepscan.system.files import split_layer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions:
    """A loaded result.

    Attributes:
        frame: The rows, with their geometry as it was stored. `image_path` and `label` are always
            present, and `image_path` is `""` where it is unknown.
        metadata: What the result covers. It is empty for another tool's predictions.
        path: The file that was read, or `None` for a frame.
    """

    frame: gpd.GeoDataFrame
    metadata: ResultMetadata
    path: Path | None

    @property
    def aoi(self) -> AreaOfInterest | None:
        """The area of interest, in the CRS of `frame`."""
        return self.metadata.get_aoi(get_crs_wkt(self.frame))


def load_predictions(source: VectorLike) -> Predictions:
    """Load predictions from a data frame, a result file, or any supported annotation format.

    Raises:
        InputError: `source` has another type, is unreadable, or contains files with different CRSs.
    """
    path = layer = None
    if isinstance(source, str | os.PathLike):
        path, layer = split_layer(Path(source).expanduser())
    sidecar = read_sidecar(get_sidecar_path(path)) if path else {}
    metadata = ResultMetadata.from_attrs(getattr(source, "attrs", {}))
    if isinstance(source, gpd.GeoDataFrame) and source.active_geometry_name == "geometry":
        frame = gpd.GeoDataFrame(source).copy()
    elif path and (sidecar or path.suffix.lower() in GIS_SUFFIXES):
        frame = _read_result_file(path, layer, sidecar.get("crs"))
        metadata = ResultMetadata.from_sidecar(path, sidecar)
    elif path or isinstance(source, pd.DataFrame):
        frame, path = _read_as_annotations(source)
    else:
        raise InputError(f"Predictions are a data frame or a file, not a {type(source).__name__}.")
    frame.attrs = {}
    _fill_blank_fields(frame)
    if "score" in frame and not metadata.rasters:  # deepscan's own scores are never rescaled.
        frame["score"] = normalize_scores(frame["score"], describe_source(path))
    if path and sidecar:
        recorded_row_count = sidecar.get("summary", {}).get("detections")
        metadata = _validate_metadata(metadata, frame, path, recorded_row_count)
    return Predictions(frame, metadata, path)


def _read_result_file(path: Path, layer: str | None, csv_crs: str | None) -> gpd.GeoDataFrame:
    """Read both the pixel columns and the geometry. `csv_crs` applies to a CSV's WKT column."""
    if path.suffix.lower() != ".csv":
        return rename_standard_columns(read_vector(path, layer), str(path))
    table = read_csv_table(path).reset_index(drop=True)
    if "geometry" not in table:
        return gpd.GeoDataFrame(table, geometry=build_pixel_geometries(table))
    geometries = parse_wkt_column(table["geometry"])
    return gpd.GeoDataFrame(table.drop(columns="geometry"), geometry=geometries, crs=csv_crs)


def _read_as_annotations(source: VectorLike) -> tuple[gpd.GeoDataFrame, Path | None]:
    """Read another tool's predictions, and return them with the path of their first file."""
    annotation_sets = load_annotation_sets(source, are_predictions=True)
    frames = [annotations.frame for annotations in annotation_sets]
    if len({frame.crs for frame in frames}) > 1:
        raise InputError(f"The files in {source} differ in CRS. Pass one file of predictions.")
    frame = pd.concat(frames, ignore_index=True)
    if not frame.crs:
        frame = add_coordinate_columns(frame)
    return frame, annotation_sets[0].path


def _fill_blank_fields(frame: gpd.GeoDataFrame) -> None:
    """Fill `image_path` and `label` in place. Both are blank for a feature added in a GIS.

    A blank label becomes the only class if there is one, and otherwise `UNKNOWN_LABEL`.
    """
    for column in ("image_path", "label"):
        if column in frame:
            frame[column] = frame[column].astype("string").fillna("").astype("str")
        else:
            frame[column] = ""
    is_blank = frame["label"].str.strip() == ""
    classes = frame["label"][~is_blank].unique().tolist() or [DEFAULT_LABEL]
    fill_label = classes[0] if len(classes) == 1 else UNKNOWN_LABEL
    frame["label"] = frame["label"].mask(is_blank, fill_label)


def _validate_metadata(
    metadata: ResultMetadata, frame: pd.DataFrame, path: Path, recorded_row_count: int | None
) -> ResultMetadata:
    """Return the metadata that still applies if another program edited or replaced `path`."""
    image_names = set(frame["image_path"].unique()) - {""}
    if image_names - set(metadata.images or ()):
        logger.warning(
            "%s has rows from rasters that its %s does not list, so it has been replaced or added "
            "to. That record of what was predicted is ignored.",
            path,
            SIDECAR_SUFFIX,
        )
        return ResultMetadata(rasters=metadata.rasters, trained_on=metadata.trained_on)
    if recorded_row_count not in (None, len(frame)):
        logger.warning(
            "%s has changed since deepscan wrote it, from %d rows to %d. It is taken as an edit of "
            "the same %d raster(s). If it was replaced by another result, delete its %s.",
            path,
            recorded_row_count,
            len(frame),
            len(metadata.images or ()),
            SIDECAR_SUFFIX,
        )
    return metadata


def warn_if_filtered(predictions: Predictions) -> None:
    """Log a warning if filtering removed every row of an image.

    Only the user knows whether the filter was meant to drop detections or to exclude the image.
    """
    emptied_images = predictions.metadata.find_emptied_images(predictions.frame)
    if emptied_images:
        logger.warning(
            "Rows were filtered out, which leaves none in the %s. That counts as nothing found. "
            'To leave an image out instead, remove it from result.attrs["images"].',
            format_image_names(emptied_images),
        )


def filter_by_score(frame: gpd.GeoDataFrame, threshold: float) -> gpd.GeoDataFrame:
    """Return the rows whose score is at least `threshold`, or missing, as for hand-drawn rows.

    Raises:
        InputError: `threshold` is positive and `frame` has no `score` column.
    """
    if not threshold:
        return frame
    if "score" not in frame:
        raise InputError(f"score_thresh={threshold:g} needs predictions with a score column.")
    # Compare in float32, the type of stored scores: float32(0.7) is less than 0.7.
    scores = frame["score"].to_numpy(np.float32, na_value=np.nan)
    return frame[~(scores < np.float32(threshold))]


def build_pixel_geometries(frame: pd.DataFrame) -> Array:
    """Build a box or a point from each row's pixel columns, or `None` where they are missing."""
    if set(BOX_COLUMN_NAMES) <= set(frame):
        return shapely.box(*frame[BOX_COLUMN_NAMES].to_numpy(float).T)
    if set(POINT_COLUMN_NAMES) <= set(frame):
        coordinates = frame[POINT_COLUMN_NAMES].to_numpy(float)
        points = shapely.points(coordinates)
        points[~np.isfinite(coordinates).all(axis=1)] = None
        return points
    return np.full(len(frame), None, object)
