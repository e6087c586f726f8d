"""CVAT for images: the shapes of a job, a task or a project in one XML file."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import shapely
from shapely.affinity import translate

from deepscan.annotations.annotation_set import parse_split_name
from deepscan.annotations.formats.document import (
    AnnotatedObject,
    AnnotationDocument,
    merge_grouped_objects,
    parse_attribute_value,
    wrap_parse_errors,
)
from deepscan.annotations.formats.shapes import (
    check_mask_size,
    create_ellipse,
    create_polygon,
    parse_finite_numbers,
    parse_vertices,
    polygonize_run_lengths,
    rotate_geometry,
)
from deepscan.errors import InputError
from deepscan.io.grouped_warnings import warn_grouped

#: The XML attributes that hold the coordinates of each shape without a `points` list.
_COORDINATE_KEYS = {
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
    "mask": ("left", "top", "width", "height"),
}
_SHAPE_TAGS = {*_COORDINATE_KEYS, "polygon", "polyline", "points", "skeleton"}
#: A shape's XML attributes that are not attributes of its object.
_STRUCTURAL_KEYS = {"label", "points", "rle", "rotation", "outside"}.union(
    *_COORDINATE_KEYS.values()
)


def parse_cvat(root: Element, path: Path) -> AnnotationDocument:
    """Parse the root element of the CVAT file `path`. An image without shapes is empty.

    Raises:
        InputError: The file holds video tracks or no image, or a value is missing or malformed.
    """
    if root.find("track") is not None:
        raise InputError(f"{path} holds CVAT's video tracks. Export 'CVAT for images 1.1'.")
    images = root.findall("image")
    if not images:
        raise InputError(f"{path} lists no <image>. From CVAT, export 'CVAT for images 1.1'.")
    name_counts = Counter(image.get("name") for image in images)
    default_subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or ""
    objects, image_names, incomplete_images, splits = [], [], set(), {}
    for number, image in enumerate(images, 1):
        with wrap_parse_errors(path, f"image {number}"):
            name = image.attrib["name"]
            subset = image.get("subset", default_subset).strip()
        name = _resolve_image_name(name, subset, path.parent, is_unique=name_counts[name] == 1)
        image_names.append(name)
        if subset not in ("", "default"):
            splits[name] = parse_split_name(subset) or subset
        objects += _parse_objects(image, name, path)
        if image.find("cuboid") is not None:
            incomplete_images.add(name)
    return AnnotationDocument(path, objects, image_names, incomplete_images, splits)


def _resolve_image_name(name: str, subset: str, directory: Path, *, is_unique: bool) -> str:
    """Return the image's path in the export, or else a name that is unique in the file."""
    # A project export has an image directory for each subset, and a task export does not.
    candidates = [f"images/{subset}/{name}", f"images/{name}"] if subset else [f"images/{name}"]
    for candidate in candidates:
        if (directory / candidate).is_file():
            return candidate
    return f"{subset}/{name}" if subset and not is_unique else name


def _parse_objects(image: Element, image_name: str, path: Path) -> list[AnnotatedObject]:
    image_size = (image.get("width"), image.get("height"))
    objects = []
    for number, shape in enumerate(image, 1):
        if shape.tag not in _SHAPE_TAGS:
            warn_grouped(
                path, f"left out {{n}} of <{shape.tag}>, which is not a box, outline or point."
            )
            continue
        if shape.get("outside") == "1":  # A tracked object that has left the frame.
            continue
        with wrap_parse_errors(path, f"shape {number} of {image_name}"):
            geometry = _parse_geometry(shape, image_size, path)
        label, attributes = shape.get("label", ""), _extract_attributes(shape)
        item = AnnotatedObject(image_name, label, geometry, image_size, attributes)
        objects.append((item, shape.tag in ("polygon", "mask")))
    return merge_grouped_objects(objects, path)


def _extract_attributes(shape: Element) -> dict[str, object]:
    texts = {key: text for key, text in shape.items() if key not in _STRUCTURAL_KEYS}
    texts |= {child.get("name", ""): child.text or "" for child in shape.findall("attribute")}
    if texts.get("group_id") == "0":  # CVAT's value for no group.
        del texts["group_id"]
    return {key: parse_attribute_value(text.strip()) for key, text in texts.items() if text.strip()}


def _parse_geometry(shape: Element, image_size: Sequence[object], path: Path) -> shapely.Geometry:
    if shape.tag in _COORDINATE_KEYS:
        coordinates = parse_finite_numbers(
            [shape.attrib[key] for key in _COORDINATE_KEYS[shape.tag]]
        )
        (degrees,) = parse_finite_numbers([shape.get("rotation") or 0])
        if shape.tag == "mask":
            left, top, width, height = coordinates
            check_mask_size(width, height, image_size)
            run_lengths = [int(run_length) for run_length in shape.attrib["rle"].split(",")]
            outline = polygonize_run_lengths(run_lengths, int(width), int(height))
            return translate(outline, left, top)
        create_geometry = shapely.box if shape.tag == "box" else create_ellipse
        return rotate_geometry(create_geometry(*coordinates), degrees)
    if shape.tag == "skeleton":
        warn_grouped(path, "{n} skeletons are each read as one point, the mean of their keypoints.")
        keypoints = [
            _split_points(child)[0]
            for child in shape.findall("points")
            if child.get("outside") != "1"
        ]
        return shapely.MultiPoint(parse_vertices(keypoints)).centroid
    vertices = parse_vertices(_split_points(shape))
    if shape.tag == "points":
        if len(vertices) > 1:
            warn_grouped(path, "{n} shapes have several points. Each is read as one object.")
        return shapely.MultiPoint(vertices)
    if shape.tag == "polyline":  # Two vertices give a line, which is dropped with a warning.
        return create_polygon(vertices[:2])
    return create_polygon(vertices)


def _split_points(shape: Element) -> list[list[str]]:
    return [pair.split(",") for pair in shape.attrib["points"].split(";")]
