"""The ground sample distance (GSD) of a photo, from its EXIF and XMP tags.

The GSD is the distance to the ground divided by the focal length in pixels. Editors crop and resize
photos without updating every tag, so each of the two is checked against the other tags.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from rasterio import DatasetReader

from deepscan.raster.provenance import Provenance

#: The diagonal of a 35 mm film frame, to which an equivalent focal length refers.
_FILM_DIAGONAL_MM = 43.27
#: The length of each EXIF `FocalPlaneResolutionUnit`. The default is the inch.
_RESOLUTION_UNITS_MM = {2: 25.4, 3: 10, 4: 1, 5: 0.001}
_CAMERA_ASPECT_RATIOS = (5 / 4, 4 / 3, 3 / 2, 16 / 9)
#: Sizes in pixels within this fraction are equal. An optical center is not exactly central.
_SIZE_TOLERANCE = 0.03
#: Two measurements of one focal length or distance within this fraction agree.
_MEASUREMENT_TOLERANCE = 0.2
#: Beyond this angle from nadir, the GSD varies too much within one photo.
_MAX_TILT_DEGREES = 25
#: Beyond this, the photo may show the horizon, or the gimbal did not report its angle.
_MAX_CORRECTED_TILT_DEGREES = 60
#: The tags that give the height above the ground. The GPS altitude is above sea level instead.
_HEIGHT_TAGS = ("AboveGroundAltitude", "RelativeAltitude", "AltitudeAGL")
_MIN_DISTANCE_M, _MAX_DISTANCE_M = 1, 10_000

#: Returns the number in a tag, or `None` if the tag is missing or not a number.
type _TagReader = Callable[[str], float | None]


class CameraInfo(NamedTuple):
    """The scale of a photo according to its tags.

    Attributes:
        gsd: Meters per pixel at the center, or `None` if the distance or focal length is missing.
        provenance: It is uncertain if the tags conflict.
    """

    gsd: float | None
    provenance: Provenance


class _Measurement(NamedTuple):
    value: float | None
    #: The conflict between tags that makes `value` uncertain, or "".
    conflict: str = ""


def read_camera_info(dataset: DatasetReader) -> CameraInfo | None:
    """Compute the GSD of a photo.

    Returns:
        `None` if the raster has no tag for a distance or a focal length, and so is not known to be
        a photo.
    """
    tags = dataset.tags() | dataset.tags(ns="EXIF")
    xmp = "".join(dataset.tags(ns="xml:XMP").values())

    def read_text(name: str) -> str:
        match = re.search(rf"\w:{name}\s*(?:=\s*['\"]|>)([^'\"<]*)", xmp)
        return tags.get(f"EXIF_{name}") or (match[1] if match else "")

    def read_number(name: str) -> float | None:
        with suppress(ValueError, ZeroDivisionError):
            return float(Fraction(read_text(name).strip("() ")))
        return None

    photo_tags = (*_HEIGHT_TAGS, "SubjectDistance", "FocalLength", "FocalLengthIn35mmFilm")
    if not any(map(read_number, photo_tags)):
        return None
    distance_m = _measure_distance(read_number, read_text("LRFStatus") in ("", "Normal"))
    focal_length_px = _measure_focal_length(read_number, sorted(dataset.shape))
    gsd = None
    if distance_m.value and focal_length_px.value:
        gsd = distance_m.value / focal_length_px.value
    if conflicts := "; ".join(filter(None, (focal_length_px.conflict, distance_m.conflict))):
        text = f"the resolution from its tags is only rough, because {conflicts}. Set image_gsd"
        return CameraInfo(gsd, Provenance("tag", text, is_uncertain=True))
    return CameraInfo(gsd, Provenance("tag", "from the camera's height and focal length"))


def _measure_distance(read_number: _TagReader, is_rangefinder_valid: bool) -> _Measurement:
    """Measure the meters from the camera to the ground, along the optical axis."""

    def read_distance(*names: str) -> float | None:
        values = filter(None, map(read_number, names))
        return next((m for m in values if _MIN_DISTANCE_M < m < _MAX_DISTANCE_M), None)

    pitch = read_number("GimbalPitchDegree")
    if pitch is None:
        pitch = read_number("CameraPitchDegree")
    tilt = 0 if pitch is None else abs(pitch + 90)  # A pitch of -90 is nadir.
    conflict = "the camera was tilted" if tilt > _MAX_TILT_DEGREES else ""

    distance = read_distance(*_HEIGHT_TAGS)
    if distance and tilt <= _MAX_CORRECTED_TILT_DEGREES:
        distance /= math.cos(math.radians(tilt))
    # A height is usually above the take-off point, while a laser measures the ground in view.
    if is_rangefinder_valid and (laser_distance := read_distance("LRFTargetDistance")):
        if distance and not math.isclose(laser_distance, distance, rel_tol=_MEASUREMENT_TOLERANCE):
            conflict = conflict or "the laser range, which is used, differs from the flying height"
        distance = laser_distance
    return _Measurement(distance or read_distance("SubjectDistance"), conflict)


def _measure_focal_length(read_number: _TagReader, size: list[int]) -> _Measurement:
    """Measure the focal length in the pixels of a photo whose sides, shorter first, are `size`."""
    sensor_focal_length = _read_sensor_focal_length(read_number)
    equivalent_mm = read_number("FocalLengthIn35mmFilm")
    frame = _read_frame_size(read_number, size)
    if sensor_focal_length and equivalent_mm and frame == size:
        # No tag states another size, but the two focal lengths imply one.
        ratio = sensor_focal_length / (equivalent_mm / _FILM_DIAGONAL_MM * math.hypot(*size))
        if not math.isclose(ratio, 1, rel_tol=_MEASUREMENT_TOLERANCE):
            frame = [round(side * ratio) for side in size]
    if not sensor_focal_length:
        if not equivalent_mm:
            return _Measurement(None)
        sensor_focal_length = equivalent_mm / _FILM_DIAGONAL_MM * math.hypot(*frame)

    scale, conflict = _infer_resize_factor(size, frame)
    zoom = read_number("DigitalZoomRatio") or 1
    if zoom > 1 + _SIZE_TOLERANCE:
        # Cameras differ in whether their focal length tags include it.
        conflict = conflict or "a digital zoom was used, and is taken to add to the focal length"
        scale *= zoom
    return _Measurement(sensor_focal_length * scale, conflict)


def _read_sensor_focal_length(read_number: _TagReader) -> float | None:
    """Return the focal length in the camera's own pixels, which cropping does not change."""
    if calibrated := read_number("CalibratedFocalLength"):
        return calibrated
    focal_length_mm = read_number("FocalLength")
    pixels_per_unit = read_number("FocalPlaneXResolution")
    if not (focal_length_mm and pixels_per_unit):
        return None
    unit_code = int(read_number("FocalPlaneResolutionUnit") or 0)
    return focal_length_mm * pixels_per_unit / _RESOLUTION_UNITS_MM.get(unit_code, 25.4)


