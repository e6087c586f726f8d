"""The supported output formats, and the reader of vector files."""

import json
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
from pyogrio.errors import DataLayerError, DataSourceError
from shapely.errors import GEOSException

from deepscan.errors import InputError, OutputError

#: What pyogrio, pyarrow and shapely raise for an unreadable or unwritable file.
GIS_ERRORS = (DataSourceError, DataLayerError, GEOSException, OSError, ValueError, RuntimeError)
PARQUET_SUFFIXES = (".parquet", ".geoparquet")
VECTOR_SUFFIXES = (".gpkg", *PARQUET_SUFFIXES, ".fgb", ".geojson", ".shp", ".csv")
CLASS_MAP_SUFFIXES = (".tif", ".tiff")
#: The layers of the check file that `sample` writes.
CHECK_LAYERS = ("plots", "objects")
KML_SUFFIXES = (".kml", ".kmz")
GEOJSON_SUFFIXES = (".geojson", ".json")
#: The layers in which GDAL repeats the vertices of a GPX file's routes and tracks.
_GPX_VERTEX_LAYERS = ("route_points", "track_points")

#: Reads one layer of a file, or with `None` a file that has no layers.
type LayerReader = Callable[[Path, str | None], gpd.GeoDataFrame]


def is_class_map(output: Path) -> bool:
    """Return whether the suffix of `output` denotes a class map rather than a vector file.

    Raises:
        OutputError: The suffix denotes no supported format.
    """
    supported = (*VECTOR_SUFFIXES, *CLASS_MAP_SUFFIXES)
    # GDAL always writes a Shapefile's suffixes in lower case.
    if output.suffix.lower() not in supported or output.suffix == ".SHP":
        raise OutputError(f"Cannot tell a format from {output.name}. Use {', '.join(supported)}.")
    return output.suffix.lower() in CLASS_MAP_SUFFIXES


def is_misread_as_uri(path: Path) -> bool:
    """Return whether pyogrio would drop part of `path`, as it splits URIs at `!` and `;`."""
    return "!" in str(path.absolute()) or ";" in path.name


def to_gdal_path(path: Path) -> str:
    """Return the string with which pyogrio opens the local file `path` for reading."""
    if not is_misread_as_uri(path):
        return str(path.absolute())
    # pyogrio passes the path of a GDAL virtual file system on unchanged.
    gdal_path = f"/vsicached?file={quote(str(path.absolute()))}"
    return f"/vsizip/{{{gdal_path}}}" if path.suffix.lower() == ".zip" else gdal_path


def is_check_file(path: Path, objects_layer: str | None = None) -> bool:
    """Return whether `path` is a readable GeoPackage of plots from `sample`, and their objects.

    Args:
        path: The file.
        objects_layer: The layer of objects that the user chose, if any.
    """
    plots_layer, default_layer = CHECK_LAYERS
    if path.suffix.lower() != ".gpkg" or objects_layer == plots_layer:
        return False
    try:
        if objects_layer in (None, default_layer) and set(CHECK_LAYERS) <= set(list_layers(path)):
            return True
        return "record" in pyogrio.read_info(to_gdal_path(path), layer=plots_layer)["fields"]
    except GIS_ERRORS:
        return False


def list_layers(path: Path) -> list[str]:
    """Return the names of the layers that have geometry. A GeoParquet file has no layers."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return []
    layers = gpd.list_layers(to_gdal_path(path)).dropna()["name"].tolist()
    if path.suffix.lower() != ".gpx":
        return layers
    # GDAL lists the same five layers for every GPX file.
    layers = [name for name in layers if name not in _GPX_VERTEX_LAYERS]
    return [name for name in layers if len(gpd.read_file(to_gdal_path(path), layer=name, rows=1))]


def _select_layers(path: Path, layer: str | None) -> list[str | None]:
    """Return the layers to read: `layer`, all the folders of a KML file, or the only layer."""
    layers = list_layers(path)
    if layer in layers:
        return [layer]
    if not layers or (layer is None and (len(layers) == 1 or path.suffix.lower() in KML_SUFFIXES)):
        return [*layers] or [None]
    if layer is None:
        problem, example = "", layers[0]
    else:
        # A check file's plots cannot substitute for its missing objects.
        problem, example = f", and none named {layer}", min(layers, key=CHECK_LAYERS.__contains__)
    raise InputError(
        f"{path} has the layers {', '.join(layers)}{problem}. "
        f'Choose one by adding its name to the path, as in "{path}:{example}".'
    )


def read_layer(path: Path, layer: str | None) -> gpd.GeoDataFrame:
    """Read one layer with the default attribute types of GeoPandas. Unclosed rings are closed."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return gpd.read_parquet(path)
    return gpd.read_file(to_gdal_path(path), layer=layer, on_invalid="fix")


def read_vector(
    path: Path, layer: str | None = None, layer_reader: LayerReader = read_layer
) -> gpd.GeoDataFrame:
    """Read one layer of a GeoParquet file, or of any vector file that GDAL supports.

    Args:
        path: The file.
        layer: The layer's name. Required if the file has several layers with geometry, except for
            a KML file, whose folders are concatenated and named in the column `folder`.
        layer_reader: The function that reads each layer.

    Returns:
        The features. A geographic CRS is dropped if the coordinates cannot be degrees.

    Raises:
        InputError: The file is missing, unreadable or has no geometry, or `layer` is missing or
            unknown.
    """
    if not path.exists():
        raise InputError(f"There is no file {str(path)!r}.")
    try:
        frames = {name: layer_reader(path, name) for name in _select_layers(path, layer)}
    except GIS_ERRORS as error:
        raise InputError(f"Cannot read {path} as a GIS file: {error}") from None
    frame = _concatenate_folders(frames)
    if not isinstance(frame, gpd.GeoDataFrame):
        raise InputError(f"{path} holds no geometry.")
    if path.suffix.lower() in GEOJSON_SUFFIXES:
        # GDAL silently skips a malformed feature.
        skipped_count = len(read_geojson_ids(path)) - len(frame)
        if skipped_count > 0:
            raise InputError(f'{path}: {skipped_count} of its features lack "type": "Feature".')
    if frame.crs and frame.crs.is_geographic and np.abs(frame.total_bounds).max() > 360:
        # GDAL reads GeoJSON with no CRS as longitude and latitude, whatever its coordinates are.
        return frame.set_crs(None, allow_override=True)
    return frame


def _concatenate_folders(frames: dict[str | None, gpd.GeoDataFrame]) -> gpd.GeoDataFrame:
    """Concatenate the non-empty frames. If there are several, `folder` holds each row's key."""
    frames = {name: frame for name, frame in frames.items() if len(frame)} or frames
    if len(frames) == 1:
        return next(iter(frames.values()))
    return pd.concat(
        [frame.assign(folder=frame.get("folder", name)) for name, frame in frames.items()],
        ignore_index=True,
    )


def read_geojson_ids(path: Path) -> list[object]:
    """Return the `id`, or `None`, of each item of the file's `features` array, if it has one."""
    try:
        # The hook discards each object as it is parsed, which is several times faster.
        ids = json.loads(
            path.read_bytes(), object_hook=lambda item: item.get("features", item.get("id"))
        )
    except ValueError:
        return []
    return ids if isinstance(ids, list) else []
