"""Resolution of the user's inputs (paths, URLs, patterns, arrays, datasets) to `RasterSource`s."""

import glob
import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.io import DatasetReaderBase, MemoryFile
from rasterio.vrt import WarpedVRT

from deepscan.errors import InputError
from deepscan.geo.geometry import Array
from deepscan.raster.bands import has_mask_band, identify_band_colors, read_band_encodings
from deepscan.raster.discovery import (
    PATH_LIST_SUFFIXES,
    RasterListing,
    filter_raster_files,
    iter_files,
    read_path_list,
)
from deepscan.raster.sources import (
    NON_FILE_PATTERN,
    DatasetMetadata,
    RasterSource,
    list_zip_members,
)
from deepscan.urls import get_registered_url, is_redacted, redact_url, register_url, unregister_url

#: The PIL modes whose arrays can be used without a conversion.
_NATIVE_PIL_MODES = ("RGB", "RGBA", "L", "I", "I;16", "F")
#: Matches the zip members that are directories, hidden files, or inside a hidden directory.
_IGNORED_MEMBER_PATTERN = re.compile(r"(^|/)(\.|$)")


class ResolvedInputs(NamedTuple):
    """The result of `resolve_inputs`.

    Attributes:
        sources: The images, in input order.
        skipped: The reason for skipping each discovered file that may contain imagery, by name.
    """

    sources: list[RasterSource]
    skipped: dict[str, str]


def resolve_inputs(inputs: object) -> ResolvedInputs:
    """Expand `inputs` to a list of images, in which each file occurs once.

    Args:
        inputs: A `RasterLike`: a file, directory, zip archive, list file, glob pattern, URL, array,
            PIL image or open rasterio dataset, or an iterable of these.

    Raises:
        InputError: `inputs` is empty, or an item is missing, has an unsupported type, or contains
            no raster.
    """
    is_collection = (
        isinstance(inputs, Iterable) and not isinstance(inputs, str) and not _is_image_data(inputs)
    )
    items = cast(Iterable[object], inputs) if is_collection else [inputs]
    sources: dict[object, RasterSource] = {}
    skipped: dict[str, str] = {}
    for index, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            for source in _resolve_path(os.fspath(item), skipped):
                local_path = source.absolute_path
                key = os.path.realpath(local_path) if local_path else source.name
                sources.setdefault(key, source)
        else:
            sources[index] = _resolve_object(item, f"image_{index}" if is_collection else "")
    if not sources:
        raise InputError("No input was given. Pass a raster, a folder of rasters, or an array.")
    return ResolvedInputs(list(sources.values()), skipped)


def resolve_sources(inputs: object) -> list[RasterSource]:
    """Expand `inputs` like `resolve_inputs`, and discard the record of skipped files."""
    return resolve_inputs(inputs).sources


def find_enclosing_zip(path: Path) -> Path | None:
    """Return the zip archive that is `path` or a parent of it, as in `delivery.zip/ortho.tif`."""
    for candidate in (path, *path.parents):
        if candidate.suffix.lower() == ".zip" and candidate.is_file():
            return candidate
    return None


def _resolve_path(argument: str, skipped: dict[str, str]) -> list[RasterSource]:
    """Expand one path, pattern or URL, and add the files that it skips to `skipped`."""
    if NON_FILE_PATTERN.match(argument) and not os.path.exists(argument):  # noqa: PTH110 (never raises)
        url = get_registered_url(argument) if is_redacted(argument) else argument
        unregister_url(url)  # A URL without a signature replaces a signed one, which may expire.
        return [RasterSource(register_url(url), url)]
    path = Path(argument).expanduser()
    if archive_path := find_enclosing_zip(path):
        return _resolve_zip_path(argument, path, archive_path, skipped)
    if path.is_file() or (path.is_dir() and path.suffix.lower() == ".zarr"):
        if path.suffix.lower() in PATH_LIST_SUFFIXES:
            entries = read_path_list(path)
            return [source for entry in entries for source in _resolve_path(entry, skipped)]
        return [_create_file_source(argument, path)]

    if path.is_dir() and argument:
        listing = filter_raster_files(iter_files(path))
        prefix = argument if argument.endswith(("/", os.sep)) else argument + os.sep
        names = {
            file: f"{prefix}{Path(file).relative_to(path)}"
            for file in [*listing.rasters, *listing.skipped]
        }
        error_prefix = f"The folder {argument} holds"
    elif re.search(r"[*?[]", argument):
        listing = filter_raster_files(_expand_glob(path))
        names = {file: file for file in [*listing.rasters, *listing.skipped]}
        error_prefix = f"The pattern {argument} matches"
    else:
        raise InputError(f"There is no file or folder {argument!r}.")
    skipped.update(_validate_listing(listing, names, error_prefix))
    return [
        _create_file_source(names[file], Path(file), is_discovered=True) for file in listing.rasters
    ]


