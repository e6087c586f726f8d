"""Tabular annotations: delimited text, data frames and GIS layers."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.annotations.annotation_set import IMAGE_SIZE_COLUMNS, AnnotationSet, describe_source
from deepscan.annotations.formats.shapes import parse_number
from deepscan.errors import InputError
from deepscan.geo.geometry import Array, is_axis_aligned_box
from deepscan.io.columns import (
    BOX_COLUMN_NAMES,
    POINT_COLUMN_NAMES,
    normalize_column_name,
    rename_standard_columns,
)
from deepscan.io.csv import parse_numbers, read_csv_cells
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.io.sidecar import get_sidecar_path, read_sidecar
from deepscan.io.vector import VECTOR_SUFFIXES
from deepscan.system.parsing import MAX_DEPTH

GIS_SUFFIXES = tuple(suffix for suffix in VECTOR_SUFFIXES if suffix != ".csv")

_LON_LAT_COLUMNS = ["longitude", "latitude"]
_WKT_COLUMNS = ["geometry"]
_NESTABLE_WKT_PATTERN = "(?i)collection|curve|surface"
#: The sets of columns that can define a geometry, in order of precedence.
_COORDINATE_COLUMN_SETS = (BOX_COLUMN_NAMES, POINT_COLUMN_NAMES, _WKT_COLUMNS, _LON_LAT_COLUMNS)
_EXPECTED_COLUMNS = "xmin, ymin, xmax, ymax for boxes; x, y for points; or geometry as WKT"
#: Normalized headers of the image size. The last pair may instead be the size of the object.
_SIZE_HEADERS = [("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("width", "height")]


def read_csv_annotations(path: Path) -> AnnotationSet:
    """Read the annotations in a delimited text file."""
    return parse_table(read_csv_table(path), path, index_name="line")


def read_csv_table(path: Path) -> pd.DataFrame:
    """Read a delimited text file, with standard column names and parsed numbers.

    Returns:
        The table, indexed by line number. A `geometry` column is still WKT.

    Raises:
        InputError: The file has no coordinate columns, or a malformed row or number.
    """
    source_name = str(path)
    table, dot_is_decimal = read_csv_cells(path, _COORDINATE_COLUMN_SETS, _EXPECTED_COLUMNS)
    table = rename_standard_columns(table, source_name)
    numeric_columns = [
        name
        for name in (*BOX_COLUMN_NAMES, *POINT_COLUMN_NAMES, *_LON_LAT_COLUMNS, "score")
        if name in table
    ]
    size_columns = _find_size_columns(table)
    if size_columns:
        # These may hold any text. The coordinates are included to determine the decimal mark.
        with suppress(InputError):
            cells = table[numeric_columns + size_columns]
            table[size_columns] = parse_numbers(cells, source_name, dot_is_decimal)[size_columns]
    if numeric_columns:
        table[numeric_columns] = parse_numbers(table[numeric_columns], source_name, dot_is_decimal)
    known_columns = [*numeric_columns, *size_columns, "image_path", "label", "geometry"]
    for name in table.columns.difference(known_columns):
        table[name] = _parse_attribute_column(table[name])
    return table


def has_coordinate_header(path: Path, *, partial: bool = False) -> bool:
    """Return whether the start of a text file names a full set of coordinate columns.

    With `partial`, one coordinate column is enough.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        cells = re.split(r"[,;\t|\n]", file.read(2**16))
    names = set(map(normalize_column_name, cells))
    matches = names.intersection if partial else names.issuperset
    return any(map(matches, _COORDINATE_COLUMN_SETS))


def _parse_attribute_column(cells: pd.Series) -> pd.Series:
    """Convert text cells to numbers if all are unambiguous. A code such as 007 stays a string."""
    is_number_or_blank = cells.str.fullmatch(r"(?:-?(?:0|[1-9]\d{0,14})(?:[.,]\d+)?)?")
    if (cells == "").all() or not is_number_or_blank.all():
        return cells
    may_group_thousands = cells.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}")
    if may_group_thousands.any():
        return cells
    return pd.to_numeric(cells.str.replace(",", "."))


