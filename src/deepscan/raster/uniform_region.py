"""Classification of one uniform region of a raster as a collar or as ground.

`collars` states the rule, and finds the regions. Lengths and areas are in raster pixels. A cell is
one element of the raster's sample.
"""

import math
from functools import cached_property

import numpy as np
from scipy import ndimage

from deepscan.geo.geometry import Array
from deepscan.raster.nodata import MaskedPixels

#: The values at which a sensor clips.
CLIPPING_VALUES = (0, 255, 65535)
#: Conventional nodata values that an isolated pixel of imagery may also have.
SENTINEL_VALUES = (9999, 32767)
#: The side of a JPEG block with subsampled color. Compression artifacts stay within one block.
_BLOCK_SIDE = 16
#: The width of the margin of imagery that a region is compared with.
_MARGIN_WIDTH = 2 * _BLOCK_SIDE
#: Two 8-bit values that differ by less are the same to lossy compression.
_COMPRESSION_ERROR = 8
#: A connected region of at least this area is too large to be one object.
MAX_OBJECT_AREA = 128**2
#: A region has objects if it contains more than this many.
_MAX_COLLAR_OBJECT_COUNT = 5
#: A collar that covers more than this fraction of the raster is uncertain.
_MAX_CERTAIN_COVERAGE = 0.9
#: A property holds for a region's objects, border or margin if it holds for this fraction of them.
_EVIDENCE_FRACTION = 0.2
#: A white region is overexposed ground if its border has this fraction of its brightness, and has
#: at most this fraction of the margin's distance from its color.
_MIN_BORDER_BRIGHTNESS, _MAX_GRADIENT_RATIO = 0.85, 0.6

#: One value for all bands, or one value per band.
Color = float | tuple[float, ...]


