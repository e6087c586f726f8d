"""Discovery of the raster files in a directory, a zip archive or a list file."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import rasterio
import shapely
from rasterio.drivers import raster_driver_extensions
from rasterio.warp import transform_bounds

from deepscan.errors import InputError
from deepscan.raster.bands import RGB
from deepscan.raster.coordinates import compute_footprint
from deepscan.raster.gdal import GDAL_ERRORS, gdal_session
from deepscan.raster.profile import RasterProfile
from deepscan.raster.sources import (
    CLASSES_SUFFIX,
    NON_FILE_PATTERN,
    PLOT_MARKER,
    PROBABILITIES_SUFFIX,
    RASTER_SUFFIXES,
    RUN_SUFFIX,
    SIDECAR_SUFFIX,
)
from deepscan.system.parsing import check_listed_path, read_text

PATH_LIST_SUFFIXES = (".txt", ".csv")

#: Matches raster sidecars and known non-raster formats. GDAL is tried on any other file.
_NON_RASTER_PATTERN = re.compile(
    r"\.(ovr|aux|rrd|msk|hdr|xml|prj|wld|(?!raw|ecw|arw)\w\ww|(tiff?|jpe?g|png)w|tab|rp[bc]|imd|stx|qml|qg[sz]|"
    r"sh[px]|dbf|cpg|qix|sb[nx]|fgb|(geo)?parquet|(geo)?json|kml|la[sz]|[ct]sv|txt|md|log|ya?ml|"
    r"html?|pdf|svg|docx?|xlsx?|ipynb|py|r|sbatch|pth?|ckpt|safetensors|db|ini|bak)$"
    r"|(?<!hdr)\.adf$",
    re.IGNORECASE,
)
#: Matches the image formats for which rasterio's build of GDAL may have no driver.
_UNSUPPORTED_IMAGE_PATTERN = re.compile(
    r"\.(ecw|sid|hei[cf]|avif|jxl|dng|cr[23]|nef|arw|raf|orf|rw2|iiq)$", re.IGNORECASE
)
_ARCHIVE_PATTERN = re.compile(r"\.(zip|tar|tgz|gz|bz2|xz|7z|rar)$", re.IGNORECASE)
#: Matches the file name of a Planet usable-data mask, whose bands may be unnamed.
_QUALITY_MASK_PATTERN = re.compile(r"_udm2?(_\w+)?\.\w+$", re.IGNORECASE)
#: A file with an extension of one of these drivers is a raster even if it fails to open.
_RASTER_ONLY_DRIVERS = ("NITF", "netCDF", "HDF5", "EHdr", "GIF", "PCIDSK", "KEA", "ERS")
#: The names of the path column of a list file, in order of priority.
_PATH_COLUMNS = ("image_path", "path", "image", "filename", "file")
#: The header of a list file must be within this many lines of the start.
_MAX_HEADER_LINES = 20

_ARCHIVE_SKIP_REASON = "left out, being an archive. Unpack it, or pass a zip by name"
_UNSUPPORTED_SKIP_REASON = "left out, since GDAL cannot read it here. Save it as a TIFF"
_AUXILIARY_SKIP_REASON = (
    "left out: a surface model, mask or other layer beside colour imagery. "
    "To use it, pass it by name"
)


class RasterListing(NamedTuple):
    """The result of `filter_raster_files`.

    Attributes:
        rasters: The sorted paths of the rasters.
        skipped: The reason for skipping each file that may contain imagery, by path.
    """

    rasters: list[str]
    skipped: dict[str, str]


def iter_files(directory: Path) -> Iterator[str]:
    """Yield the path of every non-hidden file and Zarr store under `directory`, recursively.

    Symbolic links are followed, but each real directory is visited only once.
    """
    visited = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        is_zarr_store = parent.lower().endswith(".zarr")
        if is_zarr_store:
            yield parent
        if is_zarr_store or real_path in visited:
            subdirectories.clear()
        else:
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            yield from (str(Path(parent, name)) for name in file_names if not name.startswith("."))
        visited.add(real_path)


def filter_raster_files(paths: Iterable[str], gdal_prefix: str = "") -> RasterListing:
    """Select the rasters in `paths`, except deepscan's outputs and the tiles that a VRT covers.

    A corrupt raster is selected too, so that reading it reports the error with its name.

    Args:
        paths: File paths, or the names of zip members.
        gdal_prefix: Prepended to each path to open it, such as "/vsizip/survey.zip/".
    """
    rasters, skipped = [], {}
    for path in sorted(paths, key=Path):
        if _NON_RASTER_PATTERN.search(path) or _is_deepscan_output(Path(path)):
            continue
        if _ARCHIVE_PATTERN.search(path):
            skipped[path] = _ARCHIVE_SKIP_REASON
        elif Path(path).suffix.lower() in RASTER_SUFFIXES or _probe_raster(gdal_prefix + path):
            rasters.append(path)
        elif _UNSUPPORTED_IMAGE_PATTERN.search(path):
            skipped[path] = _UNSUPPORTED_SKIP_REASON

    vrt_paths = [gdal_prefix + path for path in rasters if path.lower().endswith(".vrt")]
    vrt_tiles = {tile for vrt_path in vrt_paths for tile in _list_vrt_tiles(vrt_path)}
    if vrt_tiles:
        rasters = [path for path in rasters if Path(gdal_prefix + path).resolve() not in vrt_tiles]
    return RasterListing(rasters, skipped)


def find_auxiliary_rasters(profiles: Sequence[RasterProfile]) -> dict[str, str]:
    """Find the discovered layers that accompany color imagery, such as a surface model or a mask.

    An 8-bit raster may be a grayscale photo, so it is auxiliary only if its center lies on color
    imagery, as that of a hillshade does.

    Returns:
        The reason for skipping each such raster, by source name.
    """
    color_profiles, candidates = [], []
    for profile in profiles:
        if (profile.band_count >= 3 or profile.palette is not None) and not _is_data_layer(profile):
            color_profiles.append(profile)
        elif profile.source.is_discovered:
            candidates.append(profile)
    if not (color_profiles and candidates):
        return {}

    crs = next((profile.crs for profile in color_profiles if profile.crs), None)
    color_footprints = shapely.STRtree(
        [
            compute_footprint(profile, crs)
            for profile in color_profiles
            if crs and profile.crs == crs
        ]
    )

    def is_on_color_imagery(profile: RasterProfile) -> bool:
        if not crs or profile.crs != crs:
            return False
        return len(color_footprints.query(compute_footprint(profile, crs).centroid)) > 0

    return {
        profile.source.name: _AUXILIARY_SKIP_REASON
        for profile in candidates
        if profile.dtype != "uint8" or _is_data_layer(profile) or is_on_color_imagery(profile)
    }


def _is_data_layer(profile: RasterProfile) -> bool:
    """Return whether a raster is named as quality flags, heights or indices, and has no color."""
    colors = set(profile.band_colors)
    if _QUALITY_MASK_PATTERN.search(profile.source.name):
        return True
    return colors.isdisjoint(RGB) and not colors.isdisjoint(("quality", "height", "an index"))


def read_path_list(list_path: Path) -> Iterator[str]:
    """Yield the distinct entries of a `.txt` or `.csv` list of rasters, in order.

    The file has one path or URL per line, or a header with a column such as `image_path`. A
    relative path is resolved against the directory of the list, or else the working directory.

    Raises:
        InputError: The file is not UTF-8 or is empty, or an entry is missing, ambiguous or another
            list.
    """
    try:
        cells = _extract_path_column(read_text(list_path).splitlines())
    except csv.Error as error:
        raise InputError(f"{list_path} is not a valid list of rasters: {error}.") from None
    cells = [cell.strip().strip('"').strip() for cell in cells]
    entries = dict.fromkeys(cell for cell in cells if cell and not _is_comment(cell, list_path))
    if not entries:
        raise InputError(f"{list_path} lists no raster.")
    for entry in entries:
        yield _resolve_list_entry(entry, list_path)


def _is_deepscan_output(path: Path) -> bool:
    """Return whether `path` is a class map, a plot, or a file in a run directory."""
    if path.name.endswith((CLASSES_SUFFIX, PROBABILITIES_SUFFIX)) or RUN_SUFFIX in str(path):
        return True
    if any(Path(f"{path}{suffix}").exists() for suffix in (SIDECAR_SUFFIX, RUN_SUFFIX)):
        return True
    if path.suffix.lower() in (".png", ".jpg", ".jpeg"):
        with suppress(OSError), path.open("rb") as file:
            return PLOT_MARKER.encode() in file.read(256)
    return False


def _probe_raster(path: str) -> bool:
    """Return whether GDAL opens `path`, or its extension shows that it is a corrupt raster."""
    if not path.startswith("/vsi") and not (Path(path).is_file() or Path(path).is_dir()):
        return False  # Opening a named pipe would block indefinitely.
    try:
        with gdal_session, rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"), rasterio.open(path):
            return True
    except (*GDAL_ERRORS, UnicodeError):
        extension = Path(path).suffix.lower().removeprefix(".")
        return raster_driver_extensions().get(extension) in _RASTER_ONLY_DRIVERS


def _list_vrt_tiles(vrt_path: str) -> list[Path]:
    """List the resolved paths of the source rasters that a VRT covers entirely."""
    try:
        with gdal_session, rasterio.open(vrt_path) as vrt:
            paths = [path for path in vrt.files[1:] if not _NON_RASTER_PATTERN.search(path)]
            return [Path(path).resolve() for path in paths if _is_covered_by_vrt(path, vrt)]
    except (*GDAL_ERRORS, rasterio.errors.CRSError, UnicodeError):
        return []  # Reading the VRT reports the error with its name.


def _is_covered_by_vrt(path: str, vrt: rasterio.DatasetReader) -> bool:
    """Return whether the bounds of `vrt` contain those of the raster, to within two pixels."""
    with rasterio.open(path) as tile:
        bounds = tile.bounds
        if tile.crs != vrt.crs:
            bounds = transform_bounds(tile.crs, vrt.crs, *bounds)
    return shapely.box(*vrt.bounds).buffer(2 * max(vrt.res)).covers(shapely.box(*bounds))


def _extract_path_column(lines: list[str]) -> list[str]:
    """Return the cells of the path column, or the whole lines if there is no header."""
    for line_index, line in enumerate(lines[:_MAX_HEADER_LINES]):
        delimiter = max(",;\t|", key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        column_names = [re.sub(r"[\s-]", "_", cell.strip().lower()) for cell in cells]
        path_column = next((name for name in _PATH_COLUMNS if name in column_names), None)
        if path_column is None:
            continue
        body = lines[line_index + 1 :]
        if len(column_names) == 1:
            return body
        column_index = column_names.index(path_column)
        rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
        return [row[column_index] for row in rows if len(row) > column_index]
    return [line.rstrip(",; \t") for line in lines]


def _is_comment(entry: str, list_path: Path) -> bool:
    """Return whether `entry` starts with "#" and is not the name of an existing file."""
    if not entry.startswith("#"):
        return False
    return not (os.path.exists(list_path.parent / entry) or os.path.exists(entry))  # noqa: PTH110


def _resolve_list_entry(entry: str, list_path: Path) -> str:
    check_listed_path(entry, list_path)
    if Path(entry).suffix.lower() in PATH_LIST_SUFFIXES:
        raise InputError(f"{list_path} lists another list, {entry}. List the rasters themselves.")
    if NON_FILE_PATTERN.match(entry) or os.path.expanduser(entry) != entry:  # noqa: PTH111
        return entry
    from_list, from_cwd = list_path.parent / entry, Path(entry)
    if from_list.exists():
        if from_cwd.exists() and not from_list.samefile(from_cwd):
            raise InputError(
                f"{list_path} lists {entry}, which could be {from_list} or {from_cwd.absolute()}. "
                "Write the full path."
            )
        return str(from_list)
    if any(parent.suffix == ".zip" and parent.is_file() for parent in from_list.parents):
        return str(from_list)
    if from_cwd.exists():
        return entry
    raise InputError(
        f"{list_path} lists {entry!r}, which does not exist. A list has one path on each line, "
        "or a column named image_path."
    )
