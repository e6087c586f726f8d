"""COCO: boxes, polygons, run-length masks or keypoints for many images in one JSON file."""

from pathlib import Path

import numpy as np
import shapely

from deepscan.annotations.formats.document import (
    AnnotatedObject,
    AnnotationDocument,
    parse_name,
    wrap_parse_errors,
)
from deepscan.annotations.formats.shapes import (
    check_mask_size,
    merge_parts,
    polygonize_run_lengths,
    rotate_box,
)
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.io.sidecar import JsonObject

#: An annotation's keys that are not attributes of its object.
_STRUCTURAL_KEYS = {
    *("id", "image_id", "category_id", "iscrowd", "attributes"),
    *("bbox", "bbox_mode", "area", "segmentation", "keypoints", "num_keypoints"),
}


def parse_coco(content: JsonObject, path: Path) -> AnnotationDocument:
    """Parse the decoded JSON of the COCO file `path`. An image without annotations is empty.

    Raises:
        InputError: A value is missing or malformed, or an ID is unknown.
    """
    with wrap_parse_errors(path, "images"):
        images = {_normalize_id(image["id"]): image for image in content["images"]}
        image_names = {
            image_id: parse_name(image["file_name"], f"file_name of image {image_id}")
            for image_id, image in images.items()
        }
        if not all(image_names.values()):
            raise ValueError("an image has a null or blank file_name")
        if len(images) < len(content["images"]):
            raise ValueError("two images have the same id")
    with wrap_parse_errors(path, "categories"):
        categories = {_normalize_id(item["id"]): item for item in content.get("categories") or []}
        labels = {
            category_id: parse_name(category["name"], "name")
            for category_id, category in categories.items()
        }
    with wrap_parse_errors(path, "annotations"):
        annotations = content.get("annotations") or []
        all_are_crowds = len(annotations) > 1 and all(map(_is_crowd, annotations))

    objects, annotated_images = [], set()
    for number, annotation in enumerate(annotations, 1):
        with wrap_parse_errors(path, f"annotation {number}"):
            image_id = _normalize_id(annotation["image_id"])
            category_id = _normalize_id(annotation.get("category_id"))
            if image_id not in images:
                raise ValueError(f"image_id {image_id} is not among the images")
            image, image_name = images[image_id], image_names[image_id]
            annotated_images.add(image_name)
            if _is_crowd(annotation) and not _is_single_object(annotation, all_are_crowds, path):
                continue
            if labels and category_id not in labels:
                raise ValueError(f"category_id {category_id!r} is not among the categories")
            image_size = [image.get("width"), image.get("height")]
            if _has_mask(annotation):
                height, width = map(int, annotation["segmentation"]["size"])
                check_mask_size(width, height, image_size)
                image_size = [width, height]
            attributes = _extract_attributes(annotation)
            geometry = rotate_box(_parse_geometry(annotation), attributes.pop("rotation", None))
            label = labels.get(category_id, category_id)
            category = categories.get(category_id, {})
            objects += [
                AnnotatedObject(image_name, label, item, image_size, attributes)
                for item in _resolve_keypoints(geometry, annotation, category, path)
            ]
    return AnnotationDocument(path, objects, list(image_names.values()), annotated_images)


def _normalize_id(value: object) -> str:
    return "" if value is None else str(value).strip().removesuffix(".0")


def _is_crowd(annotation: JsonObject) -> bool:
    return _normalize_id(annotation.get("iscrowd")).lower() in ("1", "true")


def _has_mask(annotation: JsonObject) -> bool:
    return isinstance(annotation.get("segmentation"), dict)


def _is_single_object(crowd: JsonObject, all_are_crowds: bool, path: Path) -> bool:
    """Return whether an annotation with `iscrowd` is really one object, and warn either way.

    CVAT, which is recognized by its `attributes` key, and its converters set it on every mask.
    """
    if _has_mask(crowd) and ("attributes" in crowd or all_are_crowds):
        warn_grouped(
            path,
            "{n} masks are marked as crowds, as CVAT marks every mask. Each is read as one object.",
        )
        return True
    warn_grouped(
        path,
        "left out {n} crowd regions, which are not single objects. Detections in them count as "
        "false positives.",
    )
    return False


