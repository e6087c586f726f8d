"""Streaming writer of vector files and CSV tables, which verifies a file by reading it back."""

import codecs
import json
import logging
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import shapely
from pyproj import CRS

from deepscan.errors import OutputError
from deepscan.geo.crs import get_crs_wkt, reproject_frame
from deepscan.geo.detections import OutputKind
from deepscan.io.vector import GIS_ERRORS, PARQUET_SUFFIXES, is_misread_as_uri, to_gdal_path
from deepscan.system.files import write_atomically

logger = logging.getLogger(__name__)

#: RFC 7946 has exterior rings counterclockwise, no `crs` member, and a cut at the antimeridian.
GEOJSON_OPTIONS: dict[str, object] = {"rfc7946": "YES", "coordinate_precision": "9"}
_OGR_OPTIONS: dict[str, dict[str, object]] = {
    # GDAL before 3.7, and so older QGIS, warns about version 1.4.
    ".gpkg": {"driver": "GPKG", "dataset_options": {"VERSION": "1.3"}},
    # A spatial index would reorder the rows, and needs them all in memory.
    ".fgb": {"driver": "FlatGeobuf", "layer_options": {"SPATIAL_INDEX": "NO"}},
    ".geojson": {"driver": "GeoJSON", "layer_options": GEOJSON_OPTIONS},
    ".shp": {
        "driver": "ESRI Shapefile",
        "encoding": "UTF-8",
        "layer_options": {"2GB_LIMIT": "YES"},
    },
}
_GEOMETRY_TYPES = {"boxes": "Polygon", "points": "Point", "polygons": "MultiPolygon"}
#: A Shapefile's column names are limited to ten characters.
_SHAPEFILE_ABBREVIATIONS = {"cropmodel_label": "crop_lbl", "cropmodel_score": "crop_scr"}
#: Matches the start of text that a spreadsheet would evaluate as a formula.
_FORMULA_PATTERN = r"^(?=[=+\-@\t\r])"
#: Matches the start of a layer name that GDAL or SQLite rejects or reserves in a GeoPackage.
_INVALID_LAYER_PATTERN = re.compile(
    r"\W|gpkg|sqlite_|rtree_|(ogr_empty_table|layer_styles)$", re.IGNORECASE
)


def get_driver_name(suffix: str) -> str | None:
    """Return GDAL's driver name for a lower-case suffix, or `None` if it is not supported."""
    if suffix in _OGR_OPTIONS:
        return str(_OGR_OPTIONS[suffix]["driver"])
    if suffix in PARQUET_SUFFIXES:
        return "Parquet"
    return "CSV" if suffix == ".csv" else None


def to_shapefile_column_name(column: object) -> str:
    """Abbreviate those of deepscan's column names that are too long for a Shapefile."""
    name = str(column)
    for full_name, abbreviation in _SHAPEFILE_ABBREVIATIONS.items():
        name = name.replace(full_name, abbreviation)
    return name


def to_layer_name(path: Path) -> str:
    """Return the name of a GeoPackage's layer: the stem of `path`, after `_` if it is invalid."""
    return f"_{path.stem}" if _INVALID_LAYER_PATTERN.match(path.stem) else path.stem


def resolve_output_crs(path: Path, crs: str | None, is_explicit: bool) -> str | None:
    """Return the CRS in which to write `path`: EPSG:4326 for GeoJSON, and otherwise `crs`.

    Args:
        path: The output file.
        crs: The CRS of the result, as WKT.
        is_explicit: Whether the user requested `crs` with `output_crs`.

    Raises:
        OutputError: `path` is GeoJSON, and `crs` has no geodetic datum or was explicitly set to
            something other than EPSG:4326.
    """
    if path.suffix.lower() != ".geojson":
        return crs
    wgs84 = CRS("EPSG:4326")
    if crs is None or CRS(crs).geodetic_crs is None:
        raise OutputError(
            f"{path} would be in longitude and latitude, as all GeoJSON is, but the input has no "
            "CRS that converts to them. Write a .gpkg, .parquet or .csv."
        )
    if is_explicit and not wgs84.equals(crs, ignore_axis_order=True):
        raise OutputError("GeoJSON is always in EPSG:4326. Drop output_crs, or write a .gpkg.")
    return wgs84.to_wkt()