def parse_wkt_column(column: pd.Series) -> Array:
    """Parse N cells of WKT or geometries into N geometries. A blank or invalid cell is `None`."""
    values = np.array(column.to_numpy(object, na_value=None))
    is_text = ~shapely.is_geometry(values)
    texts = pd.Series(values[is_text], dtype="str")
    # GEOS parses nested geometries recursively, and a stack overflow would end the process.
    is_too_deep = texts.str.count(_NESTABLE_WKT_PATTERN) > MAX_DEPTH
    texts = texts.mask(is_too_deep).to_numpy(object, na_value=None)
    values[is_text] = shapely.from_wkt(texts, on_invalid="ignore")
    return values


def parse_table(table: pd.DataFrame, path: Path | None, index_name: str = "row") -> AnnotationSet:
    """Parse a table of boxes, points or WKT in pixels, or of longitudes and latitudes.

    A row with no coordinates, or with a box of zeros, marks its image as empty.

    Args:
        table: The table, with headers as the user wrote them.
        path: The source file, or `None` for a data frame.
        index_name: What error messages call a value of the table's index.

    Raises:
        InputError: There are no coordinate columns, or a row is invalid.
    """
    source_name = describe_source(path)
    table = rename_standard_columns(table, source_name)
    column_sets = [columns for columns in _COORDINATE_COLUMN_SETS if set(columns) <= set(table)]
    if not column_sets:
        headers = ", ".join(map(str, table.columns))
        raise InputError(f"{source_name} has the columns {headers}. It needs {_EXPECTED_COLUMNS}.")

    def reject_rows(is_invalid: Array, reason: str) -> None:
        if is_invalid.any():
            index = table.index[is_invalid.argmax()]
            raise InputError(f"{source_name}, {index_name} {index}: {reason}.")

    geometries = np.full(len(table), None, object)
    if _WKT_COLUMNS in column_sets:
        geometries = parse_wkt_column(table["geometry"])
        has_wkt = (table["geometry"].notna() & (table["geometry"] != "")).to_numpy()
        reject_rows(has_wkt & shapely.is_missing(geometries), "the geometry is not valid WKT")
    columns = column_sets[0]
    crs = "EPSG:4326" if columns == _LON_LAT_COLUMNS else None
    if columns == BOX_COLUMN_NAMES and path and (shapely.get_num_coordinates(geometries) > 5).any():
        # In a result of polygons, the WKT is in the CRS that the sidecar records.
        crs = read_sidecar(get_sidecar_path(path)).get("crs")
        if crs:
            columns = _WKT_COLUMNS
    if columns != _WKT_COLUMNS:
        geometries = _build_geometries(table[columns], geometries, source_name, reject_rows)
    if crs:
        return AnnotationSet.from_geometries(table, geometries, path, crs, in_map_coordinates=True)

    if "image_path" in table:
        is_blank = (table["image_path"].fillna("") == "").to_numpy()
        if not is_blank.all():
            reject_rows(is_blank, "image_path is blank. Every row needs one")
    has_deepscan_attrs = "empty_images" in table.attrs or "images" in table.attrs
    if has_deepscan_attrs or (path and get_sidecar_path(path).exists()):
        return replace(AnnotationSet.from_geometries(table, geometries, path), origin="deepscan")
    table = _normalize_size_columns(table, geometries)
    return AnnotationSet.from_geometries(table, geometries, path)


def _build_geometries(
    coordinates: pd.DataFrame,
    wkt_geometries: Array,
    source_name: str,
    reject_rows: Callable[[Array, str], None],
) -> Array:
    """Build boxes from four coordinate columns, or points from two.

    A row keeps its entry of `wkt_geometries` if its coordinates are blank, or if that entry is a
    polygon whose bounds are the box.
    """
    column_names = ", ".join(coordinates.columns)
    try:
        values = coordinates.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source_name}: {column_names} must be numbers ({error}).") from None
    is_finite = np.isfinite(values)
    is_complete = is_finite.all(axis=1)
    reject_rows(is_finite.any(axis=1) & ~is_complete, f"one of {column_names} is missing")
    if values.shape[1] == 2:
        return np.where(is_complete, shapely.points(values), wkt_geometries)

    reject_rows(
        (values[:, 2:] < values[:, :2]).any(axis=1),
        "xmax or ymax is less than xmin or ymin. They are corners, not a width and height",
    )
    # A geometry that disagrees with the columns is in map coordinates, or is stale.
    matches_box = (abs(shapely.bounds(wkt_geometries) - values) <= 1).all(axis=1)
    keep_wkt = matches_box & ~is_axis_aligned_box(wkt_geometries)
    geometries = np.where(is_complete & ~keep_wkt, shapely.box(*values.T), wkt_geometries)
    geometries[(values == 0).all(axis=1)] = None
    return geometries


