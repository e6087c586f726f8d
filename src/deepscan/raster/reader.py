"""Reading overlapping windows through a chunk cache, so that each block is decoded about once."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Self

from deepscan.errors import RasterError
from deepscan.raster.decoder import RasterDecoder
from deepscan.raster.nodata import MaskedPixels, PixelRect
from deepscan.raster.read_config import ReadConfig

#: Above this size, the chunks left of the current window are evicted, and are decoded again for the
#: next row of windows.
_MAX_CACHE_BYTES = 64 * 2**20
_POLL_INTERVAL_SECONDS = 0.2


class WindowReader:
    """Reads windows from block-aligned chunks, which it caches while later windows need them.

    It is fastest when windows are requested in row-major order. Only one thread may call its
    methods, but any thread may call the functions that `request` returns.

    Args:
        config: The raster and its read parameters.
        downsample_factor: See `RasterDecoder`.
        executor: Decodes chunks in the background. Without one, `request` decodes them.
    """

    def __init__(
        self, config: ReadConfig, downsample_factor: int = 1, executor: Executor | None = None
    ) -> None:
        self.config = config
        self.downsample_factor = downsample_factor
        self.executor = executor
        self.decoder = RasterDecoder(config, downsample_factor)
        #: The cached chunks, by (column, row).
        self._chunks: dict[tuple[int, int], Future[MaskedPixels]] = {}
        #: For a sequential format, the chunk that the next one must wait for.
        self._last_submitted: Future[MaskedPixels] | None = None
        self._is_pinned = False
        self._width = config.profile.width // downsample_factor * downsample_factor
        self._height = config.profile.height // downsample_factor * downsample_factor
        chunk_area = math.prod(self.decoder.chunk_size)
        chunk_bytes = chunk_area * len(config.bands) * config.dtype.itemsize // downsample_factor**2
        self._max_chunk_count = _MAX_CACHE_BYTES // chunk_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Clear the cache and close the file. A later read reopens it."""
        self._chunks = {}
        self._last_submitted = None
        self.decoder.close()

    def read(self, rect: PixelRect) -> MaskedPixels:
        """Read `rect`, which must lie inside the raster. The black point is subtracted.

        Raises:
            RasterError: The file cannot be read.
        """
        return self.request(rect)()

    def request(self, rect: PixelRect) -> Callable[[], MaskedPixels]:
        """Start decoding `rect`, and return a function that waits for its pixels or its error."""
        if not self._is_pinned:
            self._drop_stale_chunks(rect)
        futures = self._request_chunks(rect)

        def wait_for_pixels() -> MaskedPixels:
            chunks = [(chunk_rect, wait_for_result(future)) for chunk_rect, future in futures]
            return self.config.subtract_black_point(self.decoder.merge_chunks(rect, chunks))

        return wait_for_pixels

    def pin(self, rect: PixelRect | None = None) -> None:
        """Start decoding `rect`, by default the whole raster, and disable cache eviction."""
        self._is_pinned = True
        self._request_chunks(rect or (0, 0, self._width, self._height))

    def _drop_stale_chunks(self, rect: PixelRect) -> None:
        """Evict the chunks above `rect`, and those left of or below it if the cache is full."""
        chunk_width, chunk_height = self.decoder.chunk_size
        xmin, ymin, _, ymax = rect
        first_column = xmin // chunk_width
        first_row, last_row = ymin // chunk_height, (ymax - 1) // chunk_height
        is_full = len(self._chunks) > self._max_chunk_count
        for column, row in list(self._chunks):
            if row < first_row or (is_full and (column < first_column or row > last_row)):
                del self._chunks[column, row]

    def _request_chunks(self, rect: PixelRect) -> list[tuple[PixelRect, Future[MaskedPixels]]]:
        """Return the bounds and future of each chunk that overlaps `rect`, submitting new ones."""
        chunk_width, chunk_height = self.decoder.chunk_size
        xmin, ymin, xmax, ymax = rect
        futures = []
        for row in range(ymin // chunk_height, (ymax - 1) // chunk_height + 1):
            for column in range(xmin // chunk_width, (xmax - 1) // chunk_width + 1):
                left, top = column * chunk_width, row * chunk_height
                right = min(left + chunk_width, self._width)
                bottom = min(top + chunk_height, self._height)
                chunk_rect = (left, top, right, bottom)
                if (column, row) not in self._chunks:
                    self._chunks[column, row] = self._submit_chunk(chunk_rect)
                futures.append((chunk_rect, self._chunks[column, row]))
        return futures

    def _submit_chunk(self, rect: PixelRect) -> Future[MaskedPixels]:
        if self.executor is None:
            future: Future[MaskedPixels] = Future()
            try:
                future.set_result(self.decoder.decode(rect))
            except RasterError as error:
                future.set_exception(error)
            return future
        future = self.executor.submit(self._decode_after, self._last_submitted, rect)
        if self.config.profile.is_sequential:
            self._last_submitted = future
        return future

    def _decode_after(self, previous: Future[MaskedPixels] | None, rect: PixelRect) -> MaskedPixels:
        if previous:
            # Decoding in order reuses one dataset, which never has to restart from the top.
            wait([previous])
        return self.decoder.decode(rect)


def wait_for_result[T](future: Future[T]) -> T:
    """Return `future.result()`. It polls, because Ctrl-C cannot interrupt a wait on Windows."""
    while not future.done():
        wait([future], _POLL_INTERVAL_SECONDS)
    return future.result()


@contextmanager
def open_reader_pool(thread_count: int) -> Iterator[Executor | None]:
    """Yield a thread pool, or `None` if `thread_count` is 0.

    On exit, pending tasks are canceled. After an exception, running tasks are not joined either,
    because a remote read may have stalled.
    """
    if not thread_count:
        yield None
        return
    executor = ThreadPoolExecutor(thread_count, "deepscan")
    has_succeeded = False
    try:
        yield executor
        has_succeeded = True
    finally:
        executor.shutdown(wait=has_succeeded, cancel_futures=True)