def _read_frame_size(read_number: _TagReader, size: list[int]) -> list[int]:
    """Return the sides of the photo as it was taken, shorter first, or `size` if none are stated.

    The optical center takes precedence, because editors rewrite the dimensions but not it.
    """
    center = [read_number(f"CalibratedOpticalCenter{axis}") or 0 for axis in "XY"]
    dimensions = [read_number(f"Pixel{axis}Dimension") or 0 for axis in "XY"]
    for frame in (sorted(2 * value for value in center), sorted(dimensions)):
        if frame[1] > 0:
            shorter_side = frame[0] if frame[0] > 0 else frame[1] * size[0] / size[1]
            return [round(shorter_side), round(frame[1])]
    return size


def _infer_resize_factor(size: list[int], frame: list[int]) -> tuple[float, str]:
    """Return by how much a photo of `size` was resized from `frame`, and any conflict.

    A photo that has the shape of the camera's frame is taken to be resized, and any other to be
    cropped. Neither is certain: a crop can keep the shape, and can be resized afterwards.
    """

    def is_equal(first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=_SIZE_TOLERANCE)

    aspect_ratio = size[1] / size[0]
    has_camera_shape = any(is_equal(aspect_ratio, ratio) for ratio in _CAMERA_ASPECT_RATIOS)
    if is_equal(size[1], frame[1]) and (has_camera_shape or not is_equal(size[0], frame[0])):
        return 1, ""  # Its long side is whole, as in a camera's own 16:9 mode.
    if is_equal(size[1], frame[1]):
        return 1, "the photo has the shape of a crop, and no tag gives its original size"
    if has_camera_shape and is_equal(aspect_ratio, frame[1] / max(frame[0], 1)):
        conflict = "the photo is not its original size, and is taken to be resized, not cropped"
        return size[1] / frame[1], conflict
    return 1, "the photo is not its original size, and is taken to be cropped, not resized"
