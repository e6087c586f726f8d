"""Reading a layer with its feature IDs, and with each attribute in the type that it is stored in.

By default GeoPandas drops a primary key, reads integers and booleans as floats if one is null, and
reads dates as timestamps.
"""

from pathlib import Path

import geopandas as gpd
import pandas as pd
import pyarrow as pa
import pyogrio

from deepscan.io.vector import (
    GEOJSON_SUFFIXES,
    KML_SUFFIXES,
    PARQUET_SUFFIXES,
    read_geojson_ids,
    to_gdal_path,
)

_DATE_DTYPE = pd.ArrowDtype(pa.date32())
_DTYPE_BY_ARROW_TYPE = {
    **dict.fromkeys((pa.int8(), pa.int16(), pa.int32(), pa.int64()), pd.Int64Dtype()),
    **dict.fromkeys((pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()), pd.UInt64Dtype()),
    pa.bool_(): pd.BooleanDtype(),
    pa.date32(): _DATE_DTYPE,
}
#: From this magnitude on, float64 cannot represent every integer.
_MAX_EXACT_INTEGER = 2**53
#: The columns that GDAL adds to every KML layer: display options, and fields that may be unused.
_KML_DISPLAY_COLUMNS = ["altitudeMode", "tessellate", "extrude", "visibility", "drawOrder", "icon"]
_KML_OPTIONAL_COLUMNS = ["id", "Name", "description", "timestamp", "begin", "end"]


def read_typed_layer(path: Path, layer: str | None) -> gpd.GeoDataFrame:
    """Read one layer with nullable integers, nullable booleans and dates.

    Stored feature IDs follow the attributes, under the name of the primary key, or `id` for
    GeoJSON. If the layer has no other attribute, they are also its column `plot`.
    """
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return gpd.read_parquet(path, to_pandas_kwargs={"types_mapper": _DTYPE_BY_ARROW_TYPE.get})
    dataset = to_gdal_path(path)
    # Without this option, GDAL reads a Shapefile's integers of 19 digits as floats.
    options = {"ADJUST_TYPE": "YES"} if suffix == ".shp" else {}
    info = pyogrio.read_info(dataset, layer=layer, **options)
    if info["driver"] == "GeoJSON":
        options["DATE_AS_STRING"] = "YES"  # GDAL would take a code such as 10-11-12 for a date.
    frame = gpd.read_file(dataset, layer=layer, fid_as_index=True, on_invalid="fix", **options)

    for name, dtype in zip(info["fields"], map(str, info["dtypes"]), strict=True):
        if name not in frame:
            continue
        column = frame[name]
        if dtype == "bool":
            frame[name] = column.astype("boolean")
        elif dtype.startswith("datetime64"):
            frame[name] = _parse_dates(column, has_time=dtype != "datetime64[D]")
        elif dtype.startswith("int"):
            if column.dtype.kind == "f" and (column.abs() >= _MAX_EXACT_INTEGER).any():
                # Without its nulls, the column is not converted to floats.
                column = pyogrio.read_dataframe(
                    dataset, layer, fids=column.dropna().index, fid_as_index=True, **options
                )[name]
            frame[name] = column.astype("Int64")

    key_name, keys = info["fid_column"], frame.index.tolist()
    frame = frame.reset_index(drop=True)
    if suffix in KML_SUFFIXES:
        unused = [name for name in frame.filter(_KML_OPTIONAL_COLUMNS) if frame[name].isna().all()]
        return frame.drop(columns=[*_KML_DISPLAY_COLUMNS, *unused], errors="ignore")
    if suffix in GEOJSON_SUFFIXES:
        # GDAL renumbers IDs that are missing or repeated, and hides them behind a property `id`.
        return _add_ids(frame, "id", read_geojson_ids(path))
    if info["driver"] == "GeoJSONSeq" and keys != list(range(len(keys))):
        key_name = "id"
    return _add_ids(frame, key_name, keys) if key_name else frame


def _parse_dates(column: pd.Series, *, has_time: bool) -> pd.Series:
    """Convert timestamps or ISO 8601 text to dates or timestamps. Other text is unchanged."""
    if column.dtype.kind != "M":
        if not column.dropna().astype("str").str.match(r"\d{4}-\d\d-\d\d").all():
            return column
        try:
            column = pd.to_datetime(column, format="ISO8601")
        except ValueError:  # The UTC offsets differ, or a date does not exist.
            return column
    return column if has_time else column.astype(_DATE_DTYPE)


def _add_ids(frame: gpd.GeoDataFrame, name: str, ids: list[object]) -> gpd.GeoDataFrame:
    """Add `ids` as the column `name`, or as `feature_id` if another attribute has that name."""
    if len(ids) != len(frame) or all(value is None for value in ids):
        return frame
    are_integers = all(isinstance(value, int | None) and abs(value or 0) < 2**63 for value in ids)
    column = pd.Series(ids, dtype="Int64" if are_integers else "str")
    if name in frame and frame[name].astype("string").equals(column.astype("string")):
        return frame
    if name.lower() in frame.columns.str.lower():
        name = "feature_id"
    if len(frame.columns) == 1 and name.lower() != "plot":
        frame = frame.assign(plot=column)
    return frame.assign(**{name: column})
