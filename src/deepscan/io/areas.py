"""The reader of plots and areas of interest, from any vector file, table or in-memory object."""

import os
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.errors import InputError
from deepscan.geo.areas import to_areas
from deepscan.geo.crs import get_crs_wkt, parse_crs, parse_crs_setting, unwrap_antimeridian
from deepscan.geo.geometry import Array
from deepscan.io.attributes import read_typed_layer
from deepscan.io.columns import normalize_column_name
from deepscan.io.csv import parse_numbers, read_csv_cells
from deepscan.io.vector import CHECK_LAYERS, is_check_file, read_vector
from deepscan.settings.base import VectorLike
from deepscan.system.files import split_layer

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_GEOGRAPHIC_COLUMNS = ["longitude", "latitude"]
_WKT_COLUMNS = ["geometry"]
_PROJECTED_COLUMN_SETS = [["easting", "northing"], ["x", "y"], _WKT_COLUMNS]
_COLUMNS_DESCRIPTION = "longitude, latitude; easting, northing; x, y; or geometry as WKT"


def read_areas(
    source: VectorLike, argument_name: str, layer: str | None = None, crs: str | None = None
) -> gpd.GeoDataFrame:
    """Read features with their identifiers and attribute types, and as areas where possible.

    Args:
        source: A vector file, optionally as `FILE:LAYER`; a CSV file with coordinate columns; a
            GeoDataFrame; a GeoSeries; or a shapely geometry. Of a check file, the plots are read.
        argument_name: The parameter that `source` was passed as, for error messages.
        layer: The layer to read, if `source` names none.
        crs: The CRS of a source that states none.

    Returns:
        One row per feature, with a new index and a two-dimensional `geometry`. It is a valid
        polygon if the feature encloses ground, and is otherwise a point, a line or missing.

    Raises:
        InputError: `source` has another type, or cannot be read.
    """
    if isinstance(source, str | os.PathLike):
        path, path_layer = split_layer(Path(source).expanduser())
        if path.suffix.lower() in _TABLE_SUFFIXES and path.exists():
            source = _read_table(path, crs)
        else:
            layer = path_layer or layer or (CHECK_LAYERS[0] if is_check_file(path) else None)
            source = read_vector(path, layer, read_typed_layer)
    if isinstance(source, shapely.Geometry):
        source = gpd.GeoSeries([source])
    if isinstance(source, gpd.GeoSeries):
        source = gpd.GeoDataFrame(geometry=source.rename("geometry"))
    if not (isinstance(source, gpd.GeoDataFrame) and source.active_geometry_name):
        raise InputError(
            f"{argument_name} should be a GIS file, a CSV file, a GeoDataFrame or a shapely "
            f"geometry, not a {type(source).__name__}."
        )
    crs = get_crs_wkt(source) or crs
    geometries = unwrap_antimeridian(shapely.force_2d(source.geometry.to_numpy()), crs)
    attributes = pd.DataFrame(source).drop(columns=source.columns[source.dtypes == "geometry"])
    # An index that `set_index(..., drop=False)` made is a column already.
    is_identifier = any(name and name not in attributes for name in attributes.index.names)
    attributes = attributes.reset_index(drop=not is_identifier)
    return gpd.GeoDataFrame(attributes, geometry=to_areas(geometries), crs=crs)


def _read_table(path: Path, crs: str | None) -> gpd.GeoDataFrame:
    """Read one feature per row of a CSV file. Columns other than the coordinates remain strings."""
    prj_path = path.with_suffix(".prj")
    if crs is None and prj_path.is_file():
        crs = parse_crs_setting(prj_path.name, prj_path.read_text("utf-8-sig", "replace"))
    is_projected = crs is not None and not parse_crs(crs).is_geographic
    if is_projected:
        column_sets = [*_PROJECTED_COLUMN_SETS, _GEOGRAPHIC_COLUMNS]
    else:
        column_sets = [_GEOGRAPHIC_COLUMNS, *_PROJECTED_COLUMN_SETS]
    cells, dot_is_decimal = read_csv_cells(path, column_sets, _COLUMNS_DESCRIPTION)
    names = [normalize_column_name(column) for column in cells.columns]
    if "geometry" in names:
        shapes = _parse_wkt(cells.iloc[:, names.index("geometry")], path)
        if (shapely.get_dimensions(shapes) > 0).any():  # Outlines take precedence over centers.
            column_sets = [_WKT_COLUMNS]
    coordinate_names = next(columns for columns in column_sets if set(columns) <= set(names))
    if cells.columns.has_duplicates or any(names.count(name) > 1 for name in coordinate_names):
        raise InputError(f"{path} has two columns with the same name or coordinate. Keep one.")

    coordinates = cells.iloc[:, [names.index(name) for name in coordinate_names]]
    if coordinate_names == _WKT_COLUMNS:
        geometries = _parse_wkt(coordinates.iloc[:, 0], path)
    else:
        geometries = shapely.points(
            parse_numbers(coordinates, str(path), dot_is_decimal).to_numpy()
        )
    is_missing = ~np.isfinite(shapely.bounds(geometries)).all(axis=1)
    if is_missing.any():
        line_number = cells.index[is_missing.argmax()]
        raise InputError(f"{path}, line {line_number}: the plot has no coordinates.")
    if coordinate_names == _GEOGRAPHIC_COLUMNS and (is_projected or crs is None):
        crs = "EPSG:4326"
    return gpd.GeoDataFrame(cells.drop(columns=coordinates.columns), geometry=geometries, crs=crs)


def _parse_wkt(cells: pd.Series, path: Path) -> Array:
    """Parse N cells into N geometries, closing any unclosed ring. An invalid cell is `None`."""
    try:
        return shapely.from_wkt(cells.to_numpy(object, na_value=None), on_invalid="fix")
    except NotImplementedError:
        raise InputError(f"{path} has curves in its WKT. Save it as a GeoPackage.") from None
