"""Resolution of the image names in a label file, check file or result to readable rasters."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from deepscan.errors import InputError
from deepscan.geo.crs import parse_crs_setting
from deepscan.io.image_paths import (
    can_open_image,
    get_base_name,
    is_local_image,
    match_image_paths,
    normalize_image_path,
)
from deepscan.io.sidecar import (
    JsonObject,
    get_pixel_grid,
    parse_footprint,
    parse_recorded_overrides,
)
from deepscan.raster.inputs import resolve_sources
from deepscan.raster.joining import join_tiles
from deepscan.raster.profile import RasterProfile, read_profile
from deepscan.raster.read_config import ReadConfig, ReadOverrides, resolve_display_config
from deepscan.raster.sources import NON_FILE_PATTERN, RASTER_SUFFIXES, RasterSource
from deepscan.settings.base import CRSLike, RasterLike
from deepscan.urls import get_registered_url, register_url

#: Where labeling tools store images, relative to the directory of the label file.
_IMAGE_DIRECTORIES = (".", "images", "../images", "../JPEGImages", "../RGB")


class ImageNotFoundError(InputError):
    """A raster that labels or predictions refer to is required, and cannot be found."""


class ImageResolver:
    """Finds rasters by name, and caches their profiles and the directory listings.

    Args:
        image: The rasters that the user passed, if any. They take precedence over the search.
        image_crs: The CRS of rasters that state none.
        records: Raster records (see `build_raster_records`) by resolved path. A raster that has one
            is read with the settings that it was predicted with.

    Attributes:
        explicit_sources: The rasters in `image`, by normalized path.
        single_image: The path of the only raster in `image`. `None` if there are several, or if it
            was discovered in a directory.
    """

    def __init__(
        self,
        image: RasterLike | Sequence[RasterSource] | None = None,
        image_crs: CRSLike | None = None,
        records: Mapping[str, JsonObject] | None = None,
    ) -> None:
        sources = [] if image is None else resolve_sources(image)
        self.explicit_sources = {normalize_image_path(source.name): source for source in sources}
        self.single_image: str | None = None
        if len(sources) == 1 and not sources[0].is_discovered:
            self.single_image = next(iter(self.explicit_sources))
        self._image_crs = parse_crs_setting("image_crs", image_crs)
        self._records = records or {}
        self._profiles: dict[str, RasterProfile] = {}
        self._listings: dict[Path, list[str]] = {}

    def with_images(self, paths: Sequence[str]) -> ImageResolver:
        """Return a resolver whose explicit sources are exactly the resolved `paths`."""
        sources = [self._get_source(path) for path in paths]
        return ImageResolver(sources or None, self._image_crs, self._records)

    def with_records(self, records: Mapping[str, JsonObject]) -> ImageResolver:
        """Return a copy that reads rasters according to `records`, keyed by resolved path."""
        resolver = copy.copy(self)
        resolver._records = records
        resolver._profiles = {}
        return resolver

    def has_image(self, path: str) -> bool:
        """Return whether `path` is an explicit source or can be opened."""
        return path in self.explicit_sources or can_open_image(path)

    def get_profile(self, path: str) -> RasterProfile:
        """Return the profile of the raster at a resolved path, reading it on first use.

        Raises:
            ImageNotFoundError: The raster does not exist.
            InputError: The raster is not an explicit source, and differs from its recorded grid.
        """
        if path not in self._profiles:
            record = self._records.get(path, {})
            source = self._get_source(path)
            profile = read_profile(source, self._image_crs or parse_recorded_overrides(record)[1])
            expected_grid = None if path in self.explicit_sources else record.get("grid")
            if expected_grid and not np.allclose(
                expected_grid, get_pixel_grid(profile), rtol=1e-9, atol=0
            ):
                raise InputError(
                    f"{path} has another size or position than when it was predicted. Predict it "
                    "again, or pass the raster that was used as image (--image)."
                )
            self._profiles[path] = profile
        return self._profiles[path]

    def get_joined_profiles(self, paths: Iterable[str]) -> list[RasterProfile]:
        """Return the profiles with tiles joined into the surfaces that were predicted."""
        records = {self.get_profile(path): self._records.get(path, {}) for path in paths}
        groups = defaultdict(list)
        for profile, record in records.items():
            is_separate = record.get("joined") is False
            groups[profile if is_separate else record.get("surface")].append(profile)
        surfaces = [surface for group in groups.values() for surface in self.join_tiles(group)]
        positions = {profile: index for index, profile in enumerate(records)}
        return sorted(surfaces, key=lambda surface: positions[surface.members[0]])

    def join_tiles(self, profiles: Sequence[RasterProfile]) -> list[RasterProfile]:
        """Join the tiles that abut, and those that overlap and were predicted as one surface.

        Other overlapping rasters stay separate, because each has its own rows for shared ground.
        """

        def has_same_surface(first: RasterProfile, second: RasterProfile, _offset: object) -> bool:
            first_surface, second_surface = (
                self._records.get(normalize_image_path(profile.source.name), {}).get("surface")
                for profile in (first, second)
            )
            return first_surface is not None and first_surface == second_surface

        return join_tiles(profiles, has_same_surface)

    def get_read_config(
        self, profile: RasterProfile, bands: Sequence[int] | None = None
    ) -> ReadConfig:
        """Return the configuration for reading a raster, as it was predicted if that is recorded.

        Args:
            profile: A profile from `get_profile` or `get_joined_profiles`.
            bands: 1-based band numbers that replace the recorded ones.
        """
        first_member = profile.members[0]
        record = self._records.get(normalize_image_path(first_member.source.name), {})
        overrides, _ = parse_recorded_overrides(record)
        if "grid" in record and record["grid"] != get_pixel_grid(first_member):
            # The user passed a different raster, to which the other settings do not apply.
            overrides = ReadOverrides(fill=overrides.fill)
        lacks_recorded_band = max(overrides.bands or [0]) > max(profile.band_count, 3)
        if bands or lacks_recorded_band:
            overrides = replace(overrides, bands=bands, value_scale=None, value_offset=None)
        records = [
            self._records.get(normalize_image_path(x.source.name), {}) for x in profile.members
        ]
        if any(other.get("white") != record.get("white") for other in records):
            # The tiles differ in gain, so no single stretch reproduces the prediction.
            overrides = replace(overrides, value_scale=None)
        footprint = parse_footprint([self._get_grid_record(member) for member in profile.members])
        return replace(resolve_display_config(profile, overrides), footprint=footprint)

    def _get_grid_record(self, image: RasterProfile) -> JsonObject:
        """Return the record of `image`, or `{}` if it has none or describes another pixel grid."""
        record = self._records.get(normalize_image_path(image.source.name), {})
        return record if record.get("grid") == get_pixel_grid(image) else {}

    def _get_source(self, path: str) -> RasterSource:
        if not self.has_image(path):
            raise ImageNotFoundError(
                f"Cannot find the raster {path!r}. Pass it, or its directory, as image."
            )
        return self.explicit_sources.get(path) or resolve_sources(get_registered_url(path))[0]

    def resolve_paths(
        self,
        names: Iterable[str],
        file: Path | None,
        records: Mapping[str, JsonObject] | None = None,
        original_directory: Path | None = None,
    ) -> dict[str, str]:
        """Find the current path of each image that `file` names, even if the files have moved.

        The first of these that exists is used:

        1. The recorded path, relative to the directory of `file` or to `original_directory`.
        2. The name relative to the directory of `file`, to its ancestors (only with `records`), or
           to the working directory.
        3. A trailing part of the name, relative to the directory of `file`.
        4. A raster of the same base name in a conventional image directory near `file`.

        Steps 2 to 4 reject a file whose size differs from its record. Explicit sources replace step
        4, and override steps 1 to 3 wherever `match_image_paths` matches one.

        Args:
            names: Image names as they are written in `file`. Empty names are ignored.
            file: The file that contains the names, or `None` for data in memory.
            records: Raster records by name if the names come from a prediction, even if there are
                none. `None` for a label file.
            original_directory: The directory in which `file` was written, if that is known.

        Returns:
            The path of each name. An image that is not found maps to its recorded path or its name.

        Raises:
            InputError: A base name matches several rasters.
        """
        is_prediction = records is not None
        records = records or {}
        paths, missing_names = {}, []
        for name in dict.fromkeys(filter(None, names)):
            record = records.get(name, {})
            path = _find_by_recorded_path(record, file, original_directory)
            if path is None:
                path = _find_by_name(name, file, record, is_prediction)
            if path is None:
                missing_names.append(name)
                path = name if is_prediction else _to_posix_path(name)
            paths[name] = path

        if self.explicit_sources:
            matches = match_image_paths(list(paths.values()), list(self.explicit_sources))
            return {name: matches.get(path, path) for name, path in paths.items()}
        if not missing_names:
            return paths

        missing_paths = [_to_posix_path(name) for name in missing_names]
        assigned_paths = set(paths.values()) - {paths[name] for name in missing_names}
        candidates = [
            path for path in self._list_nearby_rasters(file) if path not in assigned_paths
        ]
        matches = match_image_paths(missing_paths, candidates)
        for name, path in zip(missing_names, missing_paths, strict=True):
            record = records.get(name, {})
            if path in matches and _has_recorded_size(matches[path], record):
                paths[name] = matches[path]
            elif record.get("path"):
                # Not the name, which may open a different raster in the working directory.
                paths[name] = next(_iter_recorded_paths(record, file, original_directory))
        return paths

    def _list_nearby_rasters(self, file: Path | None) -> list[str]:
        """List the rasters in the conventional image directories near `file`."""
        if file is None:
            return []
        directories = (*_IMAGE_DIRECTORIES, f"../../images/{file.parent.name}")
        return [path for name in directories for path in self.list_sibling_rasters(file, name)]

    def list_sibling_rasters(self, file: Path | None, subdirectory: str = ".") -> list[str]:
        """List the rasters in `file.parent / subdirectory` in sorted order, or none for `None`."""
        if file is None:
            return []
        directory = file.parent / subdirectory
        if directory not in self._listings:
            self._listings[directory] = [
                normalize_image_path(str(path))
                for path in sorted(directory.glob("[!.]*"))
                if path.suffix.lower() in RASTER_SUFFIXES
            ]
        return self._listings[directory]

    def find_by_stem(self, file: Path | None) -> str | None:
        """Return the only raster with the same stem as `file`, or `None` if it is not unique.

        Explicit sources in the directory of `file` are tried first, then all explicit sources, then
        all the rasters in that directory.
        """
        if file is None:
            return None
        stem = file.stem.casefold()
        siblings = self.list_sibling_rasters(file)
        explicit_siblings = [path for path in siblings if path in self.explicit_sources]
        for candidates in (explicit_siblings, self.explicit_sources, siblings):
            matches = [p for p in candidates if get_base_name(p).rpartition(".")[0] == stem]
            if len(matches) == 1:
                return matches[0]
        return None


def _find_by_recorded_path(
    record: JsonObject, file: Path | None, original_directory: Path | None
) -> str | None:
    if not record.get("path"):
        return None
    for path in _iter_recorded_paths(record, file, original_directory):
        if can_open_image(path):
            return normalize_image_path(path)
    return None


def _iter_recorded_paths(
    record: JsonObject, file: Path | None, original_directory: Path | None
) -> Iterator[str]:
    """Yield a raster's path if it moved together with `file`, then if it did not move."""
    path = record["path"]
    if file is None or Path(path).is_absolute() or NON_FILE_PATTERN.match(path):
        yield path
        return
    yield os.path.normpath(file.resolve().parent / path)
    if original_directory is not None:
        yield os.path.normpath(original_directory / path)


