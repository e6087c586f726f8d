"""`RasterSource`, which identifies one input image, and the patterns that classify paths."""

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from affine import Affine

from deepscan.geo.geometry import Array

RASTER_SUFFIXES = frozenset(
    {".tif", ".tiff", ".vrt", ".jp2", ".j2k", ".png", ".jpg", ".jpeg", ".img", ".webp", ".bmp"}
)
# The suffixes of deepscan's outputs, which a directory scan must not take for inputs.
SIDECAR_SUFFIX = ".deepscan.json"
CLASSES_SUFFIX = ".classes.tif"
PROBABILITIES_SUFFIX = ".probabilities.tif"
RUN_SUFFIX = ".deepscan-run"
#: Written into the header of each saved plot, so that a directory scan can exclude it.
PLOT_MARKER = "drawn by deepscan"

#: Matches a URL, a GDAL virtual path, or a GDAL connection string such as `NETCDF:"a.nc":rgb`.
NON_FILE_PATTERN = re.compile(r"[a-z][a-z0-9+]+://|/vsi|[A-Za-z][A-Za-z0-9_]+:")
#: Occurs in a path that GDAL reads over a network.
REMOTE_PATTERN = re.compile(
    r"\b(?!file|zip:|tar:|gzip:|vrt:)[a-z][a-z0-9+]+://|/vsi(curl|s3|gs|az|adls|oss|swift)"
)


class DatasetMetadata(NamedTuple):
    """The fields of a `RasterProfile` that are copied from an in-memory rasterio dataset."""

    transform: Affine
    crs: str | None
    nodata: float | None
    band_colors: tuple[str, ...]
    band_encodings: tuple[tuple[float, float], ...]


@dataclass(frozen=True, eq=False)
class RasterSource:
    """One input image: either a `path` that GDAL opens or an `array` in memory.

    Attributes:
        name: The `image_path` in results: the path as given, or "" for a single array.
        path: The path, URL, connection string or VRT XML to pass to GDAL.
        array: (bands, height, width) pixels, possibly a masked array.
        dataset_metadata: The metadata of an `array` that was read from a rasterio dataset.
        file: The absolute path of the local file that contains the image.
        zip_member: The name of the image inside `file`, if that is a zip archive.
        is_discovered: The image was found by scanning a directory, a zip archive or a glob
            pattern, and was not named by the user.
    """

    name: str
    path: str | None = None
    array: Array | None = None
    dataset_metadata: DatasetMetadata | None = None
    file: Path | None = None
    zip_member: str | None = None
    is_discovered: bool = False

    @property
    def is_remote(self) -> bool:
        """Whether the image is read over a network."""
        return not self.file and bool(REMOTE_PATTERN.search(self.path or ""))

    @property
    def absolute_path(self) -> str | None:
        """The absolute path of a local image, including any zip member, or else `None`."""
        return str(self.file / (self.zip_member or "")) if self.file else None

    def read_bytes(self) -> bytes:
        """Read the encoded content of a local file or zip member."""
        file = self.file or Path(self.name)
        if not self.zip_member:
            return file.read_bytes()
        with zipfile.ZipFile(file) as archive:
            return archive.read(list_zip_members(archive)[self.zip_member])

    def __str__(self) -> str:
        return self.name or "the image"


def list_zip_members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Map the name of each member, as GDAL normalizes it, to the name stored in `archive`."""
    return {name.replace("\\", "/").removeprefix("./"): name for name in archive.namelist()}
