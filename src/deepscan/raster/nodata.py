"""Nodata masks: the pixels without imagery, according to file metadata and pixel values.

The user-facing term for these pixels is "fill". `collars` detects those that no tag marks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deepscan.geo.geometry import Array

#: xmin, ymin, xmax, ymax in raster pixels. The maxima are exclusive.
PixelRect = tuple[int, int, int, int]

#: Conventional nodata values, which do not occur in imagery.
_SENTINEL_VALUES = (-9999, -32767, -32768)
#: Larger magnitudes, such as the limits of float32, are nodata too.
_MAX_VALID_MAGNITUDE = 1e30


class MaskedPixels(NamedTuple):
    """A decoded rectangle of a raster, with its nodata mask.

    Attributes:
        pixels: (bands, height, width) unscaled values, with 0 at nodata pixels.
        nodata_mask: (height, width), true at nodata pixels, or `None` if there are none.
    """

    pixels: Array
    nodata_mask: Array | None

    @classmethod
    def from_masks(cls, pixels: Array, masks: list[Array]) -> MaskedPixels:
        """Combine (height, width) nodata `masks`, and zero the pixels that any of them marks."""
        nodata_mask = np.logical_or.reduce(masks) if masks else None
        if nodata_mask is None or not nodata_mask.any():
            return cls(pixels, None)
        return cls(np.where(nodata_mask, 0, pixels), nodata_mask)

    @property
    def is_all_nodata(self) -> bool:
        """Whether every pixel is nodata."""
        return self.nodata_mask is not None and bool(self.nodata_mask.all())


@dataclass(frozen=True)
class NodataConfig:
    """The rules that mark the pixels of one raster as nodata, in addition to its mask band.

    Attributes:
        alpha_band: The 1-based index of a band that is 0 at nodata pixels.
        values: A pixel is nodata if all of its bands equal one of these values.
        detect_untagged: Also detect sentinel values and collars that the file does not declare.
        user_value: The value of the `fill` setting, if it is a number.
    """

    alpha_band: int | None = None
    values: tuple[float, ...] = ()
    detect_untagged: bool = False
    user_value: float | None = None

    def compute_masks(self, pixels: Array) -> list[Array]:
        """Return a (height, width) nodata mask for each rule that depends on pixel values alone.

        Args:
            pixels: (bands, height, width) stored values, without the alpha band.
        """
        masks = [(pixels == value).all(axis=0) for value in self.values]
        if pixels.dtype.kind == "f":
            is_finite = np.isfinite(pixels)
            if not is_finite.all():
                masks.append(~is_finite.any(axis=0))
        if self.detect_untagged and pixels.dtype.kind != "u":
            minimum, maximum = np.fmin.reduce(pixels, axis=None), np.fmax.reduce(pixels, axis=None)
            if minimum <= max(_SENTINEL_VALUES) or maximum > _MAX_VALID_MAGNITUDE:
                is_out_of_range = np.abs(pixels) > _MAX_VALID_MAGNITUDE
                masks.append((np.isin(pixels, _SENTINEL_VALUES) | is_out_of_range).all(axis=0))
        return masks


def is_entirely_nodata(nodata_mask: Array, bounds: Array) -> Array:
    """Return an (N,) mask of the boxes that cover only nodata pixels.

    Args:
        nodata_mask: (height, width), true at nodata pixels.
        bounds: (N, 4) xmin, ymin, xmax, ymax in the pixels of `nodata_mask`. Each box is rounded
            outward, clipped to the mask, and covers at least one pixel.
    """
    size = np.array(nodata_mask.shape[::-1])
    minima = np.clip(np.floor(bounds[:, :2]).astype(int), 0, size - 1)
    maxima = np.clip(np.ceil(bounds[:, 2:]).astype(int), minima + 1, size)
    # A summed-area table of the valid pixels.
    table = np.pad((~nodata_mask).cumsum(0, dtype=np.int32).cumsum(1), ((1, 0), (1, 0)))
    (x0, y0), (x1, y1) = minima.T, maxima.T
    valid_counts = table[y1, x1] - table[y0, x1] - table[y1, x0] + table[y0, x0]
    return valid_counts == 0