def _find_by_name(
    name: str, file: Path | None, record: JsonObject, is_prediction: bool
) -> str | None:
    """Return the first path derived from `name` that exists and has the recorded size."""
    path = _to_posix_path(name)
    is_address = bool(NON_FILE_PATTERN.match(path))
    if is_address and is_prediction:
        # A prediction read from this address. In labels, it may denote an upload of a local file.
        return register_url(name)
    for candidate in _iter_candidate_paths(path, file, search_ancestors=is_prediction):
        if is_local_image(candidate) and _has_recorded_size(candidate, record):
            return normalize_image_path(candidate)
    return register_url(path) if is_address else None


def _iter_candidate_paths(path: str, file: Path | None, search_ancestors: bool) -> Iterator[str]:
    if file is None:
        yield path
        return
    # A prediction's names are relative to its working directory, often an ancestor of its output.
    directories = file.absolute().parents if search_ancestors else [file.parent]
    for directory in directories:
        yield str(directory / path)
    yield path
    # A trailing part of the path finds an image that moved together with the file.
    parts = PurePosixPath(path).parts
    for start in range(1, len(parts) - 1):
        yield str(file.parent.joinpath(*parts[start:]))


def _has_recorded_size(path: str, record: JsonObject) -> bool:
    """Return false only if `path` is a regular file whose size differs from a recorded one."""
    expected_size = record.get("bytes")
    if not expected_size or not Path(path).is_file():
        return True
    return Path(path).stat().st_size == expected_size


def _to_posix_path(name: str) -> str:
    """Replace Windows separators, and expand `~`."""
    return os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111 (never raises)
