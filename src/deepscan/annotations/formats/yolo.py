"""YOLO text files: a line for each object, in coordinates normalized to the upright image."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from deepscan.annotations.annotation_set import NORMALIZED_IMAGE_SIZE
from deepscan.annotations.formats.document import AnnotatedObject, wrap_parse_errors
from deepscan.annotations.formats.shapes import create_polygon, parse_finite_numbers
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.system.parsing import read_text

#: How far outside [0, 1] a coordinate may be, because an oriented box can extend past the image.
_COORDINATE_TOLERANCE = 0.5
#: The number of characters at the start of a file from which its format is detected.
_DETECTION_LENGTH = 2**16
_THREE_NUMBERS_PATTERN = re.compile(r"(-?[\d.,]+(e[-+]?\d+)?(\s+|$)){3}", re.IGNORECASE)


class YoloSchema(NamedTuple):
    """What a dataset declares about the numbers in its text files."""

    #: The file that declares it, if any.
    path: Path | None = None
    #: Maps a class index to its name. Empty if the classes are not named.
    class_names: Mapping[int, str] = {}
    #: How many numbers after each box belong to its keypoints.
    keypoint_value_count: int = 0


def read_lines(path: Path) -> list[str]:
    """Read the stripped lines of a text file, or raise `InputError` if it is not UTF-8."""
    return [line.strip() for line in read_text(path).splitlines()]


def is_data_line(line: str) -> bool:
    """Return whether a stripped line is neither blank nor a comment."""
    return bool(line) and not line.startswith("#")


def is_yolo_text(path: Path) -> bool:
    """Return whether a file has no data line, or its first starts with three numbers."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(_DETECTION_LENGTH).splitlines()
    first_line = next(filter(is_data_line, map(str.strip, lines)), None)
    return first_line is None or bool(_THREE_NUMBERS_PATTERN.match(first_line))


def read_yolo_objects(path: Path, image: str, schema: YoloSchema) -> list[AnnotatedObject]:
    """Read the boxes, oriented boxes and polygons in the text file `path`, which labels `image`.

    Raises:
        InputError: A line is malformed, or its class is not in `schema`.
    """
    objects = []
    for line_number, line in enumerate(read_lines(path), 1):
        if is_data_line(line):
            with wrap_parse_errors(path, f"line {line_number}"):
                objects.append(_parse_line(line, image, schema))
    if schema.keypoint_value_count:
        warn_grouped(
            path, "left out the keypoints of {n} objects with a box or outline.", len(objects)
        )
    return objects


def _parse_line(line: str, image: str, schema: YoloSchema) -> AnnotatedObject:
    """Parse a class index, then `x y width height` or polygon vertices, then an optional score."""
    class_index, *values = parse_finite_numbers(line.split())
    keypoints_end = 4 + schema.keypoint_value_count
    if len(values) >= keypoints_end:
        del values[4:keypoints_end]
    if len(values) < 4 or class_index < 0 or not class_index.is_integer():
        raise ValueError("a YOLO line is a class number and then x, y, width, height, or corners")
    class_names = schema.class_names
    if class_names and class_index not in class_names:
        raise ValueError(
            f"class {class_index:g} is not among the {len(class_names)} in {schema.path}"
        )
    if min(values) < -_COORDINATE_TOLERANCE or max(values) > 1 + _COORDINATE_TOLERANCE:
        raise ValueError(
            f"{max(values, key=abs):g} is not a fraction from 0 to 1. Pixels and track numbers "
            "cannot be read, and keypoints need the kpt_shape of their data.yaml"
        )
    attributes: dict[str, object] = {}
    if len(values) % 2 == 1:
        attributes["score"] = values.pop()
    if len(values) > 4:
        geometry = create_polygon(np.reshape(values, (-1, 2)))
    else:
        x, y, width, height = values
        if width < 0 or height < 0:
            raise ValueError("the width or height is negative")
        geometry = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    label = class_names.get(int(class_index), str(int(class_index)))
    return AnnotatedObject(image, label, geometry, NORMALIZED_IMAGE_SIZE, attributes)
