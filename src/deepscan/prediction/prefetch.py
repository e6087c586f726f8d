"""Reading a plan's windows in order, with threads that prefetch ahead of the model."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from deepscan.errors import RasterError
from deepscan.geo.geometry import Array
from deepscan.geo.grid import WindowSpan
from deepscan.prediction.footprints import trace_window_nodata
from deepscan.prediction.windows import RasterPlan
from deepscan.raster.gdal import gdal_session
from deepscan.raster.nodata import MaskedPixels
from deepscan.raster.reader import WindowReader, open_reader_pool, wait_for_result

#: The budget for prefetched windows. One batch and one window are prefetched regardless.
_MAX_PREFETCH_BYTES = 64 * 2**20


@dataclass
class Window:
    """One window of a plan.

    Attributes:
        raster_index: The index of its raster in `Plan.rasters`.
        index: Its window index in that raster, as `RasterPlan` defines it.
        nodata_mask: An h x w mask of the decoded pixels that have no imagery, if there are any.
        failures: The error message for each unreadable file under the window, by image name.
        nodata_region: The result of `trace_window_nodata`, from which the footprint is assembled.
    """

    raster_index: int
    index: int
    nodata_mask: Array | None = None
    failures: dict[str, str] = field(default_factory=dict)
    nodata_region: str | None = None


class _PendingRead(NamedTuple):
    window: Window
    reader: WindowReader
    #: Blocks until the pixels are decoded. `None` if the raster has already failed.
    get_pixels: Callable[[], MaskedPixels] | None


@dataclass
class WindowPrefetcher:
    """Makes one pass over windows of `rasters`. A read error fails the rest of that raster only.

    Attributes:
        rasters: The rasters of the plan.
        worker_count: The number of decoding threads. With 0, the calling thread decodes.
        caches_images: Whether to decode a whole image at its first window, and keep it until its
            last.
        mixes_images: Whether prefetching runs on into the next image while windows of the current
            one are queued.
    """

    rasters: Sequence[RasterPlan]
    worker_count: int
    caches_images: bool
    mixes_images: bool
    _raster_failures: dict[int, dict[str, str]] = field(default_factory=dict)

    def iter_windows(
        self, spans: Sequence[WindowSpan], batch_size: int
    ) -> Generator[tuple[Window, Array | None]]:
        """Yield each window in order, with its bands x h x w pixels in the raster's data type.

        The pixels are `None` if the window is unreadable or entirely nodata.
        """
        with ExitStack() as stack:
            stack.enter_context(gdal_session)
            depth, assembly_pool, decoding_pool = 1, None, None
            if self.worker_count:
                depth = self._choose_queue_depth(batch_size)
                # Windows are assembled from blocks in a separate pool. In the decoding pool, an
                # image's first window would be queued behind its last row of blocks.
                assembly_count = math.ceil(self.worker_count / 4)
                assembly_pool = stack.enter_context(open_reader_pool(assembly_count))
                decoding_pool = stack.enter_context(open_reader_pool(self.worker_count))
            # `Executor.map(buffersize=)` could neither drain the queue between images, nor be
            # interrupted by Ctrl-C on Windows.
            queue: deque[_PendingRead] = deque()
            for pending_read in self._start_reads(spans, assembly_pool, decoding_pool):
                queue.append(pending_read)
                while queue and (len(queue) >= depth or self._should_drain(queue)):
                    yield self._finish_read(queue.popleft())
            while queue:
                yield self._finish_read(queue.popleft())

    def _choose_queue_depth(self, batch_size: int) -> int:
        max_depth = _MAX_PREFETCH_BYTES // max(raster.window_bytes for raster in self.rasters)
        return max(batch_size + 1, min(2 * batch_size + 8 * self.worker_count, max_depth))

    def _should_drain(self, queue: Sequence[_PendingRead]) -> bool:
        if self.mixes_images:
            return False
        return queue[0].window.raster_index != queue[-1].window.raster_index

    def _start_reads(
        self,
        spans: Sequence[WindowSpan],
        assembly_pool: Executor | None,
        decoding_pool: Executor | None,
    ) -> Iterator[_PendingRead]:
        """Start the read of one window each time that the iterator advances."""
        for raster_index, start, stop in spans:
            raster = self.rasters[raster_index]
            reader = WindowReader(raster.read_config, raster.decimation, decoding_pool)
            for window_index in range(start, stop):
                window, get_pixels = Window(raster_index, window_index), None
                if raster_index not in self._raster_failures:
                    xmin, ymin, xmax, ymax = raster.compute_bounds(window_index).tolist()
                    if self.caches_images and window_index == start:
                        span_ymax = int(raster.compute_bounds(stop - 1)[3])
                        reader.pin((0, ymin, raster.grid.x.length, span_ymax))
                    request = reader.request((xmin, ymin, xmax, ymax))
                    get_pixels = partial(_assemble_window, request, raster, window)
                    # For a raster of one window, the thread handoff costs more than it saves.
                    if assembly_pool and len(raster) > 1:
                        get_pixels = partial(wait_for_result, assembly_pool.submit(get_pixels))
                yield _PendingRead(window, reader, get_pixels)

    def _finish_read(self, pending_read: _PendingRead) -> tuple[Window, Array | None]:
        """Wait for a window's pixels, and record its nodata mask and failures."""
        window, reader, get_pixels = pending_read
        raster = self.rasters[window.raster_index]
        masked_pixels = None
        if get_pixels and window.raster_index not in self._raster_failures:
            try:
                masked_pixels = get_pixels()
            except RasterError as error:
                image_name = raster.profile.source.name
                self._raster_failures[window.raster_index] = {image_name: str(error)}
        raster_failures = self._raster_failures.get(window.raster_index)
        window.failures = raster_failures or _find_tile_failures(raster, window, reader)
        if masked_pixels is None or masked_pixels.is_all_nodata:
            return window, None
        window.nodata_mask = masked_pixels.nodata_mask
        return window, masked_pixels.pixels


def _assemble_window(
    request: Callable[[], MaskedPixels], raster: RasterPlan, window: Window
) -> MaskedPixels:
    """Wait for the pixels of `window` and set its `nodata_region`, off the model's thread."""
    masked_pixels = request()
    if not masked_pixels.is_all_nodata:
        window.nodata_region = trace_window_nodata(raster, window.index, masked_pixels.nodata_mask)
    return masked_pixels


def _find_tile_failures(raster: RasterPlan, window: Window, reader: WindowReader) -> dict[str, str]:
    """Return the error message for each unreadable joined tile under `window`."""
    tile_errors = reader.decoder.tile_errors
    if not tile_errors:
        return {}
    tile_indices = raster.profile.find_tile_indices(raster.compute_bounds(window.index))
    names = [raster.profile.tiles[index].source.name for index in tile_indices]
    return {name: tile_errors[name] for name in names if name in tile_errors}
