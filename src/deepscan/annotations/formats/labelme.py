"""Labelme: one JSON file for each image."""

import base64
import io
import math
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from deepscan.annotations.formats.document import (
    AnnotatedObject,
    AnnotationDocument,
    merge_grouped_objects,
    parse_name,
    wrap_parse_errors,
)
from deepscan.annotations.formats.shapes import (
    check_mask_size,
    create_ellipse,
    create_polygon,
    parse_vertices,
    polygonize_mask,
)
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.io.sidecar import JsonObject

#: A shape's keys that are not attributes of its object.
_STRUCTURAL_KEYS = {"label", "points", "shape_type", "mask", "flags", "attributes"}


def parse_labelme(content: JsonObject, path: Path) -> AnnotationDocument:
    """Parse the decoded JSON of the Labelme file `path`. An image without shapes is empty.

    Raises:
        InputError: A value is missing or malformed, or a shape type is not supported.
    """
    image_size = (content.get("imageWidth"), content.get("imageHeight"))
    with wrap_parse_errors(path, "shapes"):
        image = parse_name(content.get("imagePath"), "imagePath")
        shapes = list(content["shapes"])
        image_flags = dict(content.get("flags") or {})
    objects = []
    for number, shape in enumerate(shapes, 1):
        with wrap_parse_errors(path, f"shape {number}"):
            shape_type = shape.get("shape_type") or "polygon"
            attributes = _extract_attributes(shape, image_flags)
            label = parse_name(shape["label"], "label")
            geometry = _parse_geometry(shape_type, shape)
        item = AnnotatedObject(image, label, geometry, image_size, attributes)
        objects.append((item, shape_type in ("polygon", "mask")))
    if not shapes and any(image_flags.values()):
        warn_grouped(path, "left out the flags of {n} images with no shape.")
    return AnnotationDocument(path, merge_grouped_objects(objects, path), [image])


def _extract_attributes(shape: JsonObject, image_flags: JsonObject) -> dict[str, object]:
    """Return the non-blank flags and extra keys. The shape's values override the image's."""
    values = image_flags | {key: shape[key] for key in shape if key not in _STRUCTURAL_KEYS}
    values = values | (shape.get("flags") or {}) | (shape.get("attributes") or {})
    return {key: value for key, value in values.items() if value not in (None, "", [])}


def _parse_geometry(shape_type: str, shape: JsonObject) -> shapely.Geometry:
    vertices = parse_vertices(shape["points"])
    match shape_type:
        case "rectangle":  # The corners are in drawing order.
            return shapely.box(*vertices.min(axis=0), *vertices.max(axis=0))
        case "polygon" | "oriented_rectangle" | "rotation":
            return create_polygon(vertices)
        case "circle":
            center, boundary_point = vertices
            radius = math.dist(center, boundary_point)
            return create_ellipse(center[0], center[1], radius, radius)
        case "point" | "points":
            return shapely.MultiPoint(vertices)
        case "line" | "linestrip":  # Two vertices give a line, which is dropped with a warning.
            return create_polygon(vertices[:2])
        case "mask":
            mask_image = Image.open(io.BytesIO(base64.b64decode(shape["mask"])))
            check_mask_size(*mask_image.size)
            left, top = vertices.min(axis=0).astype(int)
            return polygonize_mask(np.array(mask_image.convert("L")) > 0, left, top)
    raise ValueError(f"a {shape_type} cannot be read. Draw a rectangle, polygon, circle or point")
