"""Pascal VOC: one XML file for each image, with boxes, rotated boxes, polygons or points."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from deepscan.annotations.formats.document import (
    AnnotatedObject,
    AnnotationDocument,
    parse_attribute_value,
    wrap_parse_errors,
)
from deepscan.annotations.formats.shapes import parse_number, rotate_box
from deepscan.io.columns import BOX_COLUMN_NAMES
from deepscan.io.grouped_warnings import warn_grouped

#: The children of an `<object>` that have children of their own and are parsed.
_SUPPORTED_CONTAINER_TAGS = {"polygon", "robndbox", "bndbox", "point", "attributes"}
#: The tag of one coordinate of a vertex, such as `x`, `y2` or `x_left_top`.
_COORDINATE_TAG_PATTERN = re.compile(r"([xy])(\d*|_\w+)")


def parse_voc(root: Element, path: Path) -> AnnotationDocument:
    """Parse the root element of the VOC file `path`. An image without objects is empty.

    Coordinates are used as written, with no correction for 1-based indexing.

    Raises:
        InputError: An object's coordinates are missing or malformed.
    """
    image = _get_text(root, "filename")
    image_size = (
        _get_text(root, "size/width") or _get_text(root, "imagesize/ncols"),
        _get_text(root, "size/height") or _get_text(root, "imagesize/nrows"),
    )
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        if _get_text(element, "deleted") == "1":  # LabelMe keeps deleted objects in the file.
            continue
        attributes = _extract_attributes(element)
        with wrap_parse_errors(path, f"object {number}"):
            geometry = rotate_box(_parse_geometry(element), attributes.pop("rotation", None))
        label = _get_text(element, "name")
        objects.append(AnnotatedObject(image, label, geometry, image_size, attributes))
        container_tags = {child.tag for child in element if len(child)}
        for tag in container_tags - _SUPPORTED_CONTAINER_TAGS:
            warn_grouped(path, f"left out the <{tag}> of {{n}} objects.")
    return AnnotationDocument(path, objects, [image])


def _extract_attributes(element: Element) -> dict[str, object]:
    """Return an object's leaf elements, such as `difficult`, and CVAT's named attributes."""
    box_extras = [
        child for child in element.findall("bndbox/*") if not child.tag.startswith(("x", "y"))
    ]
    texts = {child.tag: _get_text(child) for child in (*element, *box_extras) if not len(child)}
    for attribute in element.findall("attributes/*"):
        texts[_get_text(attribute, "name")] = _get_text(attribute, "value")
    return {
        name: parse_attribute_value(text)
        for name, text in texts.items()
        if text and name not in ("name", "deleted", "")
    }


def _parse_geometry(element: Element) -> shapely.Geometry | None:
    """Return the most precise of an object's shapes, or `None` for a box of zeros."""
    rings = [_parse_vertices(polygon) for polygon in element.findall("polygon")]
    parts = [shapely.Polygon(ring) for ring in rings if len(ring) > 2]
    if parts:
        return parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)
    if element.find("robndbox/cx") is not None:
        names = ["cx", "cy", "w", "h", "angle"]
        x, y, width, height, angle = _parse_child_numbers(element, "robndbox", names)
        box = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        # The angle is in radians, unless it exceeds a full rotation.
        return rotate_box(box, angle if abs(angle) > math.tau else math.degrees(angle))
    for box_element in [*element.findall("robndbox"), *element.findall("bndbox")]:
        vertices = _parse_vertices(box_element)
        if len(vertices) > 2:
            return shapely.Polygon(vertices)
    if element.find("bndbox") is None:
        vertices = _parse_vertices(element)
        if len(vertices) == 1:
            return shapely.Point(vertices[0])
    xmin, ymin, xmax, ymax = _parse_child_numbers(element, "bndbox", BOX_COLUMN_NAMES)
    if xmax < xmin or ymax < ymin:
        raise ValueError("xmax or ymax is less than xmin or ymin")
    return shapely.box(xmin, ymin, xmax, ymax) if any((xmin, ymin, xmax, ymax)) else None


def _parse_vertices(element: Element) -> list[tuple[float, float]]:
    """Parse the vertices under `element`: numbered tags (x1, y1, ...), or x and y in each child."""
    coordinates: dict[str, list[float]] = {"x": [], "y": []}
    for child in element.iter():
        if match := _COORDINATE_TAG_PATTERN.fullmatch(child.tag):
            coordinates[match[1]].append(parse_number(_get_text(child)))
    xs, ys = coordinates["x"], coordinates["y"]
    if len(xs) != len(ys) or np.isnan([xs, ys]).any():
        raise ValueError(f"<{element.tag}> needs an x and a y for each corner")
    return list(zip(xs, ys, strict=True))


def _parse_child_numbers(element: Element, tag: str, names: list[str]) -> list[float]:
    """Parse the number at `tag/name` for each of `names`, or raise `ValueError`."""
    texts = {name: _get_text(element, f"{tag}/{name}") for name in names}
    numbers = [parse_number(text) for text in texts.values()]
    if not np.isfinite(numbers).all():
        raise ValueError(f"<{tag}> needs {len(names)} numbers, and has {texts}")
    return numbers


def _get_text(element: Element, xpath: str = ".") -> str:
    return element.findtext(xpath, "").strip()
