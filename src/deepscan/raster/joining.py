"""Joining the tiles of one survey into a virtual raster, a surface, which windows can span."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import shapely
from affine import Affine
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from deepscan.errors import RasterError
from deepscan.geo.crs import apply_affine, parse_crs
from deepscan.geo.geometry import Array
from deepscan.raster.clustering import TilePairs, cluster_tiles
from deepscan.raster.comparison import compare_overlap
from deepscan.raster.profile import MAX_SIDE, RasterProfile
from deepscan.raster.read_config import find_alpha_band

#: Tiles abut if the gap between them is less than this fraction of a pixel.
_MAX_GAP = 0.49
#: Two pixel sizes are equal if they differ by less than this many pixels over a whole tile.
_MAX_DRIFT = 1
#: A narrower overlap, in pixels, may be a rounding error, and is treated like a shared edge.
_MIN_COMPARED_WIDTH = 4
_UNIT_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])

#: Has the signature of `compare_overlap`.
type OverlapTest = Callable[[RasterProfile, RasterProfile, Array], bool | None]


def join_tiles(
    profiles: Sequence[RasterProfile], is_one_survey: OverlapTest = compare_overlap
) -> list[RasterProfile]:
    """Replace each connected set of tiles of one survey with a surface.

    Tiles are joined if they abut or overlap, and have the same CRS, dtype, bands and, within
    rounding, pixel size. Arrays, palette images and rasters without a CRS are never joined.

    Args:
        profiles: The profiles of individual images.
        is_one_survey: Returns `False` for two overlapping rasters that must not share a surface.

    Returns:
        The profiles in their original order, with each surface at the position of its first tile.
    """
    surface_by_tile: dict[RasterProfile, RasterProfile] = {}
    for tiles in _group_compatible_tiles(profiles):
        for surface in _join_group(tiles, is_one_survey):
            if max(surface.width, surface.height) <= MAX_SIDE:
                surface_by_tile.update(dict.fromkeys(surface.tiles, surface))
    return list(dict.fromkeys(surface_by_tile.get(profile, profile) for profile in profiles))


def _group_compatible_tiles(profiles: Sequence[RasterProfile]) -> Iterator[list[RasterProfile]]:
    """Yield each group of joinable rasters with the same CRS, dtype and bands of imagery."""
    canonical_crs: dict[str, str] = {}
    groups: dict[Hashable, list[RasterProfile]] = defaultdict(list)
    for profile in dict.fromkeys(profiles):
        if not (profile.crs and profile.source.path and profile.palette is None):
            continue
        if profile.crs not in canonical_crs:
            matches = (crs for crs in canonical_crs.values() if _is_same_crs(crs, profile.crs))
            canonical_crs[profile.crs] = next(matches, profile.crs)
        colors = profile.band_colors[:-1] if _has_alpha_tag(profile) else profile.band_colors
        groups[canonical_crs[profile.crs], profile.dtype, colors, profile.bit_depth].append(profile)

    for tiles in groups.values():
        with_alpha = [tile for tile in tiles if _has_alpha_tag(tile)]
        if 0 < len(with_alpha) < len(tiles) and not _has_transparency(with_alpha[0]):
            yield with_alpha
            yield [tile for tile in tiles if not _has_alpha_tag(tile)]
        else:
            yield tiles


@lru_cache(maxsize=1024)
def _is_same_crs(first: str, second: str) -> bool:
    return parse_crs(first).equals(parse_crs(second), ignore_axis_order=True)


def _has_alpha_tag(profile: RasterProfile) -> bool:
    return profile.band_colors[-1] == "alpha"


def _has_transparency(profile: RasterProfile) -> bool:
    """Return whether the band tagged as alpha is a mask, rather than near-infrared."""
    try:
        return find_alpha_band(profile, ()) is not None
    except RasterError:  # It is reported when the raster is predicted.
        return False


def _join_group(tiles: list[RasterProfile], is_one_survey: OverlapTest) -> Iterator[RasterProfile]:
    """Yield the surfaces of compatible `tiles`."""
    if len(tiles) < 2:
        return
    pairs = _find_neighbors(tiles)

    def compare_pair(index: int) -> bool | None:
        first, second = tiles[pairs.first[index]], tiles[pairs.second[index]]
        return is_one_survey(first, second, pairs.offsets[index])

    for indices in cluster_tiles([str(tile.source.path) for tile in tiles], pairs, compare_pair):
        yield build_surface([tiles[index] for index in indices])


def _compute_corners(tiles: Sequence[RasterProfile]) -> tuple[Array, Array]:
    """Return the (N, 4, 2) corners of each tile: in its own pixels, and in map coordinates."""
    sizes = np.array([(tile.width, tile.height) for tile in tiles])
    matrices = np.array([tile.transform[:6] for tile in tiles]).reshape(-1, 2, 3)
    corners = sizes[:, None] * _UNIT_CORNERS
    return corners, corners @ matrices[..., :2].mT + matrices[:, None, :, 2]


def _find_neighbors(tiles: Sequence[RasterProfile]) -> TilePairs:
    """Find the pairs of `tiles` that have one pixel size and orientation, and abut or overlap."""
    corners, map_corners = _compute_corners(tiles)
    matrices = np.array([tile.transform[:6] for tile in tiles]).reshape(-1, 2, 3)[..., :2]
    margins = np.abs(matrices).sum(axis=2)
    boxes = shapely.box(
        *(map_corners.min(axis=1) - margins).T, *(map_corners.max(axis=1) + margins).T
    )
    candidates = shapely.STRtree(boxes).query(boxes)
    first, second = candidates[:, candidates[0] < candidates[1]]

    # The corners of the second tile, in the pixels of the first.
    to_pixels = np.linalg.pinv(matrices)[first]
    positions = (map_corners[second] - map_corners[first, :1]) @ to_pixels.mT
    drifts = np.abs(positions - positions[:, :1] - corners[second]).max(axis=(1, 2), initial=0)
    first_sizes, second_sizes = corners[first, 3], corners[second, 3]
    gaps = np.maximum(positions[:, 0] - first_sizes, -positions[:, 3]).max(axis=1, initial=-1)
    # Each offset is measured at the edge that the tiles share.
    is_before = positions[:, 0] < -second_sizes / 2
    offsets = np.where(is_before, positions[:, 3] - second_sizes, positions[:, 0]).round()
    shared_sizes = np.minimum(first_sizes, offsets + second_sizes) - np.maximum(offsets, 0)
    is_neighbor = (drifts < _MAX_DRIFT) & (gaps < _MAX_GAP) & (shared_sizes > 0).any(axis=1)
    is_compared = (shared_sizes >= _MIN_COMPARED_WIDTH).all(axis=1)
    columns = first, second, offsets.astype(int), shared_sizes.prod(axis=1) * is_compared
    return TilePairs(*(column[is_neighbor] for column in columns))


def _arrange_tiles(tiles: Sequence[RasterProfile]) -> tuple[Array, Affine]:
    """Return the (N, 2) integer origins of connected `tiles`, and the transform of their surface.

    The tiles are snapped to the pixel grid of the first. If its pixel size is rounded, that may
    open gaps. Each tile is then positioned relative to a neighbor, and the transform is fitted.
    """
    corners, map_corners = _compute_corners(tiles)
    transform = tiles[0].transform
    exact_origins = apply_affine(~transform, map_corners[:, 0])
    origins = (exact_origins - exact_origins.min(axis=0)).round().astype(int)
    first, second, offsets, _ = _find_neighbors(tiles)
    ends = origins + corners[:, 3]
    if (origins[first] <= ends[second]).all() and (origins[second] <= ends[first]).all():
        a, b, _, d, e, _ = transform[:6]
        x, y = apply_affine(transform, -origins[:1])[0].tolist()
        return origins, Affine(a, b, x, d, e, y)

    offset_by_pair = dict(
        zip(zip(first.tolist(), second.tolist(), strict=True), offsets, strict=True)
    )
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(len(tiles), len(tiles)))
    order, parents = breadth_first_order(graph.tocsr(), 0, directed=False)
    for index in order[1:].tolist():
        parent = int(parents[index])
        offset = offset_by_pair[parent, index] if parent < index else -offset_by_pair[index, parent]
        origins[index] = origins[parent] + offset
    origins -= origins.min(axis=0)
    points = (corners + origins[:, None]).reshape(-1, 2)
    design_matrix = np.column_stack([points, np.ones(len(points))])
    coefficients, *_ = np.linalg.lstsq(design_matrix, map_corners.reshape(-1, 2))
    return origins, Affine(*coefficients.T.ravel().tolist())


def build_surface(tiles: list[RasterProfile]) -> RasterProfile:
    """Build the profile of the surface of connected `tiles`. See also `resolve_tile_nodata`."""
    first_tile = tiles[0]
    origins, transform = _arrange_tiles(tiles)
    sizes = np.array([(tile.width, tile.height) for tile in tiles])
    width, height = (origins + sizes).max(axis=0).tolist()
    band_count = min(tile.band_count for tile in tiles)
    # The maximum selects white if any tile tags it, since saturated imagery needs special rules.
    nodata = max((tile.nodata for tile in tiles if tile.nodata is not None), default=None)
    name = f"{first_tile.source} and {len(tiles) - 1} joined tile(s)"
    return replace(
        first_tile,
        source=replace(first_tile.source, name=name),
        width=width,
        height=height,
        band_count=band_count,
        band_colors=first_tile.band_colors[:band_count],
        transform=transform,
        nodata=nodata,
        has_mask_band=any(tile.has_mask_band or tile.band_count > band_count for tile in tiles),
        local_files=(),
        tiles=tuple(tiles),
        tile_bounds=np.hstack([origins, origins + sizes]),
    )
