"""Discovery of annotation files, and dispatch of each file to the parser for its format."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import geopandas as gpd
import pandas as pd
import shapely

from deepscan.annotations.annotation_set import AnnotationSet, parse_split_name
from deepscan.annotations.check_file import OBJECTS_LAYER, CheckFile, read_check_file
from deepscan.annotations.formats.coco import parse_coco
from deepscan.annotations.formats.cvat import parse_cvat
from deepscan.annotations.formats.document import (
    AnnotationDocument,
    to_annotation_sets,
    wrap_parse_errors,
)
from deepscan.annotations.formats.label_studio import is_label_studio, parse_label_studio
from deepscan.annotations.formats.labelme import parse_labelme
from deepscan.annotations.formats.shapes import parse_number
from deepscan.annotations.formats.table import (
    GIS_SUFFIXES,
    has_coordinate_header,
    parse_features,
    parse_table,
    read_csv_annotations,
)
from deepscan.annotations.formats.voc import parse_voc
from deepscan.annotations.formats.yolo import is_yolo_text
from deepscan.annotations.formats.yolo_dataset import (
    DATASET_SUFFIXES,
    contains_yolo_text,
    find_dataset_configs,
    is_image_list,
    read_yolo,
    replace_path_component,
)
from deepscan.annotations.label_column import assign_class_labels
from deepscan.annotations.plots import get_labeled_plots
from deepscan.errors import InputError
from deepscan.geo.geometry import is_axis_aligned_box
from deepscan.io.grouped_warnings import group_warnings, warn_grouped
from deepscan.io.sidecar import get_sidecar_path
from deepscan.io.vector import is_check_file, read_vector
from deepscan.raster.sources import RASTER_SUFFIXES, SIDECAR_SUFFIX
from deepscan.settings.base import LabelsLike
from deepscan.system.files import split_layer
from deepscan.system.parsing import (
    check_file_size,
    check_listed_path,
    read_json,
    read_text,
    read_xml,
)

_FORMATS_HINT = (
    "Export COCO, YOLO, Pascal VOC, Labelme, 'CVAT for images' or Label Studio's JSON, or save a "
    "CSV or a GIS file."
)
_MASKS_HINT = "Mask images are not read: export the outlines as COCO, or polygonize them in a GIS."

_ANNOTATION_SUFFIXES = (".csv", ".tsv", ".xml", ".json", ".ndjson", *GIS_SUFFIXES)
#: Metadata that GIS software and deepscan write next to the data.
_METADATA_SUFFIXES = (
    ".aux.xml",
    ".shp.xml",
    SIDECAR_SUFFIX,
    *(f"{suffix}.xml" for suffix in RASTER_SUFFIXES),
)
#: A larger file is taken to hold annotations, so that it is not parsed twice.
_MAX_UNRELATED_FILE_BYTES = 2**22
#: GIS formats that are parsed whole, unlike a GeoPackage.
_TEXT_GIS_SUFFIXES = (".geojson", ".kml", ".gml", ".ndjson")
_ANNOTATION_DIRECTORY_NAMES = ("labels", "annotations", "labeltxt", "ann")
_ANGLE_COLUMN_PATTERN = r"(?i)^(rotation|angle|theta)([\W_]?(deg|rad).*)?$"

type _Parser = Callable[[Any, Path], AnnotationDocument]


@group_warnings()
def load_annotation_sets(
    source: LabelsLike,
    label_column: str | None = None,
    layer: str | None = None,
    *,
    are_predictions: bool = False,
) -> list[AnnotationSet]:
    """Parse every file or data frame in `source`, leaving names and coordinates as written.

    Args:
        source: An annotation file, a directory, a data frame, or a list of those.
        label_column: The column that holds the classes, or `None` to infer it.
        layer: The layer to read from a GIS file that has several.
        are_predictions: Whether `source` holds another tool's predictions, and not labels.

    Raises:
        InputError: A file is missing, malformed or in an unsupported format.
    """
    annotation_sets = _load_source(source, layer)
    for annotations in annotation_sets:
        _warn_about_ignored_angles(annotations)
    return assign_class_labels(annotation_sets, label_column, are_predictions=are_predictions)


def find_annotation_files(directory: Path, search_splits: bool = False) -> dict[Path, str]:
    """Find the annotation files of a directory or dataset.

    Args:
        directory: The directory to search. If it has no annotation files itself, its annotation
            subdirectories, such as `labels`, are searched.
        search_splits: Also search its `train`, `valid` and `test` subdirectories.

    Returns:
        A map from each file to its split, or to `""` for none. A directory of YOLO text files
        counts as one file. Files in no label format, such as an export's statistics, are omitted.
    """
    files = find_dataset_configs(directory) or [
        file for file in _list_candidate_files(directory) if not _is_unrelated_file(file)
    ]
    if files:
        # Such as `train.csv` next to `val.csv`, or COCO's `instances_train.json`.
        splits = {file: parse_split_name(file.stem.rpartition("_")[2]) for file in files}
        return splits if len(files) > 1 and all(splits.values()) else dict.fromkeys(files, "")
    if contains_yolo_text(directory):
        return {directory: ""}

    subdirectories = [path for path in sorted(directory.iterdir()) if path.is_dir()]
    if search_splits:
        splits = {}
        for subdirectory in subdirectories:
            if split := parse_split_name(subdirectory.name):
                splits |= dict.fromkeys(find_annotation_files(subdirectory), split)
        if splits:
            return splits

    candidates = [
        path for path in subdirectories if path.name.lower() in _ANNOTATION_DIRECTORY_NAMES
    ]
    if "images" in directory.parts[-2:]:
        labels_directory = replace_path_component(directory, "images", "labels")
        if labels_directory.is_dir():
            candidates.append(labels_directory)
    for candidate in candidates:
        if splits := find_annotation_files(candidate, search_splits=True):
            return splits
    return {}


def _list_candidate_files(directory: Path) -> list[Path]:
    return [
        file
        for file in sorted(directory.iterdir())
        if file.suffix.lower() in _ANNOTATION_SUFFIXES
        and not file.name.lower().endswith(_METADATA_SUFFIXES)
        and not file.name.startswith(".")
        and file.name != "notes.json"  # Label Studio adds it to a YOLO export.
        and not get_sidecar_path(file).exists()  # A file with a sidecar holds predictions.
    ]


def _is_unrelated_file(path: Path) -> bool:
    """Return whether a table, JSON or XML file is well-formed, but in no label format.

    A malformed file may be a damaged label file, so it is left for its parser to report.
    """
    suffix = path.suffix.lower()
    if not path.is_file() or path.stat().st_size > _MAX_UNRELATED_FILE_BYTES:
        return False
    with suppress(InputError):
        if suffix in (".csv", ".tsv"):
            return not has_coordinate_header(path, partial=True) and bool(read_text(path))
        if suffix == ".xml":
            return _select_xml_parser(read_xml(path)) is None
        if suffix == ".json":
            content = read_json(path)
            return not _is_geojson(content) and _select_json_parser(content) is None
    return False


def _load_source(source: LabelsLike, layer: str | None) -> list[AnnotationSet]:
    if isinstance(source, pd.DataFrame):
        return [_load_frame(source)]
    if isinstance(source, str | os.PathLike):
        path, path_layer = split_layer(Path(source).expanduser())
        return _load_path(path, path_layer or layer)
    if isinstance(source, Iterable) and (items := list(source)):
        return [annotations for item in items for annotations in _load_source(item, layer)]
    raise InputError(f"Labels must be a file, a directory or a data frame, not {source!r}.")


def _load_frame(frame: pd.DataFrame) -> AnnotationSet:
    """Parse a data frame, including the `attrs` that `read_annotations` sets."""
    if isinstance(frame, gpd.GeoDataFrame) and frame.active_geometry_name:
        annotations = parse_features(frame, None)
    else:
        annotations = parse_table(frame, None)
    return replace(
        annotations,
        empty_images=(*annotations.empty_images, *frame.attrs.get("empty_images", ())),
        splits=frame.attrs.get("empty_splits", {}),
        plots=tuple(get_labeled_plots(frame)),
    )


def _load_path(path: Path, layer: str | None) -> list[AnnotationSet]:
    if not path.exists():
        raise InputError(f"There is no file or directory {str(path)!r}.")
    is_directory = _is_plain_directory(path)
    splits = find_annotation_files(path, search_splits=True) if is_directory else {path: ""}
    if not splits:  # The parser of an unrelated file reports what that file lacks.
        splits = dict.fromkeys(_list_candidate_files(path), "")
    if not splits:
        raise InputError(f"The directory {path} holds no label file. {_FORMATS_HINT} {_MASKS_HINT}")
    if is_directory:
        _warn_about_unrelated_files(splits)
    annotation_sets = []
    for (directory, split), group in groupby(splits, lambda file: (file.parent, splits[file])):
        files = list(group)
        is_yolo = files[0].suffix in ("", *DATASET_SUFFIXES)
        if is_directory and not is_yolo and contains_yolo_text(directory):
            warn_grouped(
                directory, "left out YOLO's text files, since there are other label files too."
            )
        tables, documents = [], []
        for file in files:
            with wrap_parse_errors(file):
                parsed = _read_file(file, layer)
            if isinstance(parsed, AnnotationSet):
                tables.append(parsed)
            else:
                documents.append(parsed)
        with wrap_parse_errors(files[0] if len(files) == 1 else directory):
            tables += to_annotation_sets(documents)
        for annotations in tables:
            for image in annotations.image_names:
                check_listed_path(image, annotations.source_name)
            if split:
                images = annotations.image_names or [""]
                annotations = annotations.with_splits(dict.fromkeys(images, split))
            annotation_sets.append(annotations)
    return annotation_sets


def _warn_about_unrelated_files(label_files: Collection[Path]) -> None:
    """Warn about each omitted file that has the directory and the suffix of a label file."""
    suffixes_by_directory = defaultdict(set)
    for file in label_files:
        suffixes_by_directory[file.parent].add(file.suffix.lower())
    for directory, suffixes in suffixes_by_directory.items():
        for file in _list_candidate_files(directory):
            if file not in label_files and file.suffix.lower() in suffixes:
                warn_grouped(file, "left out {n} files that are in no label format.")


def _is_plain_directory(path: Path) -> bool:
    """Return whether `path` is a directory other than a file geodatabase."""
    return path.is_dir() and path.suffix.lower() != ".gdb"


def _read_file(path: Path, layer: str | None) -> AnnotationSet | AnnotationDocument:
    suffix = path.suffix.lower()
    if suffix in DATASET_SUFFIXES or _is_plain_directory(path):
        return read_yolo(path)
    if suffix in (".csv", ".tsv", ".txt"):
        return _read_text(path)
    if suffix == ".xml":
        return _read_xml(path)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save the sheet as 'CSV UTF-8'.")
    if suffix in RASTER_SUFFIXES:
        raise InputError(f"{path} is an image, not a file of labels. {_MASKS_HINT}")
    if suffix == ".json" and (document := _read_json(path)):
        return document
    if suffix in _TEXT_GIS_SUFFIXES:
        check_file_size(path)
    if is_check_file(path, layer):
        return _parse_check_file(read_check_file(path, layer or OBJECTS_LAYER))
    try:
        features = read_vector(path, layer)
    except InputError as error:
        if suffix in GIS_SUFFIXES:
            raise
        hint = "Unzip it, and pass the directory." if suffix == ".zip" else _FORMATS_HINT
        raise InputError(f"{error} {hint}") from None
    return parse_features(features, path)


def _read_text(path: Path) -> AnnotationSet | AnnotationDocument:
    """Read YOLO text, a YOLO image list, or a delimited table."""
    check_file_size(path)
    try:
        if path.suffix.lower() == ".txt" and (is_yolo_text(path) or is_image_list(path)):
            return read_yolo(path)
        return read_csv_annotations(path)
    except InputError as error:
        if has_coordinate_header(path):
            raise
        # Many unsupported formats use these suffixes too.
        raise InputError(f"{error} Is it in another format? {_FORMATS_HINT}") from None


def _read_xml(path: Path) -> AnnotationDocument:
    """Read Pascal VOC or CVAT XML."""
    root = read_xml(path)
    for element in root.iter():
        element.tag = _normalize_tag(element.tag)
    if parse := _select_xml_parser(root):
        return parse(root, path)
    raise InputError(
        f"{path} is not Pascal VOC or CVAT: its root element is <{root.tag}>. {_FORMATS_HINT}"
    )


def _normalize_tag(tag: str) -> str:
    """Return `tag` in lower case, without its namespace."""
    return tag.rpartition("}")[2].lower()


def _select_xml_parser(root: Element) -> _Parser | None:
    tag = _normalize_tag(root.tag)
    if tag == "annotation":
        return parse_voc
    return parse_cvat if tag == "annotations" and len(root) else None


def _read_json(path: Path) -> AnnotationDocument | None:
    """Read COCO, Labelme or Label Studio JSON. Return `None` for GeoJSON."""
    try:
        content = read_json(path)
    except InputError as error:
        raise InputError(f"{error} {_FORMATS_HINT}") from None
    if parse := _select_json_parser(content):
        return parse(content, path)
    if _is_geojson(content):
        return None
    raise InputError(
        f"{path} is neither COCO, Labelme, Label Studio's JSON nor GeoJSON. {_FORMATS_HINT}"
    )


def _select_json_parser(content: object) -> _Parser | None:
    if not isinstance(content, dict):
        is_task_list = isinstance(content, list) and is_label_studio(content)
        return parse_label_studio if is_task_list else None
    if isinstance(content.get("images"), list):
        return parse_coco
    if "shapes" in content:
        return parse_labelme
    if not _is_geojson(content) and is_label_studio([content]):
        return lambda task, path: parse_label_studio([task], path)
    return None


def _is_geojson(content: object) -> bool:
    """Return whether decoded JSON is a feature collection, a feature or a geometry."""
    keys = {"features", "geometry", "geometries", "coordinates", "arcs"}
    return isinstance(content, dict) and not keys.isdisjoint(content)


def _parse_check_file(check_file: CheckFile) -> AnnotationSet:
    """Parse the objects. If the survey has a single class, unlabeled objects get that class."""
    annotations = parse_features(check_file.objects, check_file.path)
    frame = annotations.frame
    classes = next((record.classes for record in check_file.records if record), [])
    if len(classes) == 1 and set(frame["label"]) <= {"", classes[0]}:
        frame = frame.assign(label=classes[0])
    return replace(annotations, frame=frame, check_file=check_file)


def _warn_about_ignored_angles(annotations: AnnotationSet) -> None:
    """Warn about axis-aligned boxes that have a non-zero value in an angle column.

    Tools differ in an angle's unit and direction, so it is applied only where the format defines
    both.
    """
    if annotations.in_map_coordinates or annotations.origin == "deepscan":
        return
    frame = annotations.frame
    for column in frame.filter(regex=_ANGLE_COLUMN_PATTERN):
        geometries = frame.geometry.to_numpy()
        is_box = (shapely.area(geometries) > 0) & is_axis_aligned_box(geometries)
        has_angle = frame[column].map(parse_number).abs() > 0
        warn_grouped(
            annotations.source_name,
            f"{{n}} boxes have a value for {column}, and are not rotated by it. "
            "Give rotated boxes by their corners, as polygons.",
            (is_box & has_angle).sum(),
        )
