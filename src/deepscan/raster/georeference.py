"""The georeference of a raster from its tags and sidecar files."""

import os
import sys
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

from affine import Affine
from rasterio import DatasetReader
from rasterio.crs import CRS
from rasterio.errors import CRSError

from deepscan.errors import RasterError
from deepscan.geo.crs import is_datum_unknown
from deepscan.raster.provenance import Provenance
from deepscan.raster.remote_files import read_remote_sibling
from deepscan.raster.sources import RasterSource, list_zip_members

NOT_GEOREFERENCED = Provenance("tag", "not georeferenced, so results are in pixels")

#: A projected CRS whose pixels are smaller than this, in its own unit, really has degrees.
_MIN_PROJECTED_PIXEL_SIZE = 5e-4


class Georeference(NamedTuple):
    """The position of a raster on the map.

    Attributes:
        transform: From raster pixels to map coordinates. The identity if there is none.
        crs: The CRS of the map coordinates as WKT, or `None` if it is unknown.
        provenance: The source of `crs`, or the reason for its absence.
    """

    transform: Affine
    crs: str | None
    provenance: Provenance


def read_georeference(source: RasterSource, dataset: DatasetReader) -> Georeference:
    """Read the georeference of `dataset`, and complete it from the sidecar files that GDAL missed.

    These are an `.aux.xml`, a world file and a `.prj`. Local names match in any letter case.

    Raises:
        RasterError: A sidecar file is malformed, or its download failed.
    """
    transform, crs = dataset.transform, dataset.crs
    if transform.is_degenerate:  # Some drivers, such as PNM, return an uninitialized transform.
        transform = Affine.identity()
    if transform.is_identity or not crs:
        transform, crs = _merge_aux_xml(source, transform, crs)
    if transform.is_identity:
        transform = _read_world_file(source)
    if transform.is_identity:
        if not source.is_remote and (dataset.gcps[0] or dataset.rpcs):
            text = (
                "placed only by control points or RPCs, so results are in pixels. For map "
                "coordinates, rectify it first with gdalwarp"
            )
            return Georeference(transform, None, Provenance("assumed", text, is_uncertain=True))
        return Georeference(transform, None, NOT_GEOREFERENCED)

    provenance = Provenance("tag", "stated in the file")
    if not crs:
        crs, provenance = _read_prj_file(source)
    if crs and _is_crs_contradicted(crs, transform):
        text = "its coordinates do not fit its stated CRS. Name the right one as image_crs"
        return Georeference(transform, None, Provenance("assumed", text, is_uncertain=True))
    if crs and is_datum_unknown(crs.to_wkt()):
        text = (
            "its CRS has no known datum, so positions in any other CRS can be hundreds of metres "
            "off. Name its EPSG code with image_crs"
        )
        provenance = Provenance("assumed", text, is_uncertain=True)
    # Interning stores one WKT string for all the tiles of a survey.
    return Georeference(transform, sys.intern(crs.to_wkt()) if crs else None, provenance)


def _is_crs_contradicted(crs: CRS, transform: Affine) -> bool:
    """Return whether `transform` is in degrees under a projected `crs`, or the reverse."""
    if crs.is_geographic:
        return abs(transform.f) > 180  # No latitude, even in grads or with a margin.
    has_degree_origin = abs(transform.c) <= 360 and abs(transform.f) <= 90
    pixel_size = abs(transform.determinant) ** 0.5
    return crs.is_projected and has_degree_origin and pixel_size < _MIN_PROJECTED_PIXEL_SIZE


def _merge_aux_xml(
    source: RasterSource, transform: Affine, crs: CRS | None
) -> tuple[Affine, CRS | None]:
    """Replace an identity `transform` and a missing `crs` with those in the `.aux.xml`, if any."""
    text = _read_sidecar(source, ".aux.xml", append=True)
    if not text:
        return transform, crs
    try:
        root = ElementTree.fromstring(text)
        if transform.is_identity and (coefficients := root.findtext("GeoTransform")):
            transform = Affine.from_gdal(*map(float, coefficients.split(",")))
        if not crs and (srs := root.findtext("SRS")):
            crs = CRS.from_user_input(srs)
    except (ElementTree.ParseError, ValueError, TypeError) as error:
        raise RasterError(f"The .aux.xml beside {source} is damaged: {error}.") from None
    return transform, crs


