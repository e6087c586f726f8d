"""`merge_windows`: the data frame interface to `DetectionMerger`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import shapely
from numpy.typing import ArrayLike

from deepscan.errors import InputError
from deepscan.geo.detections import BOX_COLUMNS, Detections, OutputKind
from deepscan.geo.geometry import Array, is_axis_aligned_box
from deepscan.mosaic.merger import DetectionMerger
from deepscan.settings.prediction import PredictSettings

_DEFAULTS = PredictSettings()


def merge_windows(
    detections: pd.DataFrame,
    windows: ArrayLike,
    *,
    iou_threshold: float = _DEFAULTS.iou_threshold,
    point_distance: float = _DEFAULTS.point_distance,
) -> pd.DataFrame:
    """Merge the detections of overlapping windows, so that each object appears once and whole.

    Args:
        detections: One row per detection, in the raster's pixels. It needs the columns `score` and
            `window` (a row index into `windows`), and either `xmin, ymin, xmax, ymax`, or `x, y`,
            or polygons in `geometry`.
        windows: N x 4 `xmin, ymin, xmax, ymax` of every window that was predicted, in the raster's
            pixels. Include the windows that have no detections.
        iou_threshold: The minimum IoU at which boxes or polygons from two windows are one object.
            It is measured inside the overlap of the two windows.
        point_distance: The distance in pixels below which points from two windows are one object.

    Returns:
        One row per object, in input order and with a new index. All columns, such as `label`, come
        from the object's best detection. If window edges truncate every detection of an object,
        its box or polygon is their union.

    Raises:
        InputError: A column is missing, a value is not finite, a `window` is out of range, or over
            2,500 detections overlap at one location.
        SettingsError: `iou_threshold` or `point_distance` is out of range.
    """
    PredictSettings.parse({"iou_threshold": iou_threshold, "point_distance": point_distance})
    windows = np.asarray(windows, np.float64).reshape(-1, 4)
    candidates = _parse_detections(detections, len(windows))
    if not len(candidates):
        return detections.copy()

    # The merger takes windows in row-major order, and detections sorted by window.
    window_order = np.lexsort([windows[:, 0], windows[:, 1]])
    sorted_windows = windows[window_order]
    window_indices = np.argsort(window_order)[candidates.window_indices]
    row_indices = np.arange(len(candidates))
    candidates = replace(candidates, window_indices=window_indices, row_indices=row_indices)
    candidates = candidates[np.argsort(window_indices, kind="stable")]

    def read_chunk(start: int, stop: int) -> tuple[Detections, Array]:
        first_row, stop_row = np.searchsorted(candidates.window_indices, [start, stop])
        return candidates[first_row:stop_row], np.arange(start, stop)

    extent = np.r_[windows[:, :2].min(axis=0), windows[:, 2:].max(axis=0)]
    merger = DetectionMerger(extent, iou_threshold, point_distance)
    chunks = merger.iter_merged(len(windows), sorted_windows.__getitem__, read_chunk)
    merged = Detections.concatenate(list(chunks))
    if merged.row_indices is None:
        return detections.iloc[:0].copy()
    merged = merged[np.argsort(merged.row_indices)]
    result = detections.iloc[merged.row_indices].reset_index(drop=True)
    if set(BOX_COLUMNS) <= set(result):
        result[list(BOX_COLUMNS)] = merged.bounds
    if "geometry" in result:
        result["geometry"] = merged.to_geometries()
    return result


def _parse_detections(table: pd.DataFrame, window_count: int) -> Detections:
    """Validate the `detections` argument of `merge_windows` and convert it to columns."""
    kind, bounds, polygons = _parse_geometry(table)
    if missing_columns := {"score", "window"} - set(table):
        raise InputError(f"detections lacks the column {min(missing_columns)}.")
    window_indices = table["window"].to_numpy(np.int64)
    is_finite = np.isfinite(bounds).all() and table["score"].notna().all()
    if ((window_indices < 0) | (window_indices >= window_count)).any() or not is_finite:
        raise InputError(
            "Each row of detections needs a score, finite coordinates, and a window from 0 to "
            f"{window_count - 1}."
        )
    labels = pd.factorize(table["label"])[0] if "label" in table else np.zeros_like(window_indices)
    scores = table["score"].to_numpy(float)
    return Detections(kind, bounds, scores, labels, window_indices, polygons)


def _parse_geometry(table: pd.DataFrame) -> tuple[OutputKind, Array, Array | None]:
    """Return the geometry kind of `table`, its N x 4 bounds, and its polygons if it has any."""
    if {"x", "y"} <= set(table):
        return "points", table[["x", "y", "x", "y"]].to_numpy(np.float64), None
    has_box_columns = set(BOX_COLUMNS) <= set(table)
    if "geometry" in table:
        geometries = table["geometry"].to_numpy()
        if not (has_box_columns and is_axis_aligned_box(geometries).all()):
            return "polygons", shapely.bounds(geometries), geometries
    if has_box_columns:
        return "boxes", table[list(BOX_COLUMNS)].to_numpy(np.float64), None
    raise InputError("detections needs the columns xmin, ymin, xmax, ymax; x, y; or geometry.")
