"""The position and heading of a photo, from its EXIF and XMP tags."""

import math
import re
from typing import NamedTuple

from rasterio import DatasetReader

_HEADING_TAGS = ("GimbalYawDegree", "Yaw", "GPSImgDirection", "FlightYawDegree")
_NUMBER_PATTERN = re.compile(r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


class PhotoPosition(NamedTuple):
    """The WGS 84 position of a camera, in degrees.

    Attributes:
        longitude: East of Greenwich.
        latitude: North of the equator.
        heading: The direction of the top of the photo, clockwise from north, or NaN if unknown.
    """

    longitude: float
    latitude: float
    heading: float


def read_photo_position(dataset: DatasetReader) -> PhotoPosition | None:
    """Read the GPS tags of `dataset`. Returns `None` if they are missing or have no fix."""
    tags = dataset.tags() | dataset.tags(ns="EXIF")
    xmp = "".join(dataset.tags(ns="xml:XMP").values())

    def read_degrees(name: str) -> float:
        """Parse decimal degrees, or degrees, minutes and seconds. A missing tag gives NaN."""
        match = re.search(rf"\w:{name}\s*(?:=\s*['\"]|>)([^'\"<]*)", xmp, re.IGNORECASE)
        text = tags.get(f"EXIF_{name}") or (match[1] if match else "")
        numbers = _NUMBER_PATTERN.findall(text)[:3]
        if not numbers:
            return math.nan
        degrees = sum(float(number) / 60**index for index, number in enumerate(numbers))
        hemisphere = tags.get(f"EXIF_{name}Ref", text[-1])
        return -abs(degrees) if hemisphere.startswith(("S", "W")) else degrees

    def read_first(*names: str) -> float:
        return next(filter(math.isfinite, map(read_degrees, names)), math.nan)

    # Some DJI firmware misspells the longitude tag.
    longitude, latitude = read_first("GPSLongitude", "GpsLongtitude"), read_first("GPSLatitude")
    if not (abs(longitude) <= 180 and abs(latitude) <= 90) or longitude == latitude == 0:
        return None
    return PhotoPosition(longitude, latitude, read_first(*_HEADING_TAGS))