def _find_size_columns(table: pd.DataFrame) -> list[str]:
    """Return the headers of the width and height columns, or an empty list."""
    headers = {normalize_column_name(header): header for header in table.columns}
    for width, height in _SIZE_HEADERS:
        if width in headers and height in headers:
            return [headers[width], headers[height]]
    return []


def _normalize_size_columns(table: pd.DataFrame, geometries: Array) -> pd.DataFrame:
    """Replace the columns that declare the image size, if any, with `IMAGE_SIZE_COLUMNS`."""
    columns = _find_size_columns(table)
    if not columns:
        return table
    sizes = table[columns].map(_parse_pixel_count).to_numpy(float)
    is_ambiguous = normalize_column_name(columns[0]) == "width"
    if is_ambiguous and not _is_image_size(sizes, table, geometries):
        return table
    return table.drop(columns=columns).assign(**dict(zip(IMAGE_SIZE_COLUMNS, sizes.T, strict=True)))


def _parse_pixel_count(value: object) -> float:
    if isinstance(value, str):
        # A pixel count is an integer, so a mark before three digits is a thousands separator.
        value = re.sub(r"\D(?=\d{3}$)", "", value)
    return parse_number(value)


def _is_image_size(sizes: Array, table: pd.DataFrame, geometries: Array) -> bool:
    """Return whether (N, 2) `sizes` are those of the rows' images, and not of their objects.

    An image has a single, integer size, which contains its objects and differs from their sizes.
    """
    bounds = shapely.bounds(geometries)
    is_valid = np.isfinite(np.c_[bounds, sizes]).all(axis=1)
    if not is_valid.any():
        return False
    minima, maxima, sizes = bounds[is_valid, :2], bounds[is_valid, 2:], sizes[is_valid]
    if "image_path" in table:
        images = table["image_path"].to_numpy()[is_valid]
    else:
        images = np.zeros(len(sizes))
    return bool(
        (sizes % 1 == 0).all()
        and pd.DataFrame(sizes).groupby(images).nunique().max(axis=None) == 1
        and ((minima + maxima) / 2 <= sizes).all(axis=1).mean() > 0.9
        and (abs(maxima - minima - sizes) > 1).any()
    )


def parse_features(features: gpd.GeoDataFrame, path: Path | None) -> AnnotationSet:
    """Parse a GIS layer from the file `path`, or from a data frame if `path` is `None`.

    In map coordinates the geometry takes precedence, because editing it in a GIS leaves the pixel
    columns stale. A layer with no CRS, pixel columns and `image_path` is parsed as a table.
    """
    source_name = describe_source(path)
    geometries = features.geometry.to_numpy()
    table = rename_standard_columns(features.drop(columns=features.geometry.name), source_name)
    has_pixel_columns = set(BOX_COLUMN_NAMES) <= set(table) or set(POINT_COLUMN_NAMES) <= set(table)
    if features.crs is None and has_pixel_columns and "image_path" in table:
        return parse_table(table.assign(geometry=geometries), path)
    is_missing = features.geometry.isna().to_numpy()
    if has_pixel_columns and is_missing.any():
        # In a result, these are the rows of an image without georeferencing, which is not empty.
        warn_grouped(source_name, "left out {n} rows that are not on the map.", is_missing.sum())
        table, geometries = table[~is_missing], geometries[~is_missing]
    return AnnotationSet.from_geometries(
        table, geometries, path, features.crs, in_map_coordinates=True
    )