def _read_world_file(source: RasterSource) -> Affine:
    """Return the transform in the raster's world file, or the identity if there is none."""
    extension = PurePosixPath(source.name.partition("?")[0]).suffix.lower()
    short_extension = extension.replace("jpeg", "jpg").replace("tiff", "tif")
    # For ".tiff", these are ".tfw", ".tiffw", ".tifw" and ".wld".
    suffixes = f"{extension[:2]}{extension[-1:]}w", f"{extension}w", f"{short_extension}w", ".wld"
    transform = Affine.identity()
    for suffix in dict.fromkeys(suffixes):
        text = _read_sidecar(source, suffix)
        if text is None:
            continue
        try:
            a, d, b, e, x, y = map(float, text.replace(",", ".").split())
        except ValueError:
            raise RasterError(f"The {suffix} beside {source} should hold six numbers.") from None
        # (x, y) is the center of the first pixel, and a transform refers to its corner.
        transform = Affine(a, b, x - (a + b) / 2, d, e, y - (d + e) / 2)
        if not transform.is_identity:
            break
    return transform


def _read_prj_file(source: RasterSource) -> tuple[CRS | None, Provenance]:
    """Return the CRS in the raster's `.prj`, or `None` if that is missing or cannot be parsed."""
    crs = None
    if prj := _read_sidecar(source, ".prj") or _read_sidecar(source, ".prj", append=True):
        with suppress(CRSError):
            crs = CRS.from_user_input(prj.strip())
    if not crs:
        text = "it has map coordinates, but no CRS that can be read. Name it with image_crs"
        return None, Provenance("assumed", text, is_uncertain=True)
    if _read_sidecar(source, ".shx") is not None:
        text = "its CRS is taken from a Shapefile's .prj of the same name. Check that it fits"
        return crs, Provenance("assumed", text, is_uncertain=True)
    return crs, Provenance("tag", "stated in the .prj beside it")


def _read_sidecar(source: RasterSource, suffix: str, *, append: bool = False) -> str | None:
    """Read a sidecar file from the raster's directory, zip archive or server.

    Args:
        source: The raster.
        suffix: The suffix of the sidecar file.
        append: Append `suffix` to the raster's extension instead of replacing it.

    Returns:
        The text, or `None` if there is no such file.
    """

    def get_sidecar_name(path: str) -> str:
        return (path if append else os.path.splitext(path)[0]) + suffix  # noqa: PTH122

    content = None
    if source.is_remote:
        content = read_remote_sibling(str(source.path), get_sidecar_name)
    elif source.file and source.zip_member:
        names = _list_casefolded_names(source.file, source.file.stat().st_mtime_ns)
        if member := names.get(get_sidecar_name(source.zip_member).casefold()):
            content = replace(source, zip_member=member).read_bytes()
    elif source.file:
        directory = source.file.parent
        names = _list_casefolded_names(directory, directory.stat().st_mtime_ns)
        name = get_sidecar_name(source.file.name)
        path = directory / names.get(name.casefold(), name)
        if path.is_file():
            content = path.read_bytes()
    return None if content is None else content.decode("utf-8-sig", "replace")


@lru_cache(maxsize=8)
def _list_casefolded_names(container: Path, _mtime_ns: int) -> dict[str, str]:
    """Index a directory or zip archive by casefolded name. `_mtime_ns` invalidates the cache."""
    if container.is_dir():
        return {path.name.casefold(): path.name for path in container.iterdir()}
    with zipfile.ZipFile(container) as archive:
        return {name.casefold(): name for name in list_zip_members(archive)}
