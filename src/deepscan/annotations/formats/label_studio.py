"""Label Studio: a project's tasks in one file, exported as JSON or as JSON-MIN.

A task is one image, and has annotations. An annotation is a list of results. A region (one object)
has a result for its shape, and may have more results for its class and its attributes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import shapely

from deepscan.annotations.annotation_set import NORMALIZED_IMAGE_SIZE
from deepscan.annotations.formats.document import (
    AnnotatedObject,
    AnnotationDocument,
    parse_name,
    wrap_parse_errors,
)
from deepscan.annotations.formats.shapes import (
    create_ellipse,
    create_polygon,
    parse_finite_numbers,
    parse_vertices,
    rotate_geometry,
)
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.io.sidecar import JsonObject
from deepscan.raster.sources import RASTER_SUFFIXES

_SIZE_KEYS = ("original_width", "original_height")
_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points")
#: The keys of brush masks, vector paths and video tracks.
_UNSUPPORTED_KEYS = {"rle", "imageDataURL", "vertices", "sequence"}
#: The keys of a JSON-MIN row that describe the annotation process, and not the image.
_WORKFLOW_KEYS = {
    *("id", "annotator", "annotation_id"),
    *("created_at", "updated_at", "lead_time", "agreement"),
}


def is_label_studio(rows: Sequence[object]) -> bool:
    """Return whether a decoded JSON list holds tasks or JSON-MIN rows."""
    return any(
        _is_task(row) or "annotation_id" in row or any(map(_is_region_list, row.values()))
        for row in rows
        if isinstance(row, dict)
    )


def parse_label_studio(rows: Sequence[JsonObject], path: Path) -> AnnotationDocument:
    """Parse the tasks or JSON-MIN rows of the file `path`, using one annotation for each image.

    That is the annotation marked as ground truth, or else the latest. An image with no submitted
    annotation is skipped.

    Raises:
        InputError: A value is missing or malformed, or a shape type is not supported.
    """
    annotations_by_image: dict[str, list[JsonObject]] = defaultdict(list)
    task_fields_by_image = {}
    for number, row in enumerate(rows, 1):
        with wrap_parse_errors(path, f"task {number}"):
            task = row if _is_task(row) else _convert_min_row(row, path)
            image, task_fields = _parse_task_data(task["data"])
            task_fields_by_image[image] = task_fields
            annotations_by_image[image] += [
                annotation
                for annotation in task.get("annotations") or task.get("completions") or []
                if not (annotation.get("was_cancelled") or annotation.get("skipped"))
            ]
    skipped_images = [image for image, items in annotations_by_image.items() if not items]
    warn_grouped(
        path,
        "left out {n} images that were skipped, or have no submitted annotation. Drafts and "
        "predictions are not labels.",
        len(skipped_images),
    )
    objects = []
    for image, annotations in annotations_by_image.items():
        if not annotations:
            continue
        if len(annotations) > 1:
            warn_grouped(
                path,
                "{n} images have several annotations. The one marked as ground truth is read, or "
                "else the latest.",
            )
        with wrap_parse_errors(path, f"the annotation of {image}"):
            # Unlike `max`, sorting selects the last of several with equal priority.
            results = sorted(annotations, key=_get_priority)[-1]["result"] or []
            objects += _parse_objects(results, image, task_fields_by_image[image], path)
    return AnnotationDocument(path, objects, list(annotations_by_image), skipped_images)


def _get_priority(annotation: JsonObject) -> tuple[bool, str]:
    timestamp = annotation.get("updated_at") or annotation.get("created_at") or ""
    return bool(annotation.get("ground_truth")), str(timestamp)


def _is_task(row: JsonObject) -> bool:
    return isinstance(row.get("data"), dict)


def _is_region_list(value: object) -> bool:
    return isinstance(value, list) and any(
        "original_width" in item or any(key.endswith("labels") for key in item)
        for item in value
        if isinstance(item, dict)
    )


def _convert_min_row(row: JsonObject, path: Path) -> JsonObject:
    """Convert a JSON-MIN row, which flattens one annotation and its task's data, to a task."""
    results, data = [], {}
    for key, value in row.items():
        if _is_region_list(value):
            results += [{**region, "from_name": key, "value": region} for region in value]
        elif isinstance(value, list) and value:
            warn_grouped(
                path, f"left out {key}, which JSON-MIN links to no shape. Export JSON to keep it."
            )
        elif key not in _WORKFLOW_KEYS:
            data[key] = value
    is_submitted = results or row.get("annotation_id")
    return {"data": data, "annotations": [row | {"result": results}] if is_submitted else []}


def _parse_task_data(data: JsonObject) -> tuple[str, JsonObject]:
    """Return the name of a task's image, and the task's other fields."""
    names = {key: _extract_path(value) for key, value in data.items() if isinstance(value, str)}
    if "image" in names:
        image_key = "image"
    else:
        paths = {key: PurePosixPath(name) for key, name in names.items()}
        raster_keys = [key for key in paths if paths[key].suffix.lower() in RASTER_SUFFIXES]
        if len({paths[key].name for key in raster_keys}) != 1:
            raise ValueError("its data should name one image, in a field called image")
        image_key = raster_keys[0]
    return names[image_key], {key: value for key, value in data.items() if key != image_key}


def _extract_path(value: str) -> str:
    """Return the file path in a URL that the server displayed, or `value` if it is not a URL."""
    if not value.startswith("/data/") and "://" not in value:
        return value
    url = urlsplit(value)
    query = parse_qs(url.query.replace("+", "%2B"))  # A plus sign is literal, not a space.
    paths = query.get("d") or query.get("filepath")
    return paths[0] if paths else unquote(url.path)


