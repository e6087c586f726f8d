"""The footprints of a run, assembled from the nodata of the windows that it decoded.

Windows overlap, so each one accounts for its *core*: the part up to the start of the next window
along each axis. The cores partition the raster, whichever rank or attempt decoded them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from deepscan.geo.geometry import Array
from deepscan.geo.grid import GridAxis
from deepscan.geo.region import PixelRegion
from deepscan.prediction.windows import RasterPlan
from deepscan.raster.footprint import build_footprint, trace_nodata
from deepscan.raster.nodata import PixelRect
from deepscan.raster.reader import WindowReader

#: The windows of one raster share this many corners, which bounds the size of its checkpoints.
_MAX_RASTER_CORNER_COUNT, _MIN_WINDOW_CORNER_COUNT = 2**20, 64


def trace_window_nodata(
    raster: RasterPlan, window_index: int, nodata_mask: Array | None
) -> str | None:
    """Return the nodata in a window's core as a serialized `PixelRegion`, or `None` if it has none.

    Args:
        raster: The raster.
        window_index: The window.
        nodata_mask: The mask of the whole decoded window.
    """
    if nodata_mask is None:
        return None
    xmin, ymin, xmax, ymax = core = _compute_core(raster, window_index)
    factor = raster.decimation
    core_mask = nodata_mask[: (ymax - ymin) // factor, : (xmax - xmin) // factor]
    max_corner_count = max(_MAX_RASTER_CORNER_COUNT // len(raster), _MIN_WINDOW_CORNER_COUNT)
    region = trace_nodata(core_mask, core, factor).simplify(max_corner_count)
    return region.serialize() if region.area else None


def retrace_windows(raster: RasterPlan, window_indices: list[int]) -> dict[int, str]:
    """Decode and trace windows whose checkpoints, from an earlier release, store no nodata.

    Raises:
        RasterError: The file cannot be read.
    """
    regions = {}
    with WindowReader(raster.read_config, raster.decimation) as reader:
        for index in window_indices:
            nodata_mask = reader.read(tuple(raster.compute_bounds(index).tolist())).nodata_mask
            if region := trace_window_nodata(raster, index, nodata_mask):
                regions[index] = region
    return regions


def iter_footprints(
    raster: RasterPlan, nodata_by_window: Mapping[int, str], skipped_indices: Array
) -> Iterator[PixelRegion]:
    """Yield the footprint of each of a raster's files.

    Windows outside the area of interest were never decoded, and count as imaged. That area is
    stored too, and clips the footprint.

    Args:
        raster: The raster.
        nodata_by_window: The results of `trace_window_nodata`, by window index.
        skipped_indices: The windows that were unreadable or entirely nodata.
    """
    regions = {index: PixelRegion.parse(text) for index, text in nodata_by_window.items()}
    for index in skipped_indices.tolist():
        regions[index] = PixelRegion.from_bounds(_compute_core(raster, index))
    by_grid_index = {int(raster.to_grid_indices(index)): item for index, item in regions.items()}
    # Decimation can leave a few pixels beyond the last window, which belong to its core.
    max_start = raster.grid.x.length - 1, raster.grid.y.length - 1
    boxes_by_member = defaultdict(list)
    for box, member_index in zip(*raster.profile.partition, strict=True):
        boxes_by_member[member_index].append(box)
    for member_index, bounds in enumerate(raster.profile.member_bounds):
        grid_indices = []
        if regions:
            query = bounds.copy()
            query[:2] = query[:2].clip(max=max_start)
            grid_indices = raster.grid.find_overlapping(query[None]).tolist()
        nodata_regions = [by_grid_index[index] for index in grid_indices if index in by_grid_index]
        yield build_footprint(bounds, boxes_by_member[member_index], nodata_regions)


def _compute_core(raster: RasterPlan, window_index: int) -> PixelRect:
    row, column = divmod(int(raster.to_grid_indices(window_index)), len(raster.grid.x))
    xmin, xmax = _compute_core_range(raster.grid.x, column, raster.profile.width)
    ymin, ymax = _compute_core_range(raster.grid.y, row, raster.profile.height)
    return xmin, ymin, xmax, ymax


def _compute_core_range(axis: GridAxis, index: int, raster_length: int) -> tuple[int, int]:
    start, stop = axis.compute_starts([index, index + 1]).tolist()
    return start, stop if index + 1 < len(axis) else raster_length
