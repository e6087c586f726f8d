"""The window layout of one raster: window size, resampling scale and the windows to predict."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike
from torch import Tensor

from deepscan.errors import RasterError
from deepscan.geo.geometry import Array
from deepscan.geo.grid import GridAxis, WindowGrid
from deepscan.io.aoi import AreaOfInterest
from deepscan.models.base import ModelSpec
from deepscan.models.fingerprint import compute_fingerprint
from deepscan.models.preprocessing import resample_images
from deepscan.raster.profile import RasterProfile
from deepscan.raster.provenance import INSPECT_HINT
from deepscan.raster.read_config import ReadConfig, ReadOverrides, resolve_read_config
from deepscan.settings.base import MAX_PATCH_SIZE
from deepscan.settings.prediction import PredictSettings

#: Imagery whose pixels are more than this many times larger than the model's is rejected.
MAX_UPSAMPLING_FACTOR = 4
MAX_WINDOW_COUNT = 100_000_000
#: In raster pixels. After decimation and after resampling, the limit is `MAX_PATCH_SIZE`.
MAX_WINDOW_SIZE = 65_536
#: Resolutions within this relative tolerance count as equal, which avoids the blur of resampling.
_GSD_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class RasterPlan:
    """How one raster is read, and which of its windows are predicted.

    A *window index* counts only the selected windows, from 0 to `len(self)`. A *grid index* counts
    every window of `grid`. The two are equal if `selection` is `None`.

    Attributes:
        read_config: The raster's bands, white point, nodata rule and resolution.
        grid: The windows that cover the raster, in raster pixels.
        scale: Raster pixels per pixel of the model's input, in x and y.
        decimation: Raster pixels per decoded pixel, a power of two.
        padded_size: The width and height of the model's input, including padding.
        selection: The sorted grid indices of the windows to predict, or `None` for all.
        aoi: The area of interest in raster pixels, if there is one.
    """

    read_config: ReadConfig
    grid: WindowGrid
    scale: tuple[float, float]
    decimation: int
    padded_size: tuple[int, int]
    selection: Array | None
    aoi: shapely.Geometry | None

    def __len__(self) -> int:
        return len(self.grid if self.selection is None else self.selection)

    @property
    def profile(self) -> RasterProfile:
        """The raster's header."""
        return self.read_config.profile

    @property
    def input_size(self) -> tuple[int, int]:
        """The width and height that a window is resampled to, before padding."""
        return _compute_input_size(self.grid, self.scale)

    @property
    def decoded_bytes(self) -> int:
        """The size of the whole raster after decoding and decimation."""
        pixel_count = self.profile.width * self.profile.height
        return pixel_count * self.read_config.bytes_per_pixel // self.decimation**2

    @property
    def window_bytes(self) -> int:
        """The size of one window after decoding and decimation."""
        pixel_count = self.grid.x.window_size * self.grid.y.window_size
        return pixel_count * self.read_config.bytes_per_pixel // self.decimation**2

    @property
    def hectares_per_window(self) -> float:
        """The raster's area divided by its window count, or 0 if the resolution is unknown."""
        if self.read_config.pixel_size_m is None:
            return 0.0
        pixel_count = self.profile.width * self.profile.height / len(self.grid)
        return float(pixel_count * self.read_config.pixel_size_m.prod() / 1e4)

    def compute_tile_fingerprint(self, start: int, stop: int) -> str:
        """Hash the joined tiles under windows `start` to `stop`. A single file gives ""."""
        if not self.profile.tiles:
            return ""
        tile_indices = self.profile.find_tile_indices(self.compute_bounds(np.arange(start, stop)))
        fingerprints = [self.profile.tiles[index].fingerprint for index in tile_indices]
        return compute_fingerprint(fingerprints)[:32]

    def resample(self, pixels: Tensor) -> Tensor:
        """Convert N x bands x h x w decoded pixels to floats from 0 to 1, at `input_size`."""
        width, height = self.input_size
        value_range = self.read_config.value_range
        return resample_images(pixels, value_range, (height, width), min(self.scale))

    def to_grid_indices(self, window_indices: ArrayLike) -> Array:
        """Convert window indices to grid indices."""
        indices = np.asarray(window_indices)
        return indices if self.selection is None else self.selection[indices]

    def compute_bounds(self, window_indices: ArrayLike) -> Array:
        """Return xmin, ymin, xmax, ymax in raster pixels: shape 4 for one index, N x 4 for N."""
        return self.grid.compute_bounds(self.to_grid_indices(window_indices))


class _AxisLayout(NamedTuple):
    axis: GridAxis
    #: Raster pixels per input pixel, after the window size has been rounded.
    scale: float
    #: The input size for a window that the raster's edge does not truncate.
    full_input_size: int