def _parse_objects(
    results: list[JsonObject], image: str, task_fields: JsonObject, path: Path
) -> list[AnnotatedObject]:
    """Convert one annotation to objects, which inherit `task_fields` and image-level answers."""
    regions, answers_by_id = _group_results(results, path)
    region_ids = {region[0].get("id") for region in regions} - {None}
    image_answers = [
        answer
        for result_id, answers in answers_by_id.items()
        if result_id not in region_ids
        for answer in answers
    ]
    if image_answers and not regions:
        warn_grouped(path, "left out the answers about {n} images with no shape.")
    objects = []
    for region in regions:
        shape_result = region[0]
        image_size: Sequence[float] = NORMALIZED_IMAGE_SIZE
        if shape_result.get("original_width"):
            image_size = parse_finite_numbers(shape_result[key] for key in _SIZE_KEYS)
        geometry = _parse_geometry(shape_result["value"], image_size)
        if shape_result.get("parentID") in region_ids and isinstance(geometry, shapely.Point):
            warn_grouped(path, "left out {n} points that are grouped with a box or outline.")
            continue
        region_answers = answers_by_id.get(shape_result.get("id"), [])
        labels, attributes = _extract_labels_and_attributes([*region, *region_answers])
        if len(labels) > 1:
            warn_grouped(
                path, "{n} objects have several labels. All but the first are in other_labels."
            )
            attributes["other_labels"] = ", ".join(labels[1:])
        _, image_attributes = _extract_labels_and_attributes(image_answers)
        attributes = task_fields | image_attributes | attributes
        label = parse_name(labels[0], "label") if labels else ""
        objects.append(AnnotatedObject(image, label, geometry, image_size, attributes))
    return objects


def _group_results(
    results: list[JsonObject], path: Path
) -> tuple[list[list[JsonObject]], dict[object, list[JsonObject]]]:
    """Return the results with a geometry grouped by region, and the other results by ID."""
    regions: dict[object, list[JsonObject]] = defaultdict(list)
    answers_by_id: dict[object, list[JsonObject]] = defaultdict(list)
    occurrences: Counter[object] = Counter()
    for result in results:
        value = result.get("value") or {}
        if value.keys() & _UNSUPPORTED_KEYS:
            raise ValueError(
                "brush masks, vectors and video tracks cannot be read. Export brush masks as "
                "COCO, or draw rectangles, polygons, ellipses or keypoints"
            )
        if "x" in value or "points" in value:
            # JSON-MIN has no IDs, so the geometry is part of the key. A control that repeats a
            # key starts another region.
            region_key = (result.get("id"), str([value.get(key) for key in _GEOMETRY_KEYS]))
            control_key = (region_key, result.get("from_name"))
            occurrences[control_key] += 1
            regions[region_key, occurrences[control_key]].append(result)
        elif value:
            answers_by_id[result.get("id")].append(result)
        else:
            warn_grouped(path, "left out {n} relations between regions.")
    return list(regions.values()), answers_by_id


def _extract_labels_and_attributes(results: list[JsonObject]) -> tuple[list[str], JsonObject]:
    """Return the classes in `results`, and their other answers keyed by control name."""
    labels: list[str] = []
    attributes = {}
    for result in results:
        for key, value in result["value"].items():
            if key.endswith("labels"):
                labels += [value] if isinstance(value, str) else value
            elif key not in (*_GEOMETRY_KEYS, *_SIZE_KEYS, "closed"):
                name = key if key == "score" else result.get("from_name", key)
                attributes[name] = _flatten_value(value)
        if result.get("score") is not None:
            attributes["score"] = result["score"]
        if note := (result.get("meta") or {}).get("text"):
            attributes["note"] = _flatten_value(note)
    return labels, attributes


def _flatten_value(value: object) -> object:
    """Join a list, nested or not, into comma-separated text. Return any other value unchanged."""
    if isinstance(value, list):
        return ", ".join(str(_flatten_value(item)) for item in value)
    return value


def _parse_geometry(value: JsonObject, image_size: Sequence[float]) -> shapely.Geometry:
    """Convert a result's `value`, in percent of the image, to a geometry in pixels.

    `x, y` is a box's top-left corner or an ellipse's center, and is the pivot of `rotation`.
    """
    scale = (image_size[0] / 100, image_size[1] / 100)

    def parse_pair(x_key: str, y_key: str) -> list[float]:
        return (parse_vertices([(value[x_key], value[y_key])])[0] * scale).round(9).tolist()

    if "points" in value:
        return create_polygon((parse_vertices(value["points"]) * scale).round(9))
    x, y = parse_pair("x", "y")
    is_ellipse = "radiusX" in value
    x_key, y_key = ("radiusX", "radiusY") if is_ellipse else ("width", "height")
    if y_key not in value:  # A keypoint has no height. Its width is that of its marker.
        return shapely.Point(x, y)
    extent_x, extent_y = parse_pair(x_key, y_key)
    (degrees,) = parse_finite_numbers([value.get("rotation") or 0])
    if degrees and image_size == NORMALIZED_IMAGE_SIZE:
        raise ValueError(f"a rotated shape needs {' and '.join(_SIZE_KEYS)}")
    if is_ellipse:
        geometry = create_ellipse(x, y, extent_x, extent_y)
    else:
        geometry = shapely.box(x, y, x + extent_x, y + extent_y)
    return rotate_geometry(geometry, degrees, (x, y))
