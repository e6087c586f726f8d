"""The sidecar, `OUTPUT.deepscan.json`, and the raster records that it and check files contain.

Every key that this module writes is part of a stored format, and must not change.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deepscan.errors import InputError
from deepscan.geo.crs import format_crs, parse_crs_setting
from deepscan.geo.region import PixelRegion
from deepscan.raster.footprint import StoredFootprint
from deepscan.raster.profile import RasterProfile
from deepscan.raster.provenance import Provenance
from deepscan.raster.read_config import ReadConfig, ReadOverrides
from deepscan.raster.sources import SIDECAR_SUFFIX
from deepscan.system.files import write_atomically

FORMAT_VERSION = 1

JsonObject = dict[str, Any]


def get_sidecar_path(output: Path) -> Path:
    """Return the path of the sidecar that belongs to the file `output`."""
    return Path(f"{output}{SIDECAR_SUFFIX}")


def read_sidecar(path: Path) -> JsonObject:
    """Return the content of the sidecar at `path`, or `{}` if it is missing or corrupt.

    Raises:
        InputError: Its `format_version` is not one that this release reads.
    """
    try:
        content = dict(json.loads(path.read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return {}
    version = content.get("format_version", FORMAT_VERSION)
    if version not in range(FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format_version {version!r}, from a newer deepscan. This one reads up to "
            f"{FORMAT_VERSION}. Upgrade deepscan, or delete that file."
        )
    return content


def write_sidecar(path: Path, content: JsonObject) -> None:
    """Write `content` and the format version to `path` atomically.

    A value that is not JSON serializable is stored as a string: a callable by its qualified name.
    """
    versioned = {"format_version": FORMAT_VERSION, **content}
    text = json.dumps(versioned, indent=2, default=_format_unserializable)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def _format_unserializable(value: object) -> str:
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return str(value)


def describe_read_config(
    config: ReadConfig, collar_provenance: Provenance | None = None
) -> dict[str, JsonObject]:
    """Describe how a raster is read, in JSON-serializable form.

    Args:
        config: The raster's read configuration.
        collar_provenance: The result of a collar scan made elsewhere, such as by another rank.

    Returns:
        For each of `bands`, `black`, `white`, `fill`, `crs` and `resolution` (meters per pixel),
        an object with its `value`, its `basis` and a `reason` in words.
    """
    provenance = config.merge_provenance(collar_provenance)
    fill: object = list(config.nodata.values)
    if provenance["fill"].basis == "setting":
        fill = config.nodata.user_value
    else:
        collar_provenance = collar_provenance or config.collar_provenance
        if collar_provenance and collar_provenance.collar_colors:
            fill = [*config.nodata.values, *collar_provenance.collar_colors]
    resolution = None
    if config.pixel_size_m is not None:
        resolution = float(f"{config.pixel_size_m.mean():.6g}")
    values = {
        "bands": list(config.bands),
        "black": config.black_point,
        "white": config.white_point,
        "fill": fill,
        "crs": config.profile.crs and format_crs(config.profile.crs),
        "resolution": resolution,
    }
    return {
        key: {"value": value, "basis": provenance[key].basis, "reason": provenance[key].text}
        for key, value in values.items()
    }


def build_raster_records(
    config: ReadConfig, collar_provenance: Provenance | None
) -> dict[str, JsonObject]:
    """Build the record of each file of a raster, keyed by source name.

    A record has the file's absolute `path`, its `grid` and size in `bytes` to identify it, whether
    it was `joined` with adjacent tiles, the first file of its `surface`, and
    the entries of `describe_read_config`.
    """
    description = describe_read_config(config, collar_provenance)
    return {
        member.source.name: {
            "path": _resolve_parent_directory(member.source.absolute_path),
            "grid": get_pixel_grid(member),
            "bytes": member.file_size,
            "joined": bool(config.profile.tiles),
            "surface": config.profile.members[0].source.name,
            **description,
            **{
                key: description[key] | {"value": value}
                for key, value in zip(
                    ("black", "white"), config.get_stored_stretch(member), strict=True
                )
            },
        }
        for member in config.profile.members
    }


def describe_footprint(footprint: PixelRegion, collar_provenance: Provenance | None) -> JsonObject:
    """Return the entries that a result adds to the record of one file.

    `footprint` is the file's imaged pixels. `footprint_warning` is present if a uniform area may or
    may not be ground.
    """
    entries = {"footprint": footprint.serialize()}
    if collar_provenance and collar_provenance.is_uncertain:
        entries["footprint_warning"] = collar_provenance.text
    return entries


def parse_footprint(records: Sequence[JsonObject]) -> StoredFootprint | None:
    """Return the footprint of the raster whose files have `records`, if each has an intact one."""
    try:
        regions = [PixelRegion.parse(record["footprint"]) for record in records]
        has_collar = records[0]["fill"]["basis"] == "inferred"
    except KeyError, ValueError, TypeError:
        return None
    return StoredFootprint(regions, records[0].get("footprint_warning"), has_collar)


def _resolve_parent_directory(path: str | None) -> str | None:
    """Resolve symbolic links in the directory of `path`, but keep its file name."""
    if not path:
        return path
    return os.path.join(os.path.realpath(Path(path).parent), Path(path).name)  # noqa: PTH118


def get_pixel_grid(profile: RasterProfile) -> list[float]:
    """Return a raster's width, height and six affine transform coefficients."""
    return [profile.width, profile.height, *profile.transform[:6]]


def parse_recorded_overrides(record: JsonObject) -> tuple[ReadOverrides, str | None]:
    """Return the overrides and the `image_crs` that reproduce how a raster was read.

    Bands and stretch always come from `record`. Fill, resolution and CRS do so only if the user
    set them, and are otherwise inferred again. An empty record gives the defaults.
    """
    values = {key: entry["value"] for key, entry in record.items() if isinstance(entry, dict)}
    user_values = {key: value for key, value in values.items() if record[key]["basis"] == "setting"}
    overrides = ReadOverrides(
        values.get("bands"),
        values.get("white"),
        user_values.get("fill", "auto"),
        user_values.get("resolution"),
        # A record with only a white point is of a release whose black point was always 0.
        value_offset=None if values.get("white") is None else values.get("black", 0),
    )
    return overrides, parse_crs_setting("image_crs", user_values.get("crs"))
