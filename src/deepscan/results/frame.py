"""The GeoDataFrame subclass that `predict_tile` returns, which preserves its metadata."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import geopandas as gpd
import pandas as pd
import pyogrio

from deepscan.errors import OutputError
from deepscan.geo.crs import get_crs_wkt, reproject_frame
from deepscan.io.sidecar import get_sidecar_path, read_sidecar, write_sidecar
from deepscan.io.vector import VECTOR_SUFFIXES
from deepscan.io.writer import (
    GEOJSON_OPTIONS,
    get_driver_name,
    resolve_output_crs,
    save_frame,
    to_layer_name,
    to_shapefile_column_name,
)
from deepscan.raster.sources import NON_FILE_PATTERN
from deepscan.results.metadata import ResultMetadata, disambiguate_image_names
from deepscan.settings.base import PathLike

#: GeoPandas options, with their values in lower case, that deepscan's writer also satisfies.
_SUPPORTED_OPTIONS = {
    ("index", "false"),
    ("encoding", "utf-8"),
    ("engine", "pyogrio"),
    ("mode", "w"),
}


class ResultFrame(gpd.GeoDataFrame):
    """Detections whose metadata survives `merge` and `concat`, and is saved as a sidecar."""

    def __finalize__(self, other: Any, method: str | None = None, **options: object) -> Self:
        result = super().__finalize__(other, method, **options)
        if method in ("merge", "concat"):
            metadata = [ResultMetadata.from_attrs(frame.attrs) for frame in other.input_objs]
            if method == "concat":
                metadata = result._rename_ambiguous_images(other.input_objs, metadata)
            result.attrs |= ResultMetadata.merge(metadata).to_attrs()
        return result

    def _rename_ambiguous_images(
        self, parts: Sequence[pd.DataFrame], metadata: list[ResultMetadata]
    ) -> list[ResultMetadata]:
        """Give distinct names to different rasters that `parts` call the same, in place.

        Args:
            parts: The frames that were concatenated into this one.
            metadata: The metadata of each part, which is returned with the new names.
        """
        new_names = disambiguate_image_names(metadata)
        is_stacked = sum(map(len, parts)) == len(self) and list(self).count("image_path") == 1
        if not (any(new_names) and is_stacked):
            return metadata
        names, start = self["image_path"].to_numpy(object, copy=True), 0
        for part, part_names in zip(parts, new_names, strict=True):
            rows = slice(start, start + len(part))
            names[rows] = [part_names.get(name, name) for name in names[rows]]
            start = rows.stop
        self["image_path"] = pd.array(names, dtype="str")
        return list(map(ResultMetadata.rename_images, metadata, new_names, strict=True))

    def to_file(
        self, filename: PathLike, driver: str | None = None, *args: object, **options: object
    ) -> None:
        """Write the rows and their sidecar, in the format that the suffix of `filename` denotes.

        The file is the same as `predict_to_file` writes. With another driver or further arguments,
        `GeoDataFrame.to_file` writes it instead.

        Raises:
            OutputError: The format cannot be inferred, or does not support the arguments.
        """
        path = _to_local_path(filename)
        frame = gpd.GeoDataFrame(self)
        suffix_driver = get_driver_name(path.suffix.lower()) if path else None
        if path and suffix_driver and (driver or suffix_driver).lower() == suffix_driver.lower():
            if not args and _supports_options(options):
                if options.get("index") is False:
                    frame = frame.reset_index(drop=True)
                self._write_sidecar(path, save_frame(frame, path))
                return
            if suffix_driver in ("Parquet", "CSV"):
                raise OutputError(
                    f"to_file takes no further options for {path.name}. "
                    f"Use to_{suffix_driver.lower()}."
                )

        crs = get_crs_wkt(self)
        if path and path.suffix and not driver:
            driver = suffix_driver or _detect_driver(path)
        if path and driver == "GeoJSON" and "crs" not in options:
            crs = resolve_output_crs(path.with_suffix(".geojson"), crs, is_explicit=False)
            frame = reproject_frame(frame, crs)
            if "layer_options" not in options:
                options = GEOJSON_OPTIONS | {name.lower(): value for name, value in options.items()}
        default_layer = {"layer": to_layer_name(path)} if path and driver == "GPKG" else {}
        if driver == "ESRI Shapefile" and "schema" not in options:
            frame = frame.rename(columns=to_shapefile_column_name)
        frame.to_file(filename, driver, *args, **(default_layer | options))

        if not (path and path.is_file()):
            return
        if "layer" in options and len(gpd.list_layers(path)) > 1:
            return  # A sidecar describes a whole file, not one of several layers.
        is_append = bool(options.get("append", options.get("mode") == "a"))
        self._write_sidecar(path, crs, is_append)

    def to_parquet(self, path: PathLike, *args: object, **options: object) -> None:
        """Write the rows with `GeoDataFrame.to_parquet`, and write their sidecar."""
        frame = gpd.GeoDataFrame(self)
        # pandas stores `attrs` in the file, and the raster records contain absolute local paths.
        frame.attrs = {key: value for key, value in self.attrs.items() if key != "rasters"}
        frame.to_parquet(path, *args, **options)
        local_path = _to_local_path(path)
        if local_path and local_path.is_file():
            self._write_sidecar(local_path, get_crs_wkt(self))

    def _write_sidecar(self, output: Path, crs: str | None, is_append: bool = False) -> None:
        """Write or update the sidecar of `output`, whose rows are in `crs`."""
        sidecar_path = get_sidecar_path(output)
        metadata = ResultMetadata.from_attrs(self.attrs).to_crs(crs)
        row_count = len(self)
        if is_append:
            sidecar = read_sidecar(sidecar_path)
            metadata = ResultMetadata.merge(
                [ResultMetadata.from_sidecar(output, sidecar), metadata]
            )
            row_count += sidecar.get("summary", {}).get("detections", 0)
        if metadata.images is None or "image_path" not in self:
            # An existing sidecar would describe the file that was replaced.
            sidecar_path.unlink(missing_ok=True)
            return
        content = metadata.to_sidecar(output) | {"summary": {"detections": row_count}}
        write_sidecar(sidecar_path, content)


def _supports_options(options: Mapping[str, object]) -> bool:
    return all((name, str(value).lower()) in _SUPPORTED_OPTIONS for name, value in options.items())


def _detect_driver(path: Path) -> str:
    """Infer a GDAL driver. For an unknown suffix, GeoPandas would write a Shapefile directory."""
    if path.suffix.lower() == ".json":
        return "GeoJSON"
    try:
        return pyogrio.detect_write_driver(str(path))
    except ValueError:
        raise OutputError(
            f"Cannot tell a format from {path.name}. Use {', '.join(VECTOR_SUFFIXES)}, or name a "
            "driver."
        ) from None


def _to_local_path(target: object) -> Path | None:
    """Return `target` as a path, or `None` if it is a file object or an address."""
    if not isinstance(target, str | os.PathLike) or NON_FILE_PATTERN.match(os.fspath(target)):
        return None
    return Path(str(target)).expanduser()