def _resolve_zip_path(
    argument: str, path: Path, archive_path: Path, skipped: dict[str, str]
) -> list[RasterSource]:
    """Expand `path`, which is a zip archive, or a directory or a file inside one."""
    try:
        with zipfile.ZipFile(archive_path) as archive:
            all_members = list_zip_members(archive)
    except zipfile.BadZipFile as error:
        raise InputError(f"{archive_path} is damaged: {error}. Copy it again.") from None
    members = [member for member in all_members if not _IGNORED_MEMBER_PATTERN.search(member)]
    inner_path = path.relative_to(archive_path)
    gdal_prefix = f"/vsizip/{archive_path.absolute().as_posix()}/"

    is_single_member = inner_path.as_posix() in members
    if is_single_member:
        listing = RasterListing([inner_path.as_posix()], {})
        names = {inner_path.as_posix(): argument}
    else:
        members = [member for member in members if Path(member).is_relative_to(inner_path)]
        listing = filter_raster_files(members, gdal_prefix)
        names = {
            member: f"{argument.rstrip('/')}/{Path(member).relative_to(inner_path).as_posix()}"
            for member in members
        }
    skipped.update(_validate_listing(listing, names, f"{argument} holds"))
    return [
        RasterSource(
            names[member],
            gdal_prefix + member,
            file=archive_path.absolute(),
            zip_member=member,
            is_discovered=not is_single_member,
        )
        for member in listing.rasters
    ]


def _expand_glob(pattern: Path) -> list[str]:
    """List the files that match `pattern`, in which `**/` matches any number of directories."""
    root_pattern, recursive_wildcard, file_pattern = str(pattern).partition(f"**{os.sep}")
    if not recursive_wildcard:
        return [path for path in glob.glob(root_pattern) if not Path(path).is_dir()]  # noqa: PTH207
    # A recursive `glob` would follow a cycle of symbolic links indefinitely.
    roots = glob.glob(root_pattern) if root_pattern else ["."]  # noqa: PTH207 (may be absolute)
    paths = (path for root in roots for path in iter_files(Path(root)))
    return [path for path in paths if Path(path).match(file_pattern)]


def _validate_listing(
    listing: RasterListing, names: dict[str, str], error_prefix: str
) -> dict[str, str]:
    """Require at least one raster in `listing`, and return its skipped files by display name.

    Args:
        listing: The files of one directory, zip archive or pattern.
        names: The display name of each path in `listing`.
        error_prefix: The subject and verb of the error message, such as "a.zip holds".
    """
    skipped = {_escape_file_name(names[path]): reason for path, reason in listing.skipped.items()}
    if not listing.rasters:
        message = f"{error_prefix} no raster that can be read."
        if skipped:
            name, reason = next(iter(skipped.items()))
            message += f" {name} is {reason}."
        raise InputError(message)
    return skipped


def _create_file_source(name: str, path: Path, *, is_discovered: bool = False) -> RasterSource:
    file = path.absolute()
    return RasterSource(_escape_file_name(name), str(file), file=file, is_discovered=is_discovered)


def _escape_file_name(name: str) -> str:
    """Backslash-escape the bytes of `name` that are not UTF-8, so that it can be encoded."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def _is_image_data(item: object) -> bool:
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) > 1


def _resolve_object(item: object, name: str) -> RasterSource:
    """Convert an input that is not a path. `name` is used if the input has no name itself."""
    if isinstance(item, RasterSource):
        return item
    if isinstance(item, WarpedVRT):
        with MemoryFile(ext=".vrt") as file:
            rasterio.shutil.copy(item, file.name, driver="VRT")
            return RasterSource(redact_url(item.src_dataset.name), file.read().decode())
    if isinstance(item, DatasetReaderBase):
        if item.mode == "r" and not item.name.startswith("/vsimem/"):
            return _resolve_path(item.name, {})[0]
        # Other processes cannot reopen a writable or in-memory dataset, so copy its pixels.
        crs = item.crs.to_wkt() if item.crs else None
        metadata = DatasetMetadata(
            item.transform, crs, item.nodata, identify_band_colors(item), read_band_encodings(item)
        )
        array = item.read()
        if has_mask_band(item):
            array = np.ma.masked_array(array, np.broadcast_to(item.read_masks(1) == 0, array.shape))
        return RasterSource(item.name, array=array, dataset_metadata=metadata)
    if isinstance(item, Image.Image):
        if item.mode not in _NATIVE_PIL_MODES:
            item = item.convert("RGBA" if item.has_transparency_data else "RGB")
        return RasterSource(name, array=np.moveaxis(np.atleast_3d(np.asarray(item)), 2, 0))
    if not _is_image_data(item):
        raise InputError(
            f"Cannot read an input of type {type(item).__name__}. Pass a path, an array, "
            "a PIL image or an open rasterio dataset."
        )
    return RasterSource(name, array=_to_bands_first(np.asanyarray(item)))


def _to_bands_first(array: Array) -> Array:
    """Return a (bands, height, width) view of a 2-D or 3-D image.

    The band axis is the first or the last: the one with a length of 3 or 4, or else the shorter.
    """
    if array.ndim > 3 or array.size == 0 or array.dtype.kind not in "uif":
        raise InputError(
            f"An array of shape {array.shape} and type {array.dtype} is not an image. "
            "Pass numbers as height x width x bands, or bands x height x width."
        )
    if array.ndim == 2:
        return array[None]
    first_length, last_length = array.shape[0], array.shape[2]
    is_bands_last = last_length in (3, 4)
    if is_bands_last == (first_length in (3, 4)):
        is_bands_last = last_length <= first_length
    return array.transpose(2, 0, 1) if is_bands_last else array