def save_frame(frame: pd.DataFrame, path: Path) -> str | None:
    """Write one frame atomically, and return the CRS of the file as WKT, if it has one.

    A named index is written as columns. Only a CSV file accepts a frame without geometry.
    """
    crs = None
    if isinstance(frame, gpd.GeoDataFrame):
        crs = resolve_output_crs(path, get_crs_wkt(frame), is_explicit=False)
        frame = reproject_frame(frame, crs)
        if frame.geometry.name != "geometry":
            frame = frame.rename_geometry("geometry")
    with write_atomically(path) as temporary_path:
        write_frames(temporary_path, [frame.reset_index(drop=not any(frame.index.names))])
    return crs


def write_frames(
    path: Path,
    frames: Iterable[gpd.GeoDataFrame],
    kind: OutputKind | None = None,
    layer: str | None = None,
) -> None:
    """Write a stream of frames to one file, holding one frame in memory at a time.

    Args:
        path: The output file, whose suffix selects the format. It is not written atomically.
        frames: At least one frame. All have the same columns and CRS.
        kind: The model's output kind, which sets the layer's geometry type. By default the type is
            inferred from the first frame.
        layer: The name of a layer to add to a GeoPackage, which keeps its other layers.

    Raises:
        OutputError: Writing failed, or the file is incomplete when it is read back.
    """
    suffix = path.suffix.lower()
    if suffix == ".gpkg":
        layer = layer or to_layer_name(path)
    remaining_frames = iter(frames)
    first_frame = next(remaining_frames)
    row_count = geometry_count = 0

    def iter_and_count_frames() -> Iterator[gpd.GeoDataFrame]:
        nonlocal row_count, geometry_count
        for frame in chain([first_frame], remaining_frames):
            row_count += len(frame)
            if "geometry" in frame:
                vertex_counts = shapely.get_num_coordinates(frame["geometry"].to_numpy())
                geometry_count += int(np.count_nonzero(vertex_counts))
            yield frame

    if suffix == ".csv":
        _write_csv(path, iter_and_count_frames())
    else:
        geometry_type = _GEOMETRY_TYPES[kind] if kind else _infer_geometry_type(first_frame)
        schema = _to_arrow_table(first_frame, geometry_type, suffix).schema
        tables = (
            _to_arrow_table(frame, geometry_type, suffix).cast(schema)
            for frame in iter_and_count_frames()
        )
        if suffix in PARQUET_SUFFIXES:
            _write_parquet(path, tables, schema, first_frame.crs, geometry_type)
        else:
            with _use_plain_path(path) as plain_path:
                _write_ogr(plain_path, tables, schema, first_frame.crs, geometry_type, layer)

    # GDAL may use a column named fid or id as the feature ID, and not return it as a column.
    column_count = sum(str(name).lower() not in ("fid", "id") for name in first_frame)
    # GDAL ignores some failed writes, such as those on a full disk.
    with suppress(*GIS_ERRORS):
        if _is_complete(path, layer, column_count, row_count, geometry_count):
            return
    raise OutputError(f"{path.name} did not read back whole, so it was not kept. Is the disk full?")


@contextmanager
def _use_plain_path(path: Path) -> Iterator[Path]:
    """Yield a path that pyogrio can write, whose files are at `path` after the block."""
    if not is_misread_as_uri(path):
        yield path.absolute()
        return
    with TemporaryDirectory() as directory:
        plain_path = Path(directory, re.sub("[!;]", "_", path.name))
        if path.exists():
            shutil.copyfile(path, plain_path)
        yield plain_path
        for file in plain_path.parent.iterdir():
            shutil.copyfile(file, path.with_suffix(file.suffix))


def _infer_geometry_type(frame: gpd.GeoDataFrame) -> str:
    types = set(frame.geom_type.dropna()) or {"Polygon"}
    if types == {"Polygon", "MultiPolygon"}:  # Every GIS accepts a layer of a single type.
        return "MultiPolygon"
    return types.pop() if len(types) == 1 else "Unknown"


def _to_arrow_table(frame: gpd.GeoDataFrame, geometry_type: str, suffix: str) -> pa.Table:
    """Convert `frame` to an Arrow table whose last column is the geometry as WKB."""
    geometries = frame.geometry.to_numpy().copy()
    if geometry_type == "MultiPolygon":
        is_polygon = shapely.get_type_id(geometries) == shapely.GeometryType.POLYGON
        geometries[is_polygon] = shapely.multipolygons(geometries[is_polygon, None])
    columns = {}
    for name in frame.columns.drop("geometry"):
        values = frame[name].infer_objects()
        output_name = to_shapefile_column_name(name) if suffix == ".shp" else str(name)
        # pandas holds dates, and booleans or integers with a null, as objects.
        is_typed = pd.api.types.infer_dtype(values) in ("date", "boolean", "integer")
        if values.dtype.kind in "OSU" and not is_typed:
            columns[output_name] = pa.array(values.astype("string"), pa.string())
        else:
            columns[output_name] = pa.array(values)
    return pa.table({**columns, "geometry": pa.array(shapely.to_wkb(geometries), pa.binary())})


