"""COCO's results format: a JSON list of detections, whose IDs refer to the ground truth file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from deepscan.annotations.annotation_set import AnnotationSet, add_coordinate_columns
from deepscan.annotations.formats.coco import parse_coco
from deepscan.annotations.formats.document import to_annotation_sets
from deepscan.errors import InputError
from deepscan.io.sidecar import JsonObject
from deepscan.results.metadata import ResultMetadata
from deepscan.results.reader import Predictions, load_predictions
from deepscan.settings.base import LabelsLike
from deepscan.system.parsing import read_json


def load_coco_results(source: LabelsLike, truth: Sequence[AnnotationSet]) -> Predictions | None:
    """Load `source` if it is a COCO results file, and otherwise return `None`.

    The file covers every image of `truth`, including those for which it has no detection.

    Raises:
        InputError: A detection is malformed, or its IDs cannot be resolved through `truth`.
    """
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None or not _is_json_list(path):
        return None
    rows = read_json(path)
    if not all(isinstance(row, dict) and "image_id" in row for row in rows):
        return None
    document = parse_coco(_build_id_tables(truth, path) | {"annotations": rows}, path)
    (detections,) = to_annotation_sets([document])
    result = load_predictions(add_coordinate_columns(detections.frame))
    return replace(result, metadata=ResultMetadata(list(document.images)), path=truth[0].path)


def _is_json_list(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(1024).lstrip().startswith("[")


def _build_id_tables(truth: Sequence[AnnotationSet], results_path: Path) -> JsonObject:
    """Return the `images` and `categories` of a COCO `truth`.

    For labels in another format an image's ID is the stem of its name, as Ultralytics writes it.
    """
    path = truth[0].path
    if len(truth) == 1 and path and path.suffix.lower() == ".json" and path.is_file():
        content = read_json(path)
        if isinstance(content, dict) and "images" in content:
            return {"images": content["images"], "categories": content.get("categories")}
    names = {name: None for labels in truth for name in labels.image_names if name}
    stems = [PureWindowsPath(name).stem for name in names]
    if not stems or len(set(stems)) < len(stems):
        raise InputError(
            f"{results_path} is a list of COCO results, whose image_id values refer to a COCO "
            "file of labels. Pass that one file as the labels."
        )
    return {
        "images": [
            {"id": int(stem) if stem.isdecimal() else stem, "file_name": name}
            for stem, name in zip(stems, names, strict=True)
        ]
    }
