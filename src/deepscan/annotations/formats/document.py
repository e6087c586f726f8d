"""The common output of the labeling-tool parsers, and its conversion to annotation sets."""

import math
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from PIL.Image import DecompressionBombError
from shapely.errors import ShapelyError

from deepscan.annotations.annotation_set import IMAGE_SIZE_COLUMNS, SPLIT_COLUMN, AnnotationSet
from deepscan.annotations.formats.shapes import merge_parts, parse_number
from deepscan.errors import DeepscanError, InputError
from deepscan.io.columns import BOX_COLUMN_NAMES, POINT_COLUMN_NAMES
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.system.parsing import check_column_count

#: An attribute with one of these names gets the prefix `attribute_`.
_RESERVED_COLUMNS = {
    *BOX_COLUMN_NAMES,
    *POINT_COLUMN_NAMES,
    *IMAGE_SIZE_COLUMNS,
    *(SPLIT_COLUMN, "image_path", "label", "score", "geometry"),
}
#: What Python and the libraries raise for a value of the wrong type, shape or range. Pillow raises
#: `SyntaxError` for a corrupt PNG, and shapely `NotImplementedError` for a curve.
_MALFORMED_VALUE_ERRORS = (
    *(ArithmeticError, AttributeError, IndexError, OSError, TypeError, ValueError),
    *(DecompressionBombError, NotImplementedError, RecursionError, ShapelyError, SyntaxError),
)
#: A library's message may quote a value of any length.
_MAX_REASON_LENGTH = 500


class AnnotatedObject(NamedTuple):
    """One object in a labeling tool's file."""

    image: str
    label: str
    #: In the coordinates of an image of `image_size`.
    geometry: shapely.Geometry | None
    #: The unparsed width and height that the file declares. Invalid values mean that it has none.
    image_size: Sequence[object]
    attributes: dict[str, object]


class AnnotationDocument(NamedTuple):
    """The contents of one labeling tool's file."""

    path: Path
    objects: Sequence[AnnotatedObject]
    #: Every image that the file lists.
    images: Sequence[str]
    #: An image without objects is skipped if it is listed here, and is otherwise empty.
    incomplete_images: Collection[str] = ()
    #: Maps an image name to its split, for images that have one.
    splits: Mapping[str, str] = {}


@contextmanager
def wrap_parse_errors(path: Path, location: str = "") -> Iterator[None]:
    """Re-raise a missing or malformed value as an `InputError` that names `path` and `location`."""
    try:
        yield
    except DeepscanError:
        raise
    except (KeyError, MemoryError, *_MALFORMED_VALUE_ERRORS) as error:
        if isinstance(error, KeyError):
            reason = f"{error} is missing"
        elif isinstance(error, MemoryError):
            reason = "it is too large for this computer's memory. Split it"
        else:
            reason = str(error)[:_MAX_REASON_LENGTH]
        source = f"{path}, {location}" if location else path
        raise InputError(f"{source}: {reason}.") from error


def parse_name(value: object, key: str) -> str:
    """Return the JSON `value` of `key`, which names an image or a class, as text. Null is `""`.

    Raises:
        ValueError: `value` is a list or an object.
    """
    if isinstance(value, list | dict):
        raise ValueError(f"{key} should be text, not {reprlib.repr(value)}")
    return "" if value is None else str(value).strip()


