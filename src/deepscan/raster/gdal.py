"""The environment for GDAL calls: configuration options, error translation and retries."""

import logging
import re
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import cast

import rasterio
import rasterio.crs
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import MemoryFile

from deepscan.errors import RasterError
from deepscan.raster.sources import RasterSource
from deepscan.urls import is_redacted, redact_secrets

#: rasterio raises GDAL's errors as subclasses of `CPLE_BaseError`, which is not in its public API.
GDAL_ERRORS = (RasterioError, getattr(rasterio.crs, "CPLE_BaseError", RasterioError))
#: The number of times that a remote read is attempted.
MAX_ATTEMPTS = 5

_MAX_BLOCK_CACHE_BYTES = 48 * 2**20
_RETRY_DELAY_OPTION = "GDAL_HTTP_RETRY_DELAY"
_STRICT_JPEG_OPTION = "GDAL_ERROR_ON_LIBJPEG_WARNING"
_DEFAULT_OPTIONS = {
    "GDAL_HTTP_MAX_RETRY": "5",
    _RETRY_DELAY_OPTION: "0.5",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    # Probe for each sidecar file by name, instead of listing a directory of thousands of tiles.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    _STRICT_JPEG_OPTION: "TRUE",  # Otherwise corrupt data is decoded as noise.
    # The fast path for whole PNGs does not detect a truncated file.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",
}
#: Matches the errors that a retry would only repeat.
_PERMANENT_ERROR_PATTERN = re.compile(
    r"response code.*\b40\d|does not exist|not recognized|Access ?Denied|resolve"
)
#: Matches libjpeg's warnings about headers that cameras write incorrectly but harmlessly.
_BENIGN_JPEG_WARNING_PATTERN = re.compile(
    r"Invalid SOS parameters|unknown JFIF revision|extraneous bytes before marker 0x(?!d[0-79])"
)
_JPEG_MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xfe]")
_JFIF_MARKER, _PROGRESSIVE_FRAME_MARKER, _START_OF_SCAN_MARKER = 0xE0, 0xC2, 0xDA
#: The last three bytes of the scan header of a sequential JPEG: coefficients 0 to 63, in one pass.
_SEQUENTIAL_SCAN_PARAMETERS = b"\0\x3f\0"
#: The loggers through which rasterio reports GDAL's messages, which quote URLs.
_RASTERIO_LOGGERS = [
    logging.getLogger(f"rasterio.{name}") for name in ("_base", "_env", "_err", "_io")
]


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_secrets(record.getMessage()), ()
    return True


class _GdalSession:
    """A re-entrant context that caps GDAL's block cache, and filters rasterio's warnings and logs.

    These settings are process-wide, so entries are counted across threads and the last exit
    restores them.
    """

    _WARNING_FILTER = ("ignore", None, NotGeoreferencedWarning, None, 0)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0

    def __enter__(self) -> None:
        with self._lock:
            self._entry_count += 1
            if self._entry_count == 1:
                self._previous_cache_bytes = rasterio.env.get_gdal_config("GDAL_CACHEMAX")
                cache_bytes = min(self._previous_cache_bytes, _MAX_BLOCK_CACHE_BYTES)
                rasterio.env.set_gdal_config("GDAL_CACHEMAX", cache_bytes)
                self._warning_filters = cast(list[object], warnings.filters)
                self._warning_filters.insert(0, self._WARNING_FILTER)
                for logger in _RASTERIO_LOGGERS:
                    logger.addFilter(_redact_log_record)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                rasterio.env.set_gdal_config("GDAL_CACHEMAX", self._previous_cache_bytes)
                for logger in _RASTERIO_LOGGERS:
                    logger.removeFilter(_redact_log_record)
                with suppress(ValueError):
                    self._warning_filters.remove(self._WARNING_FILTER)


gdal_session = _GdalSession()


def run_gdal[T](source: RasterSource, operation: Callable[[], T], **options: str) -> T:
    """Call `operation` in deepscan's GDAL environment, and retry it if `source` is remote.

    GDAL itself retries a refused request, but not a response that stalls or is truncated.

    Args:
        source: The raster that `operation` reads.
        operation: A function that is safe to call again after it fails.
        **options: GDAL configuration options, which override deepscan's defaults. An option that
            the user has set, for example in the environment, overrides both.

    Raises:
        RasterError: The error is permanent, or the last attempt failed.
    """
    options = {
        name: value
        for name, value in (_DEFAULT_OPTIONS | options).items()
        if rasterio.env.get_gdal_config(name) is None
    }
    remaining_attempts = MAX_ATTEMPTS if source.is_remote else 1
    while True:
        try:
            with gdal_session, rasterio.Env(**options):
                return operation()
        except (*GDAL_ERRORS, OSError) as error:
            message = _format_root_cause(error)
        is_benign = _BENIGN_JPEG_WARNING_PATTERN.search(message)
        if is_benign and source.file and _STRICT_JPEG_OPTION in options:
            del options[_STRICT_JPEG_OPTION]
            _validate_jpeg(source)
            continue
        remaining_attempts -= 1
        if remaining_attempts == 0 or _PERMANENT_ERROR_PATTERN.search(message):
            if is_redacted(source.path or ""):
                message += " (its query is not stored, so pass the whole URL as image)"
            raise RasterError(f"Cannot read {source}: {message}")
        options["CPL_VSIL_CURL_NON_CACHED"] = "/vsi"  # GDAL has cached the bad response.
        time.sleep(get_retry_delay())


def get_retry_delay() -> float:
    """Return the delay in seconds before an HTTP request is retried."""
    configured = rasterio.env.get_gdal_config(_RETRY_DELAY_OPTION)
    return float(configured or _DEFAULT_OPTIONS[_RETRY_DELAY_OPTION])


def _format_root_cause(error: BaseException) -> str:
    """Return the message of the innermost cause of `error`, on one line and without credentials."""
    while error.__cause__:
        error = error.__cause__
    return redact_secrets(" ".join(str(error).split()))


@lru_cache(maxsize=64)
def _validate_jpeg(source: RasterSource) -> None:
    """Raise `RasterError` if a JPEG with a malformed header also has corrupt image data.

    GDAL reports only libjpeg's first warning, so a benign one hides any later one. This decodes a
    copy with a repaired header in strict mode.
    """

    def decode_repaired_copy() -> None:
        with MemoryFile(_repair_jpeg_header(source.read_bytes())) as file, file.open() as image:
            image.read(1, out_shape=(max(1, image.height // 8), max(1, image.width // 8)))

    run_gdal(RasterSource(source.name), decode_repaired_copy)


def _repair_jpeg_header(jpeg: bytes) -> bytes:
    """Drop the JFIF segment and any padding between segments, and reset the scan parameters."""
    segments = [jpeg[:2]]
    end = 2
    is_progressive = False
    while match := _JPEG_MARKER_PATTERN.search(jpeg, end):
        start, marker = match.start(), match[0][1]
        end = start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])
        is_progressive |= marker == _PROGRESSIVE_FRAME_MARKER
        if marker == _START_OF_SCAN_MARKER:
            parameters = jpeg[end - 3 : end] if is_progressive else _SEQUENTIAL_SCAN_PARAMETERS
            return b"".join([*segments, jpeg[start : end - 3], parameters, jpeg[end:]])
        if marker != _JFIF_MARKER:
            segments.append(jpeg[start:end])
    return jpeg
