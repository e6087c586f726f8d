"""Estimation of the linear stretch: the pixel values that are scaled to 0 and 1 for the model.

The range of a dtype does not indicate the exposure, so values wider than 8 bits are scaled as a
camera's meter would scale them: the median of the ground becomes mid-gray. Snow, cloud, shadow and
water are outliers to that median, so they affect neither it nor the stretch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepscan.geo.geometry import Array
from deepscan.raster.decoder import DecodeConfig, RasterDecoder
from deepscan.raster.nodata import MaskedPixels
from deepscan.raster.provenance import Provenance

#: The median of the ground is scaled to this fraction of white.
_GROUND_LEVEL = 0.48
#: The same for uniform ground with dark objects, and for any other uniform ground.
_SNOW_LEVEL, _SEA_LEVEL = 0.82, 0.22
#: Squares that are this many times as bright or as dark as the median are not ground.
_OUTLIER_RATIO = 3
_CLIPPING_ITERATIONS = 4
#: Water, snow and cloud have no texture, and are not the subject even if they cover most of a
#: raster. A square's weight rises over this range of its relative standard deviation.
_TEXTURE_RANGE, _WEIGHT_RANGE = (0.02, 0.05), (0.25, 1)
#: Ground is uniform up to the first `_Ground.contrast`, and has full contrast from the second.
_CONTRAST_RANGE = (0.03, 0.06)
#: Uniform ground is snow if its darkest square, discounted by its brightest, is below this ratio.
_MAX_DARK_OBJECT_RATIO = 0.8
#: If zero is not black, the black point is this many standard deviations below the ground.
_BLACK_DEVIATIONS = 5
#: The first quartile of the absolute value of a standard normal variable.
_NORMAL_DEVIATION_QUARTILE = 0.3186
#: The encodings of 8-bit values in a wider dtype: the quantization step, and the encoding of 255.
_INTEGER_ENCODINGS: Sequence[tuple[float, float]] = ((1, 255), (257, 65535), (256, 65280))
_FLOAT_ENCODINGS: Sequence[tuple[float, float]] = ((1 / 255, 1), *_INTEGER_ENCODINGS)
#: More than this fraction of the values must lie within the tolerance of an 8-bit level.
_MIN_QUANTIZED_FRACTION, _QUANTIZATION_TOLERANCE = 0.95, 1e-3
#: The factor by which rounding may lift the maximum above the white point of an encoding.
_MAX_OVERSHOOT = 1.001
#: Statistics are computed on subsamples of about these sizes.
_SUBSAMPLE_SQUARE_COUNT, _SUBSAMPLE_VALUE_COUNT = 4000, 20_000
#: Pixels are averaged over squares of this side, to separate texture from noise.
_SQUARE_SIDE = 8
#: A raster of up to this many pixels is decoded whole. A larger one is sampled in patches.
_MAX_FULL_READ_PIXELS = 2**21
_PATCH_SIDE = 32
#: The sizes of the Fibonacci lattices that are tried in turn, until enough patches have imagery.
_PATCH_COUNTS, _MIN_VALID_PATCH_COUNT = (89, 610, 4181), 40
_INVERSE_GOLDEN_RATIO = 0.6180339887

_SCALE_HINT = "If objects look too dark or washed out, set value_scale"
ZERO_IS_BLACK = Provenance("assumed", "0 is black")


class Level(NamedTuple):
    """A black point or a white point, as a stored pixel value, with its source."""

    value: float
    provenance: Provenance


class Stretch(NamedTuple):
    """The two ends of a linear stretch.

    Attributes:
        black: The value that is scaled to 0.
        white: The value that is scaled to 1.
        is_deep_color: The values were measured to be neither 8-bit nor equal in all bands.
    """

    black: Level
    white: Level
    is_deep_color: bool = False

    @property
    def value_range(self) -> float:
        """The distance from the black point to the white point."""
        return self.white.value - self.black.value


class _Ground(NamedTuple):
    """The squares around the median brightness, and their statistics relative to the black point.

    Attributes:
        squares: (N, bands, pixels per square) values.
        median: The median brightness.
        contrast: The standard deviation between squares, without noise, as a fraction of `median`.
    """

    squares: Array
    median: float
    contrast: float

    @property
    def is_uniform(self) -> bool:
        return self.contrast < _CONTRAST_RANGE[0]


def estimate_stretch(configs: Sequence[DecodeConfig], black: Level) -> Stretch:
    """Estimate one stretch for all bands, excluding nodata pixels.

    No pixels are read for a uint8 raster, whose white point follows from its bit depth.

    Args:
        configs: One raster, or several tiles with the same gain.
        black: The black point from a setting, from tags or by default. Only a setting is final.
    """
    config, profile = configs[0], configs[0].profile
    if config.stored_dtype == np.uint8:
        bit_depth = 8 if profile.palette is not None else profile.bit_depth or 8
        return Stretch(black, Level(2**bit_depth - 1, Provenance("tag", f"{bit_depth}-bit values")))
    samples = [sample_squares(config) for config in configs]
    all_squares = np.concatenate([x for x in samples if x.shape[2] == samples[0].shape[2]])
    squares = _sample_evenly(all_squares[all_squares.any(axis=(1, 2))], _SUBSAMPLE_SQUARE_COUNT)
    if not len(squares):
        provenance = Provenance("assumed", "it shows no imagery to measure")
        return Stretch(black, Level(black.value + 255, provenance))
    squares = squares.astype(float)

    is_monochrome = bool((squares == squares[:, :1]).all())
    black_shift = _infer_black_point(squares - black.value, is_monochrome=is_monochrome)
    ground = _measure_ground(squares - black.value)
    # Among tiles that differ in gain, values within 8 bits merely indicate a low gain.
    is_tile = config.reference_encoding is not None
    if ground and not (black.value or is_tile) and black_shift >= 0:
        white = _match_8_bit_encoding(config, ground, all_squares.max())
        if white:
            return Stretch(black, white)
    if black_shift and black.provenance.basis != "setting":
        text = "the values do not start at 0, so they are stretched around those of the ground"
        black = Level(black.value + black_shift, Provenance("inferred", text))
        ground = _measure_ground(squares - black.value)
    if ground is None:
        provenance = Provenance("assumed", "no imagery is above the black point", is_uncertain=True)
        return Stretch(black, Level(black.value + 255, provenance))

    # Uniform ground does not indicate the exposure, so it leaves room for the objects on it.
    brightness = all_squares.mean(axis=2).max(axis=1) - black.value
    darkest, brightest = brightness.min() / ground.median, brightness.max() / ground.median
    is_snow = max(darkest, 1 / _OUTLIER_RATIO) * brightest**2 < _MAX_DARK_OBJECT_RATIO
    uniform_level = _SNOW_LEVEL if is_snow else _SEA_LEVEL
    level = np.interp(ground.contrast, _CONTRAST_RANGE, (uniform_level, _GROUND_LEVEL))
    value_range = ground.median / level
    provenance = Provenance("inferred", "deep values, exposed like a photo by their typical ground")
    if ground.is_uniform and not is_snow:
        text = f"the ground is too even to show what white is, so it is made dark. {_SCALE_HINT}"
        provenance = Provenance("assumed", text, is_uncertain=True)
    decimals = 3 - int(np.floor(np.log10(value_range)))
    if black.provenance.basis == "inferred":
        black = black._replace(value=round(black.value, decimals))
    white = Level(round(float(black.value + value_range), decimals), provenance)
    return Stretch(black, white, is_deep_color=not is_monochrome)


def sample_squares(config: DecodeConfig) -> Array:
    """Sample small squares without nodata, evenly distributed over the raster.

    Returns:
        (N, bands, pixels per square) decoded values. N is 0 if no imagery was found.
    """
    size = np.array([config.profile.width, config.profile.height])
    with RasterDecoder(config) as decoder:
        if size.prod() <= _MAX_FULL_READ_PIXELS:
            return _extract_valid_squares(decoder.decode((0, 0, int(size[0]), int(size[1]))))
        for patch_count in _PATCH_COUNTS:
            # No two points of a Fibonacci lattice share a row or a column, so a linear feature such
            # as a road cannot dominate the sample.
            indices = np.arange(patch_count) + 0.5
            positions = np.column_stack(
                [indices * _INVERSE_GOLDEN_RATIO % 1, indices / patch_count]
            )
            origins = (positions * (size - _PATCH_SIDE).clip(0)).astype(int)
            rects = np.hstack([origins, np.minimum(origins + _PATCH_SIDE, size)]).tolist()
            patches = [_extract_valid_squares(decoder.decode(tuple(rect))) for rect in rects]
            if sum(len(patch) > 0 for patch in patches) >= _MIN_VALID_PATCH_COUNT:
                break
    return np.concatenate(patches)


def _infer_black_point(squares: Array, *, is_monochrome: bool) -> float:
    """Return 0 if the values can be radiances, or else a black point just below the ground.

    Temperatures and standardized values have an arbitrary zero. They are recognized by negative
    ground, or by a single band whose variation is small relative to its distance from zero.
    """
    brightness = inliers = squares.mean(axis=2).max(axis=1)
    pixel_variance = np.median(squares.var(axis=2).max(axis=1))
    for _ in range(_CLIPPING_ITERATIONS):
        median = np.quantile(inliers, 0.5, method="inverted_cdf")
        # Unlike the median deviation, the quartile is small even if nearly half are outliers.
        contrast = np.quantile(np.abs(inliers - median), 0.25) / _NORMAL_DEVIATION_QUARTILE
        deviation = np.sqrt(contrast**2 + pixel_variance)
        inliers = brightness[np.abs(brightness - median) <= 3 * deviation]
    deviation = deviation or squares.std() / _BLACK_DEVIATIONS
    if not deviation:
        return float(min(0, 2 * median))
    black_point = float(median - _BLACK_DEVIATIONS * deviation)
    if np.quantile(inliers, 0.05) < -deviation / 2:
        return black_point
    return max(0, black_point) if is_monochrome else 0


def _measure_ground(squares: Array) -> _Ground | None:
    """Measure the ground in `squares`, whose black point is 0. `None` if none is above that."""
    brightness = squares.mean(axis=2).max(axis=1)
    squares, brightness = squares[brightness > 0], brightness[brightness > 0]
    if not len(squares):
        return None
    weights = np.interp(_measure_texture(squares) / brightness, _TEXTURE_RANGE, _WEIGHT_RANGE)
    is_ground = np.ones(len(squares), bool)

    def compute_median(values: Array) -> float:
        median = np.quantile(
            values[is_ground], 0.5, weights=weights[is_ground], method="inverted_cdf"
        )
        return float(median)

    for _ in range(_CLIPPING_ITERATIONS):
        median = compute_median(brightness)
        is_ground = np.abs(np.log(brightness / median)) < np.log(_OUTLIER_RATIO)
    variance = (1.4826 * compute_median(np.abs(brightness - median))) ** 2
    noise_variance = compute_median(squares.var(axis=2).mean(axis=1)) / squares.shape[2]
    contrast = float(np.sqrt(max(0, variance - noise_variance)) / median)
    return _Ground(squares[is_ground], median, contrast)


def _measure_texture(squares: Array) -> Array:
    """Return the (N,) standard deviation between the quadrants of each square, without noise."""
    half_side = int(np.sqrt(squares.shape[2])) // 2
    if half_side**2 * 4 != squares.shape[2]:
        return np.zeros(len(squares))
    quadrants = squares.mean(axis=1).reshape(-1, 2, half_side, 2, half_side)
    noise_variance = quadrants.var(axis=(2, 4)).mean(axis=(1, 2)) / half_side**2
    variance = quadrants.mean(axis=(2, 4)).var(axis=(1, 2))
    return np.sqrt((variance - 2 * noise_variance).clip(0))


def _match_8_bit_encoding(config: DecodeConfig, ground: _Ground, maximum: float) -> Level | None:
    """Return the white point if `ground` has 8-bit values in a wider dtype, or else `None`."""
    values = _sample_evenly(ground.squares[ground.squares > 0], _SUBSAMPLE_VALUE_COUNT)
    is_float = config.dtype.kind == "f"
    for step, white_point in _FLOAT_ENCODINGS if is_float else _INTEGER_ENCODINGS:
        levels = values / step
        is_integral = np.abs(levels - levels.round()) < _QUANTIZATION_TOLERANCE
        if np.mean(is_integral & (levels > 0.5) & (levels < 255.5)) <= _MIN_QUANTIZED_FRACTION:
            continue
        if ground.is_uniform:
            if maximum > white_point * _MAX_OVERSHOOT:
                continue  # The values above the 8-bit range are the objects, and not outliers.
            # A sample of a large raster may have missed such objects.
            is_uncertain = config.profile.width * config.profile.height > _MAX_FULL_READ_PIXELS
        else:
            # A very low gain fits 8 bits too.
            is_uncertain = bool(np.quantile(values, 0.99) < _SEA_LEVEL * white_point)
        text = "8-bit values in a wider type"
        if is_uncertain and step == 1:
            return Level(
                white_point, Provenance("inferred", f"taken as {text}. {_SCALE_HINT}", True)
            )
        return Level(white_point, Provenance("inferred", text))
    return None


def _extract_valid_squares(image: MaskedPixels) -> Array:
    """Split `image` into (N, bands, pixels per square), and drop the squares with any nodata."""
    side = min(_SQUARE_SIDE, *image.pixels.shape[1:])
    row_count, column_count = (length // side for length in image.pixels.shape[1:])

    def split_into_squares(array: Array) -> Array:
        cropped = array[:, : row_count * side, : column_count * side]
        blocks = cropped.reshape(-1, row_count, side, column_count, side)
        return blocks.transpose(1, 3, 0, 2, 4).reshape(row_count * column_count, len(array), -1)

    squares = split_into_squares(image.pixels)
    if image.nodata_mask is None:
        return squares
    has_nodata = split_into_squares(image.nodata_mask[None]).any(axis=(1, 2))
    return squares[~has_nodata]


def _sample_evenly(array: Array, target_count: int) -> Array:
    """Return a strided view of about `target_count` rows, or all rows if there are fewer."""
    return array[:: max(1, len(array) // target_count)]