class UniformRegion:
    """A candidate collar and its surroundings.

    Args:
        sample: The sample of the whole raster.
        color: The color of the candidate.
        cells: The mask of the candidate in `sample`.
        step: The distance between adjacent cells, in raster pixels.
    """

    def __init__(self, sample: MaskedPixels, color: Color, cells: Array, step: float) -> None:
        self.sample = sample
        self.color = color
        self.cells = cells
        self.step = step
        self.has_natural_color = is_natural_color(sample, color)
        excluded = cells if sample.nodata_mask is None else cells | sample.nodata_mask
        #: The labels of the connected components of all other valid cells.
        self.components, _ = ndimage.label(~excluded)
        min_cell_count = max(4, min(MAX_OBJECT_AREA / step**2, cells.size / 10))
        is_large = np.bincount(self.components.ravel()) >= min_cell_count
        is_large[0] = False
        #: The mask of the components that are too large to be objects.
        self.imagery = is_large[self.components]
        is_near = self._expand_mask(cells, _MARGIN_WIDTH, 1)
        is_adjacent = self._expand_mask(cells, _BLOCK_SIDE, 0)
        #: (bands, N) values of the imagery near the region, beyond the compression artifacts.
        self.margin = sample.pixels[:, self.imagery & is_near & ~is_adjacent]

    def classify(self, *, is_lossy_format: bool) -> tuple[bool, bool]:
        """Return whether the region is a collar, and whether that is uncertain."""
        if self.color in SENTINEL_VALUES:
            return True, False
        if not self.satisfies_rule:
            # Ground is seldom exactly black or white.
            return False, not self.has_natural_color
        if not self.imagery.any() or not (is_lossy_format or self._has_ringing()):
            if _MAX_CERTAIN_COVERAGE < self.cells.mean() < 1:
                return True, True
            return True, self._object_counts[0] > _MAX_COLLAR_OBJECT_COUNT
        # Lossy compression gives calm water and snow one color too. Software fills with saturated
        # colors, or with gray, which is ground unless it surrounds the imagery.
        values = np.atleast_1d(self.color)
        errors = np.abs(values[:, None] - np.array(CLIPPING_VALUES)).min(axis=1)
        is_saturated = bool((errors <= 1).all())
        is_gray = not isinstance(self.color, tuple)
        surrounds_imagery = all(side.any() for side in get_sides(self.cells))
        if not is_saturated:
            return is_gray and surrounds_imagery, True
        is_white = values.min() > _COMPRESSION_ERROR
        return True, bool(is_white and not surrounds_imagery)

    @property
    def fills_raster(self) -> bool:
        """Whether the raster has no other imagery, and no objects."""
        # A component on the edge may be the imagery of the next tile, so it is not an object.
        edge_component_count = np.count_nonzero(np.unique(get_perimeter(self.components)))
        return not self.imagery.any() and self.components.max() == edge_component_count

    @property
    def satisfies_rule(self) -> bool:
        """Whether the region contains no objects and ends abruptly."""
        if not self.imagery.any():
            return self.fills_raster and not self.has_natural_color
        object_count, outer_count = self._object_counts
        # The fragments of a ragged edge lie near the imagery, and objects lie anywhere.
        if outer_count > object_count * _EVIDENCE_FRACTION:
            return False
        return not (self._is_blended() if self.has_natural_color else self._is_overexposed())

    @cached_property
    def _object_counts(self) -> tuple[int, int]:
        """The number of objects and, if there are many, of those in the half far from imagery."""
        # Compression leaves specks along the edge of the imagery, which are not objects.
        is_far = ~self._expand_mask(self.imagery, _MARGIN_WIDTH, 1)
        object_count = len(np.unique(self.components[is_far]))
        if object_count <= _MAX_COLLAR_OBJECT_COUNT:
            return object_count, 0
        distances = ndimage.distance_transform_cdt(~self.imagery)
        outer_half = self.components[distances > np.median(distances[self.cells])]
        return object_count, int(np.count_nonzero(np.unique(outer_half)))

    def _has_ringing(self) -> bool:
        """Return whether the cells next to the region are nearly of its color, as after JPEG."""
        distances = compute_distance(
            self.sample.pixels[:, self._find_border(self.cells)], self.color
        )
        return _is_evident(distances < self.compute_tolerance())

    def compute_tolerance(self) -> float:
        """Return half of the 10th percentile of the margin's distance from the region's color."""
        distances = compute_distance(self.margin, self.color)
        return float(np.quantile(distances, 0.1)) / 2 if distances.size else 0

    def _is_blended(self) -> bool:
        """Return whether the margin is largely uniform or near this color, like JPEG water."""
        is_repeat = (self.margin[:, 1:] == self.margin[:, :-1]).all(axis=0)
        if not is_repeat.size or 2 * is_repeat.sum() > is_repeat.size:
            return True
        return _is_evident(compute_distance(self.margin, self.color) < _COMPRESSION_ERROR)

    def _is_overexposed(self) -> bool:
        """Return whether the imagery brightens gradually up to the region's value."""
        clip_value, pixels = np.max(self.color), self.sample.pixels
        if not (self.margin.size and clip_value > 0 and clip_value >= self.margin.max()):
            return False
        # Small holes in a ragged edge have this value too, but that edge is still sharp.
        border_brightness = np.median(pixels[:, self._find_border(self.cells)].max(axis=0))
        if border_brightness < _MIN_BORDER_BRIGHTNESS * clip_value:
            return False
        if _is_evident((self.margin == clip_value).any(axis=0)):
            return True  # The bands clip one after another.
        is_similar = compute_distance(pixels, self.color) < self.compute_tolerance()
        border = pixels[
            :, self._find_border(expand_over_ringing(self.cells, is_similar, self.step))
        ]
        border_distance = np.median(compute_distance(border, self.color))
        margin_distance = np.median(compute_distance(self.margin, self.color))
        return bool(border_distance < _MAX_GRADIENT_RATIO * margin_distance)

    def _find_border(self, mask: Array) -> Array:
        """Return the mask of the imagery cells that are adjacent to `mask`."""
        return self.imagery & self._expand_mask(mask, 1, 1) & ~mask

    def _expand_mask(self, mask: Array, distance: int, min_cells: int) -> Array:
        """Dilate `mask` by `distance` raster pixels, and by at least `min_cells` cells."""
        radius = max(min_cells, round(distance / self.step))
        return ndimage.maximum_filter(mask, 2 * radius + 1)


def expand_over_ringing(mask: Array, is_similar: Array, step: float = 1) -> Array:
    """Dilate `mask` within `is_similar` by `_MARGIN_WIDTH`, for cells `step` pixels apart."""
    iterations = math.ceil(_MARGIN_WIDTH / step)
    dilated = ndimage.binary_dilation(mask, iterations=iterations, mask=is_similar)
    return ndimage.grey_closing(dilated, 3)


def _is_evident(flags: Array) -> bool:
    return bool(np.count_nonzero(flags) > flags.size * _EVIDENCE_FRACTION)


def is_natural_color(image: MaskedPixels, color: Color) -> bool:
    """Return whether ordinary ground could be uniformly `color`: not gray, or unclipped 8-bit."""
    if isinstance(color, tuple):
        return True
    return image.pixels.dtype == np.uint8 and color not in CLIPPING_VALUES


def compute_distance(pixels: Array, color: Color) -> Array:
    """Return the Chebyshev distance from `color` of each of the (bands, ...) `pixels`."""
    return np.abs(pixels.T - np.asarray(color, np.float32)).max(axis=-1).T


def get_sides(array: Array) -> list[Array]:
    """Return the top and bottom rows and the left and right columns of the last two axes."""
    return [array[..., 0, :], array[..., -1, :], array[..., :, 0], array[..., :, -1]]


def get_perimeter(array: Array) -> Array:
    """Return the four sides of the last two axes, concatenated."""
    return np.concatenate(get_sides(array), axis=-1)