def parse_attribute_value(text: str) -> object:
    """Convert `text` to a number or a boolean if it is one. A code such as 007 stays a string."""
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def merge_grouped_objects(
    objects: Sequence[tuple[AnnotatedObject, bool]], path: Path
) -> list[AnnotatedObject]:
    """Apply the `group_id` attributes of one image's objects.

    Polygons with the same label and group are merged into one object. Points in a group with a
    box or a polygon are its keypoints, and are dropped.

    Args:
        objects: Each object, and whether it was drawn as a polygon or a mask.
        path: The source file, for warnings.
    """
    groups_with_area = {
        item.attributes["group_id"]
        for item, _ in objects
        if "group_id" in item.attributes and shapely.get_dimensions(item.geometry) == 2
    }
    parts_by_key: dict[object, list[AnnotatedObject]] = defaultdict(list)
    for index, (item, is_polygon) in enumerate(objects):
        group_id = item.attributes.get("group_id")
        if group_id in groups_with_area and shapely.get_dimensions(item.geometry) == 0:
            warn_grouped(path, "left out {n} points that are grouped with a box or outline.")
        elif is_polygon and group_id is not None:
            parts_by_key[item.label, group_id].append(item)
        else:
            parts_by_key[index].append(item)
    merged_objects = []
    for parts in parts_by_key.values():
        item = parts[0]
        if len(parts) > 1:
            warn_grouped(path, "{n} groups of outlines are each read as one object.")
            item = item._replace(geometry=merge_parts([part.geometry for part in parts]))
        merged_objects.append(item)
    return merged_objects


def to_annotation_sets(documents: Sequence[AnnotationDocument]) -> list[AnnotationSet]:
    """Convert the documents of one directory to annotation sets.

    Documents that each label only the image with their own stem are merged into one set, whose
    path has the stem `*`. A data frame for each of them would be far slower.
    """
    document_counts = Counter(image for document in documents for image in document.images)
    per_image_documents: list[AnnotationDocument] = []
    other_documents: list[AnnotationDocument] = []
    for document in documents:
        stems = [PureWindowsPath(image).stem for image in document.images]
        if (
            stems == [document.path.stem]
            and document_counts[document.images[0]] == 1
            and not document.splits
        ):
            per_image_documents.append(document)
        else:
            other_documents.append(document)
    if len(per_image_documents) < 2:
        return [_to_annotation_set(document) for document in documents]
    merged_document = AnnotationDocument(
        path=per_image_documents[0].path.with_stem("*"),
        objects=[item for document in per_image_documents for item in document.objects],
        images=[document.images[0] for document in per_image_documents],
        incomplete_images=[
            image for document in per_image_documents for image in document.incomplete_images
        ],
    )
    merged_set = replace(_to_annotation_set(merged_document), match_by_stem=True)
    return [merged_set, *map(_to_annotation_set, other_documents)]


def _to_annotation_set(document: AnnotationDocument) -> AnnotationSet:
    images_with_objects = {item.image for item in document.objects}
    skipped_images = set(document.incomplete_images) - images_with_objects
    rows = [_to_row(item) for item in document.objects]
    geometries = [item.geometry for item in document.objects]
    for image in dict.fromkeys(document.images):
        if image not in images_with_objects and image not in skipped_images:
            # A row without a geometry marks its image as empty.
            rows.append({"image_path": image})
            geometries.append(None)
    check_column_count(len(set().union(*rows)), document.path)
    annotations = AnnotationSet.from_geometries(
        pd.DataFrame(rows, dtype=object), np.array(geometries, object), document.path
    )
    annotations = replace(
        annotations,
        frame=annotations.frame.infer_objects(),
        skipped_images=(*annotations.skipped_images, *sorted(skipped_images)),
        origin="tool",
    )
    return annotations.with_splits(document.splits)


def _to_row(item: AnnotatedObject) -> dict[str, object]:
    row: dict[str, object] = {"image_path": item.image, "label": item.label}
    width, height = map(parse_number, item.image_size)
    if width > 0 and height > 0:
        row.update(zip(IMAGE_SIZE_COLUMNS, (width, height), strict=True))
    for name, value in item.attributes.items():
        if name.lower() in ("score", "confidence") and not math.isnan(parse_number(value)):
            row["score"] = parse_number(value)
        elif name.lower() in _RESERVED_COLUMNS:
            row[f"attribute_{name}"] = value
        else:
            row[name] = value
    return row