def _extract_attributes(annotation: JsonObject) -> dict[str, object]:
    attributes = {key: value for key, value in annotation.items() if key not in _STRUCTURAL_KEYS}
    nested = annotation.get("attributes")
    if isinstance(nested, dict):
        attributes |= nested
    elif nested:
        attributes["attributes"] = nested
    return attributes


def _parse_geometry(annotation: JsonObject) -> shapely.Geometry | None:
    """Return the mask, else the polygon, else the box, or `None` if there are only keypoints."""
    if _has_mask(annotation):
        return _parse_mask(annotation["segmentation"])
    if segmentation := annotation.get("segmentation"):
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        parts = [
            shapely.Polygon(np.array(ring, float).reshape(-1, 2))
            for ring in rings
            if len(ring) >= 6
        ]
        if parts:
            return merge_parts(parts)
    if annotation.get("keypoints"):
        box_size = (annotation.get("bbox") or [])[2:]
        if not any(box_size):
            return None
    box = np.array(annotation["bbox"], float)
    if box.shape != (4,) or not np.isfinite(box).all() or (box[2:] < 0).any():
        message = f"bbox is {annotation['bbox']}, and should be [x, y, width, height]"
        if box.shape == (5,):
            message += " with any rotation in degrees as an attribute"
        raise ValueError(message)
    x, y, width, height = box
    return shapely.box(x, y, x + width, y + height)


def _resolve_keypoints(
    geometry: shapely.Geometry | None, annotation: JsonObject, category: JsonObject, path: Path
) -> list[shapely.Geometry]:
    """Return one geometry for each object of an annotation: `geometry`, or else its keypoints."""
    values = annotation.get("keypoints")
    if not values:
        return [geometry]
    if len(values) == 2:  # A single point without a visibility flag.
        values = [*values, 2]
    keypoints = np.array(values, float).reshape(-1, 3)
    points = keypoints[keypoints[:, 2] > 0, :2]  # A visibility of 0 means not labeled.
    if geometry is not None:
        if len(points):
            warn_grouped(path, "left out the keypoints of {n} objects with a box or outline.")
        return [geometry]
    if not len(points):
        warn_grouped(path, "left out {n} objects with no labelled keypoint.")
    elif len(points) > 1 and category.get("skeleton"):
        warn_grouped(path, "{n} skeletons are each read as one point, the mean of their keypoints.")
        points = points.mean(axis=0, keepdims=True)
    elif len(points) > 1:
        warn_grouped(
            path, "{n} annotations have several keypoints. Each point is read as one object."
        )
    return list(shapely.points(points))


def _parse_mask(segmentation: JsonObject) -> shapely.Geometry:
    """Polygonize a run-length mask, whose runs are column-major and start with background."""
    height, width = map(int, segmentation["size"])
    counts = segmentation["counts"]
    run_lengths = _decode_compressed_counts(counts) if isinstance(counts, str) else list(counts)
    return polygonize_run_lengths(run_lengths, width, height, column_major=True)


def _decode_compressed_counts(text: str) -> list[int]:
    """Decode COCO's compressed run lengths.

    Each character holds five bits of a signed integer, and a continuation bit. From the fourth
    integer on, each is the difference from the run length two positions earlier.
    """
    run_lengths: list[int] = []
    value = bit_count = 0
    for character in text:
        code = ord(character) - ord("0")
        value += (code % 32) << bit_count
        bit_count += 5
        if not 0 <= code < 64 or bit_count > 65:
            raise ValueError("the mask's counts are not in COCO's compressed format")
        if code >= 32:  # The continuation bit.
            continue
        if code >= 16:  # The sign bit.
            value -= 1 << bit_count
        if len(run_lengths) > 2:
            value += run_lengths[-2]
        run_lengths.append(value)
        value = bit_count = 0
    return run_lengths