def plan_raster(
    profile: RasterProfile,
    spec: ModelSpec,
    settings: PredictSettings,
    aoi: AreaOfInterest | None,
    is_segmentation: bool,
) -> RasterPlan:
    """Lay out the windows of one raster.

    Args:
        profile: The raster's header.
        spec: The model's requirements, which `settings` override.
        settings: The settings of the run.
        aoi: If given, only the windows near it are selected.
        is_segmentation: Whether the result must cover every pixel, which rules out decimation.

    Raises:
        RasterError: The raster does not suit the model, or its windows exceed a limit.
    """
    overrides = replace(ReadOverrides.from_settings(settings), bands=settings.bands or spec.bands)
    read_config = resolve_read_config(profile, overrides, spec.band_count)
    x_scale, y_scale = _compute_scale(profile, read_config.pixel_size_m, spec, settings)
    decimation = 1
    if profile.source.array is None and profile.palette is None and not is_segmentation:
        # Leave a factor of two to the antialiasing filter: overviews are often built without one.
        max_decimation = min(x_scale, y_scale, profile.width, profile.height) / 1.95
        decimation = 2 ** int(np.log2(max(max_decimation, 1)))
    x_layout = _plan_axis(profile.width, x_scale, decimation, spec, settings)
    y_layout = _plan_axis(profile.height, y_scale, decimation, spec, settings)
    grid = WindowGrid(x_layout.axis, y_layout.axis)
    scale = x_layout.scale, y_layout.scale
    padded_size = x_layout.full_input_size, y_layout.full_input_size
    if spec.size_multiple:
        width, height = _compute_input_size(grid, scale)
        padded_size = _round_up(width, spec.size_multiple), _round_up(height, spec.size_multiple)
    _check_limits(profile, grid, padded_size, decimation)

    aoi_geometry = aoi.to_pixels(profile) if aoi else None
    selection = None
    if aoi_geometry is not None:
        # A margin of half a window, so that objects on the boundary are not truncated.
        margin = (settings.patch_size or spec.patch_size * max(scale)) / 2
        selection = grid.find_near_geometry(aoi_geometry, margin)
    if profile.tiles:
        on_tiles = grid.find_overlapping(profile.member_bounds)
        selection = on_tiles if selection is None else np.intersect1d(selection, on_tiles)
    return RasterPlan(read_config, grid, scale, decimation, padded_size, selection, aoi_geometry)


def _plan_axis(
    length: int, scale: float, decimation: int, spec: ModelSpec, settings: PredictSettings
) -> _AxisLayout:
    """Lay out the windows along an axis of `length` raster pixels."""

    def round_to_decimation(size: float) -> int:
        return max(1, round(round(size) / decimation)) * decimation

    overlap = spec.patch_overlap if settings.patch_overlap is None else settings.patch_overlap
    window_size = round_to_decimation(settings.patch_size or spec.patch_size * scale)
    input_size = max(1, round(window_size / scale)) if settings.patch_size else spec.patch_size
    axis = GridAxis.from_overlap(length, window_size, overlap, decimation)
    if spec.largest_patch and not settings.patch_size and len(axis) > 1:
        # Use the fewest equal windows that fit the model, which minimizes the overlapping area.
        overlap_size, input_length = int(input_size * overlap), length / scale
        count = math.ceil((input_length - overlap_size) / (spec.largest_patch - overlap_size))
        input_size = math.ceil((input_length - overlap_size) / count + overlap_size)
        input_size = _round_up(input_size, spec.size_multiple or 1)
        window_size = round_to_decimation(input_size * scale)
        axis = GridAxis.from_window_count(length, window_size, count, decimation)
    return _AxisLayout(axis, window_size / input_size, input_size)


def _compute_scale(
    profile: RasterProfile, pixel_size_m: Array | None, spec: ModelSpec, settings: PredictSettings
) -> tuple[float, float]:
    """Return the raster pixels per input pixel, in x and y, that give the model's resolution."""
    gsd = settings.gsd or spec.gsd
    if gsd is None or pixel_size_m is None or (spec.resizes_input and settings.patch_size):
        return 1, 1
    x_scale, y_scale = gsd / pixel_size_m
    if min(x_scale, y_scale) * MAX_UPSAMPLING_FACTOR < 1 - _GSD_TOLERANCE:
        raster_gsd = pixel_size_m.max()
        raise RasterError(
            f"{profile.source} has {raster_gsd:.3g} m pixels, {raster_gsd / gsd:.3g} times coarser "
            f"than the {gsd:g} m that {spec.name} needs (the limit is {MAX_UPSAMPLING_FACTOR}). "
            f"Use a model for this resolution, or run it anyway with gsd={raster_gsd:.3g}. "
            + INSPECT_HINT
        )
    return _snap_scale(x_scale), _snap_scale(y_scale)


def _snap_scale(scale: float) -> float:
    """Round `scale` to a positive integer if it is within the tolerance of one."""
    nearest = max(1, round(scale))
    return nearest if abs(scale / nearest - 1) <= _GSD_TOLERANCE / nearest else float(scale)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _compute_input_size(grid: WindowGrid, scale: tuple[float, float]) -> tuple[int, int]:
    width = max(1, round(grid.x.window_size / scale[0]))
    height = max(1, round(grid.y.window_size / scale[1]))
    return width, height


def _check_limits(
    profile: RasterProfile, grid: WindowGrid, padded_size: tuple[int, int], decimation: int
) -> None:
    if len(grid) > MAX_WINDOW_COUNT:
        raise RasterError(
            f"{profile.source} would need {len(grid):,} windows, over the limit of "
            f"{MAX_WINDOW_COUNT:,}. Raise patch_size, lower patch_overlap, or split the raster."
        )
    window_size = max(grid.x.window_size, grid.y.window_size)
    size_in_memory = max(*padded_size, window_size // decimation)
    if size_in_memory > MAX_PATCH_SIZE or window_size > MAX_WINDOW_SIZE:
        limit = MAX_WINDOW_SIZE if window_size > MAX_WINDOW_SIZE else MAX_PATCH_SIZE
        raise RasterError(
            f"A window of {profile.source} would be {max(window_size, size_in_memory):,} pixels a "
            f"side, over the limit of {limit:,}. Lower patch_size, or check gsd."
        )
