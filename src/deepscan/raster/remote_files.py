"""Reading the small files beside a remote raster through GDAL, with its headers and credentials.

rasterio opens only rasters, so this calls the C API of the GDAL library that rasterio has loaded.
"""

import ctypes
import ctypes.util
import os
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from urllib.parse import quote, unquote

import rasterio

_MAX_FILE_BYTES = 2**22
_VSI_PREFIXES = {"s3": "/vsis3/", "gs": "/vsigs/", "az": "/vsiaz/"}
#: Matches the errors of a busy server or a broken connection. Any other means there is no file.
_TRANSIENT_ERROR_PATTERN = re.compile(r"response code.*\b(5\d\d|429)\b|CURL error", re.IGNORECASE)


def read_remote_sibling(raster_path: str, rename: Callable[[str], str]) -> bytes | None:
    """Read a text file beside a remote raster. Call it inside `run_gdal`, which retries it.

    Args:
        raster_path: The raster's URL or GDAL virtual path. Its query is also sent for the file.
        rename: Maps the raster's path, without its query, to that of the file.

    Returns:
        The content, or `None` if the server has no such file.

    Raises:
        OSError: The request failed, so it is unknown whether the file exists.
    """
    path = _build_sibling_path(raster_path, rename)
    if path is None:
        return None
    gdal, encoded_path = _load_gdal(), path.encode()
    gdal.VSICurlPartialClearCache(encoded_path)  # GDAL caches a failed request as a missing file.
    gdal.VSIErrorReset()
    handle = gdal.VSIFOpenExL(encoded_path, b"rb", True)
    if not handle:
        message = gdal.VSIGetLastErrorMsg().decode(errors="replace")
        if _TRANSIENT_ERROR_PATTERN.search(message):
            raise OSError(f"the request for {path} failed with {message}")
        return None
    try:
        gdal.VSIFSeekL(handle, 0, os.SEEK_END)
        size = gdal.VSIFTellL(handle)
        if size > _MAX_FILE_BYTES:
            return None
        gdal.VSIFSeekL(handle, 0, os.SEEK_SET)
        buffer = ctypes.create_string_buffer(size)
        if gdal.VSIFReadL(buffer, 1, size, handle) != size:
            raise OSError(f"the response for {path} is incomplete")
    finally:
        gdal.VSIFCloseL(handle)
    # Some servers respond to any path with an HTML page, or with the raster itself.
    return None if b"\0" in buffer.raw or b"<html" in buffer.raw.lower() else buffer.raw


def _build_sibling_path(path: str, rename: Callable[[str], str]) -> str | None:
    """Return the file's GDAL virtual path, or `None` if `path` is a connection string."""

    def rename_url(url: str) -> str:
        resource, separator, query = url.partition("?")
        return rename(resource) + separator + query

    if path.startswith("/vsicurl?"):
        return re.sub(
            r"(?<=[?&]url=)[^&]*", lambda url: quote(rename_url(unquote(url[0])), safe=""), path
        )
    if path.startswith("/vsi"):
        return rename(path) if "}/" in path else rename_url(path)
    scheme, _, location = path.partition("://")
    if scheme in ("http", "https", "ftp"):
        return f"/vsicurl/{rename_url(path)}"
    return _VSI_PREFIXES[scheme] + rename(location) if scheme in _VSI_PREFIXES else None


@cache
def _load_gdal() -> ctypes.CDLL:
    """Return rasterio's GDAL library, with the signatures of the functions that are called."""
    # On POSIX, a symbol is also looked up in the libraries that an extension module links to.
    library_path = import_module("rasterio._base").__file__
    if os.name == "nt":
        bundled = Path(rasterio.__file__).parent.with_name("rasterio.libs").glob("gdal*.dll")
        library_path = next(map(str, bundled), None) or ctypes.util.find_library("gdal")
    gdal = ctypes.CDLL(library_path)
    pointer, text, size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
    for name, result_type, *argument_types in (
        ("VSICurlPartialClearCache", None, text),
        ("VSIErrorReset", None),
        ("VSIGetLastErrorMsg", text),
        ("VSIFOpenExL", pointer, text, text, ctypes.c_int),
        ("VSIFSeekL", ctypes.c_int, pointer, ctypes.c_uint64, ctypes.c_int),
        ("VSIFTellL", ctypes.c_uint64, pointer),
        ("VSIFReadL", size, pointer, size, size, pointer),
        ("VSIFCloseL", ctypes.c_int, pointer),
    ):
        function = getattr(gdal, name)
        function.restype, function.argtypes = result_type, argument_types
    return gdal