def _write_parquet(
    path: Path, tables: Iterator[pa.Table], schema: pa.Schema, crs: CRS | None, geometry_type: str
) -> None:
    column_metadata = {
        "encoding": "WKB",
        "geometry_types": [] if geometry_type == "Unknown" else [geometry_type],
        # An explicit null, because in GeoParquet an absent CRS means longitude and latitude.
        "crs": crs.to_json_dict() if crs else None,
    }
    metadata = {
        "version": "1.0.0",
        "primary_column": "geometry",
        "columns": {"geometry": column_metadata},
    }
    with pq.ParquetWriter(path, schema.with_metadata({"geo": json.dumps(metadata)})) as writer:
        for table in tables:
            writer.write_table(table)


def _write_ogr(
    path: Path,
    tables: Iterator[pa.Table],
    schema: pa.Schema,
    crs: CRS | None,
    geometry_type: str,
    layer: str | None,
) -> None:
    errors: list[BaseException] = []

    def iter_batches() -> Iterator[pa.RecordBatch]:
        # Exceptions are deferred, because GDAL would reduce one to a message, or would leave a
        # truncated but readable file.
        try:
            for table in tables:
                yield from table.to_batches()
        except GeneratorExit:
            raise
        except BaseException as error:
            errors.append(error)

    try:
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "'crs' was not provided")
            pyogrio.write_arrow(
                pa.RecordBatchReader.from_batches(schema, iter_batches()),
                path,
                layer=layer,
                geometry_name="geometry",
                geometry_type=geometry_type,
                crs=crs.to_wkt() if crs else None,
                **_OGR_OPTIONS[path.suffix.lower()],
            )
    except GIS_ERRORS as error:
        errors.append(OutputError(f"Cannot write {path.name}: {error}"))
    if errors:
        raise errors[0]
    for message in dict.fromkeys(str(warning.message) for warning in caught_warnings):
        if "not successfully written" in message:  # GDAL reports a lost value as a warning.
            raise OutputError(f"Cannot write {path.name}. Is the disk full? {message}")
        logger.warning("%s: %s", path.name, message)


def _write_csv(path: Path, frames: Iterator[pd.DataFrame]) -> None:
    """Write UTF-8. Unless it is all ASCII, it starts with the byte order mark that Excel needs."""
    has_bom = needs_bom = False
    with path.open("wb") as file:
        for index, frame in enumerate(frames):
            table = _quote_formulas(pd.DataFrame(frame).drop(columns="geometry", errors="ignore"))
            if "geometry" in frame:
                table["geometry"] = shapely.to_wkt(frame["geometry"].to_numpy(), 9)
            header = [re.sub(_FORMULA_PATTERN, "'", str(name)) for name in table.columns]
            text = table.to_csv(header=index == 0 and header, index=False, lineterminator="\n")
            needs_bom |= not text.isascii()
            if index == 0 and needs_bom:
                file.write(codecs.BOM_UTF8)
                has_bom = True
            file.write(text.encode())
    if needs_bom and not has_bom:
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("wb") as target,
            path.open("rb") as source,
        ):
            target.write(codecs.BOM_UTF8)
            shutil.copyfileobj(source, target)


def _quote_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to any text that a spreadsheet would evaluate as a formula."""
    columns = {}
    for name in table:
        values = table[name]
        if pd.api.types.is_string_dtype(values.dropna()):
            values = values.astype(object).replace(_FORMULA_PATTERN, "'", regex=True)
        columns[name] = values
    return pd.DataFrame(columns)


def _is_complete(
    path: Path, layer: str | None, column_count: int, row_count: int, geometry_count: int
) -> bool:
    """Return whether a file has `row_count` rows, and for OGR formats its columns and geometry."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return pq.read_metadata(path).num_rows == row_count
    if path.suffix.lower() == ".csv":
        with pd.read_csv(path, usecols=[0], dtype=str, chunksize=2**16) as chunks:
            return sum(map(len, chunks)) == row_count
    rows_read = geometries_read = 0
    dataset = to_gdal_path(path)
    with pyogrio.open_arrow(dataset, layer, use_pyarrow=True, batch_size=8192) as (_, batches):
        for batch in batches:
            if batch.num_columns >= column_count:
                rows_read += len(batch)
            geometries_read += len(batch) - batch.columns[-1].null_count
    return rows_read == row_count and geometries_read >= geometry_count
