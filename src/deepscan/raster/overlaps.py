"""Detection of rasters that are predicted separately although they show the same ground."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import shapely
from pyproj import Transformer
from pyproj.exceptions import ProjError

from deepscan.errors import InputError, RasterError
from deepscan.geo.geometry import Array, repair_geometries
from deepscan.raster.coordinates import compute_footprint, transform_to_pixels
from deepscan.raster.decoder import RasterDecoder
from deepscan.raster.provenance import log_grouped
from deepscan.raster.read_config import ReadConfig

_RASTER_WARNING = (
    "these rasters overlap, and are predicted separately, as different flights are. Do not add "
    "their counts: the same ground is in several. summarize counts it once, or per raster with "
    "by=[image_path,label]"
)
_PHOTO_WARNING = (
    "these photos overlap according to their GPS tags, and are predicted separately. Do not add "
    "their counts: one object can be in several. For a total, predict an orthomosaic of them"
)
_REPEAT_MESSAGE = "it repeats imagery of earlier files, under which its objects are listed"
#: Footprints are shrunk by this many pixels, so that rounding along an edge is not an overlap.
_EDGE_MARGIN = 1
#: An overlap is probed for imagery on a grid with this many points per side, in patches this large.
_PROBE_GRID_SIDE, _PROBE_SIDE = 6, 64


def find_overlaps(configs: Sequence[ReadConfig]) -> dict[str, str]:
    """Map the name of each image that shares ground with a separate image to that image's name.

    Rasters are located by their georeference, and photos by their GPS tags. The tiles of one
    surface do not count as separate.
    """
    return _find_raster_overlaps(configs) | _find_photo_overlaps(configs)


def log_overlaps(configs: Sequence[ReadConfig], overlaps: dict[str, str]) -> None:
    """Warn that the counts of the images in `overlaps`, from `find_overlaps`, must not be added.

    Also log the joined tiles that get no rows, because earlier ones cover them.
    """
    repeats = [
        (str(config.profile.tiles[index].source), _REPEAT_MESSAGE)
        for config in configs
        if config.profile.tiles
        for index in np.setdiff1d(range(len(config.profile.tiles)), config.profile.partition[1])
    ]
    log_grouped(repeats, logging.INFO)
    log_grouped(
        (str(member.source), _RASTER_WARNING if member.crs else _PHOTO_WARNING)
        for config in configs
        for member in config.profile.members
        if member.source.name in overlaps
    )


def _find_raster_overlaps(configs: Sequence[ReadConfig]) -> dict[str, str]:
    configs = [config for config in configs if config.profile.crs]
    if len(configs) < 2:
        return {}
    crs = configs[0].profile.crs
    members = [member for config in configs for member in config.profile.members]
    owners = [config for config in configs for _ in config.profile.members]
    footprints = np.full(len(members), shapely.Polygon())
    for index, member in enumerate(members):
        with suppress(InputError, ProjError):  # A local grid has no position in any other CRS.
            footprints[index] = compute_footprint(member, crs, -_EDGE_MARGIN)
    footprints = repair_geometries(footprints)

    overlaps: dict[str, str] = {}
    overlapping_owners: set[frozenset[ReadConfig]] = set()
    pairs = shapely.STRtree(footprints).query(footprints, predicate="intersects")
    for first, second in pairs[:, pairs[0] < pairs[1]].T.tolist():
        first_name, second_name = members[first].source.name, members[second].source.name
        owner_pair = frozenset((owners[first], owners[second]))
        if len(owner_pair) == 1 or (first_name in overlaps and second_name in overlaps):
            continue
        if owner_pair in overlapping_owners or _has_shared_imagery(
            owners[first], owners[second], footprints[first] & footprints[second], crs
        ):
            overlapping_owners.add(owner_pair)
            overlaps.setdefault(first_name, second_name)
            overlaps.setdefault(second_name, first_name)
    return overlaps


def _has_shared_imagery(
    first: ReadConfig, second: ReadConfig, region: shapely.Geometry, crs: str | None
) -> bool:
    """Return whether both rasters have imagery at a sampled point of `region`, given in `crs`."""
    xmin, ymin, xmax, ymax = region.bounds
    steps = (np.arange(_PROBE_GRID_SIDE) + 0.5) / _PROBE_GRID_SIDE
    xs, ys = np.meshgrid(xmin + steps * (xmax - xmin), ymin + steps * (ymax - ymin))
    points = np.append(shapely.points(xs.ravel(), ys.ravel()), region.point_on_surface())
    points = points[shapely.intersects(region, points)]
    first_pixels, second_pixels = (
        shapely.get_coordinates(transform_to_pixels(points, config.profile, crs))
        for config in (first, second)
    )
    with RasterDecoder(first) as first_decoder, RasterDecoder(second) as second_decoder:
        return any(
            _is_imaged(first_decoder, first_xy) and _is_imaged(second_decoder, second_xy)
            for first_xy, second_xy in zip(first_pixels, second_pixels, strict=True)
        )


def _is_imaged(decoder: RasterDecoder, xy: Array) -> bool:
    """Return whether the pixel at (2,) `xy` is readable and is not nodata."""
    profile = decoder.config.profile
    size = np.array([profile.width, profile.height])
    pixel = np.clip(xy.astype(int), 0, size - 1)
    minima = np.maximum(pixel - _PROBE_SIDE // 2, 0)
    rect = np.r_[minima, np.minimum(minima + _PROBE_SIDE, size)]
    try:
        nodata_mask = decoder.decode(tuple(rect.tolist())).nodata_mask
    except RasterError:  # It is reported when the raster is predicted.
        return False
    column, row = pixel - minima
    return nodata_mask is None or not nodata_mask[row, column]


def _find_photo_overlaps(configs: Sequence[ReadConfig]) -> dict[str, str]:
    photos = [
        (config.profile, config.profile.photo_position, config.pixel_size_m)
        for config in configs
        if config.profile.photo_position and config.pixel_size_m is not None
    ]
    if len(photos) < 2:
        return {}
    longitudes, latitudes, headings = np.array([position for _, position, _ in photos], float).T
    sizes_m = np.array([size * (profile.width, profile.height) for profile, _, size in photos])
    local_crs = f"+proj=stere +lon_0={longitudes[0]} +lat_0={latitudes[0]} +datum=WGS84"
    to_meters = Transformer.from_crs("EPSG:4326", local_crs, always_xy=True)
    centers = np.column_stack(to_meters.transform(longitudes, latitudes))

    # Without a heading, the footprint is approximated by a circle of the same area.
    footprints = shapely.buffer(shapely.points(centers), np.sqrt(sizes_m.prod(axis=1) / np.pi))
    has_heading = np.isfinite(headings)
    corners = (sizes_m[:, None] / 2 * [[-1, -1], [1, -1], [1, 1], [-1, 1]]) @ [1, 1j]
    rotated = (corners * np.exp(-1j * np.radians(headings))[:, None])[has_heading]
    rings = np.stack([rotated.real, rotated.imag], axis=-1) + centers[has_heading, None]
    footprints[has_heading] = shapely.polygons(rings)

    pairs = shapely.STRtree(footprints).query(footprints, predicate="intersects")
    names = [profile.source.name for profile, _, _ in photos]
    distinct_pairs = pairs[:, pairs[0] != pairs[1]].T.tolist()
    return {names[first]: names[second] for first, second in distinct_pairs}
