"""YOLO dataset layouts: the pairing of images with text files, the class names and the splits."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import yaml

from deepscan.annotations.annotation_set import parse_split_name
from deepscan.annotations.formats.document import AnnotationDocument, wrap_parse_errors
from deepscan.annotations.formats.yolo import (
    YoloSchema,
    is_data_line,
    is_yolo_text,
    read_lines,
    read_yolo_objects,
)
from deepscan.errors import InputError
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.io.image_paths import ANY_SUFFIX
from deepscan.io.sidecar import JsonObject
from deepscan.raster.sources import RASTER_SUFFIXES
from deepscan.system.parsing import MAX_YAML_BYTES, check_listed_path, read_yaml

#: The suffixes of a dataset config: `data.yaml` in Ultralytics, and `obj.data` in Darknet.
DATASET_SUFFIXES = (".yaml", ".yml", ".data")
_CLASS_NAME_GLOBS = ("classes.txt", "*.names", "_darknet.labels")
_NON_LABEL_PREFIXES = (".", "classes", "readme", "license")
_TXT_SUFFIX_GLOB = ".[tT][xX][tT]"
_CLASS_KEY_PATTERN = re.compile(rb"\b(names|nc)\W?\s*[:=]")

#: Maps each image to its text file, or to `None` if it has none.
type LabelFiles = dict[str, Path | None]


def find_dataset_configs(directory: Path) -> list[Path]:
    """Return the dataset configs in `directory`. One with the stem `data` excludes the others."""
    configs = [
        file
        for suffix in DATASET_SUFFIXES
        for file in sorted(directory.glob(f"[!.]*{suffix}"))
        if file.is_file() and _has_class_key(file)
    ]
    default_configs = [file for file in configs if file.stem == "data"]
    return default_configs[:1] or configs


def _has_class_key(path: Path) -> bool:
    with path.open("rb") as file:  # `.data` is also the suffix of ONNX weights.
        return bool(_CLASS_KEY_PATTERN.search(file.read(MAX_YAML_BYTES)))


def contains_yolo_text(directory: Path) -> bool:
    """Return whether `directory` itself, excluding subdirectories, has a YOLO text file."""
    files = directory.glob(f"*{_TXT_SUFFIX_GLOB}")
    return any(is_yolo_text(file) for file in files if _has_label_file_name(file))


def is_image_list(path: Path) -> bool:
    """Return whether a text file is a list of images, such as `train.txt`."""
    lines = list(filter(is_data_line, read_lines(path)))
    return bool(lines) and all(_is_image(PurePosixPath(line)) for line in lines)


def replace_path_component(path: Path, old: str, new: str) -> Path:
    """Replace the last component of `path` that equals `old`, if any, with `new`."""
    parts = list(path.parts)
    for index in reversed(range(len(parts))):
        if parts[index] == old:
            parts[index] = new
            break
    return Path(*parts)


def read_yolo(path: Path) -> AnnotationDocument:
    """Read a dataset config, an image list, a directory of text files, or one text file.

    Raises:
        InputError: `path` leads to no text file, or a file is malformed.
    """
    path = Path(os.path.abspath(path))  # noqa: PTH100 (symbolic links are not resolved)
    if path.is_dir():
        label_files = _pair_in_directory(path, "*")
        return _read_document(path / "*.txt", {"": label_files}, _find_schema(path))
    if path.suffix.lower() in DATASET_SUFFIXES:
        config = _read_config(path)
        return _read_document(path, _pair_by_split(path, config), _parse_schema(path, config))
    if is_yolo_text(path):
        label_files = {str(_find_image(path)): path}
    else:
        label_files = _pair_in_image_list(path, path.parent)
    return _read_document(path, {"": label_files}, _find_schema(path.parent))


def _read_document(
    path: Path, files_by_split: Mapping[str, LabelFiles], schema: YoloSchema
) -> AnnotationDocument:
    """Read every text file. The split `""` is for a source without splits."""
    if not any(any(label_files.values()) for label_files in files_by_split.values()):
        raise InputError(
            f"{path} leads to no YOLO text file. They must be in labels/ if the images are in "
            "images/, or else next to the images."
        )
    objects = []
    image_splits: dict[str, str] = {}
    for split, label_files in files_by_split.items():
        if not any(label_files.values()):
            warn_grouped(path, f"left out {split}, where no image has a text file.")
            continue
        for image, label_file in label_files.items():
            if image in image_splits:
                warn_grouped(
                    path,
                    f"{{n}} images of {split} are in {image_splits[image]} too, and stay there.",
                )
                continue
            image_splits[image] = split
            if label_file is None:
                warn_grouped(path, "{n} images have no text file, which to YOLO means empty.")
            else:
                objects += read_yolo_objects(label_file, image, schema)
    if objects and not schema.class_names:
        warn_grouped(path, "no data.yaml or classes.txt names the classes, so they are numbers.")
    splits = {image: split for image, split in image_splits.items() if split}
    return AnnotationDocument(path, objects, list(image_splits), splits=splits)


def _read_config(path: Path) -> JsonObject:
    """Read a dataset config. Scalars stay strings, so a class named `no` or `007` is preserved."""
    if path.suffix.lower() == ".data":
        assignments = (line.partition("=") for line in read_lines(path))
        return {key.strip(): value.strip() for key, _, value in assignments}
    config = read_yaml(path, lambda data: yaml.load(data, yaml.BaseLoader))
    if not isinstance(config, dict):
        raise InputError(f"{path} is not YOLO's data.yaml, which has train, val and names.")
    return {key: value for key, value in config.items() if value not in ("", "null", "~")}


def _parse_schema(path: Path, config: JsonObject) -> YoloSchema:
    """Parse `kpt_shape`, and `names`, which is a list, a mapping or the path of a file."""
    with wrap_parse_errors(path, "names"):
        names = config.get("names") or {}
        if isinstance(names, str):
            names_file = _resolve_declared_path(names, [path.parent])
            if names_file is None:
                raise ValueError(f"there is no file {names}")
            names = _read_class_names(names_file)
        entries = names.items() if isinstance(names, dict) else enumerate(names)
        class_names = {int(index): str(name).strip() for index, name in entries}
        if class_names and int(config.get("nc", len(class_names))) != len(class_names):
            raise ValueError(f"there are {len(class_names)}, but nc is {config['nc']}")
    with wrap_parse_errors(path, "kpt_shape"):
        keypoint_value_count = math.prod(map(int, config.get("kpt_shape", [0])))
    return YoloSchema(path, class_names, keypoint_value_count)


def _read_class_names(path: Path) -> dict[int, str]:
    return {index: name for index, name in enumerate(read_lines(path)) if name}


def _find_schema(label_directory: Path) -> YoloSchema:
    """Search `label_directory` and two levels above it for a config or a file of class names."""
    for directory in (label_directory, *label_directory.parents[:2]):
        if configs := find_dataset_configs(directory):
            return _parse_schema(configs[0], _read_config(configs[0]))
        for pattern in _CLASS_NAME_GLOBS:
            if files := sorted(directory.glob(pattern)):
                return YoloSchema(files[0], _read_class_names(files[0]))
    return YoloSchema()


def _pair_by_split(path: Path, config: JsonObject) -> dict[str, LabelFiles]:
    """Pair the images of each split in the config `path` with their text files."""
    declared = {parse_split_name(key): value for key, value in config.items()}
    splits = [split for split in ("train", "valid", "test") if split in declared]
    if not splits:  # The config only names the classes.
        directory = path.parent / "labels"
        return {"": _pair_in_directory(directory if directory.is_dir() else path.parent, "**/*")}
    files_by_split: dict[str, LabelFiles] = {}
    for split in splits:
        with wrap_parse_errors(path, split):
            roots = [path.parent / config.get("path", "").replace("\\", "/"), path.parent]
            entries = [declared[split]] if isinstance(declared[split], str) else declared[split]
            for entry in entries:
                source = _resolve_declared_path(entry, roots)
                if source is None:
                    warn_grouped(path, f"left out {split}, since there is no {entry}.")
                    continue
                if source.is_file():
                    label_files = _pair_in_image_list(source, path.parent)
                else:
                    directory = replace_path_component(source, "images", "labels")
                    directory = directory if directory.is_dir() else source
                    label_files = _pair_in_directory(directory, "**/*")
                files_by_split.setdefault(split, {}).update(label_files)
    return files_by_split


def _resolve_declared_path(declared_path: str, roots: list[Path]) -> Path | None:
    """Find a file or directory under `roots`, dropping leading components until one exists.

    This finds a dataset that has moved. An image, or a directory of images, also counts as found
    if only its labels exist.
    """
    check_listed_path(declared_path, roots[-1])
    parts = PurePosixPath(declared_path.replace("\\", "/")).parts
    for start in range(len(parts) or 1):
        for root in roots:
            candidate = Path(os.path.normpath(root.joinpath(*parts[start:])))
            if candidate.exists() or _has_labels(candidate):
                return candidate
    return None


def _has_labels(path: Path) -> bool:
    if _is_image(path):
        return _find_label_file(path) is not None
    return replace_path_component(path, "images", "labels").exists()


def _find_label_file(image: Path) -> Path | None:
    sibling = image.with_suffix(".txt")
    candidates = [
        replace_path_component(sibling, "images", "labels"),
        sibling,
        replace_path_component(sibling, "JPEGImages", "labels"),
    ]
    candidates += [candidate.with_suffix(".TXT") for candidate in candidates]
    return next(filter(Path.is_file, candidates), None)


def _find_image(label_file: Path) -> Path:
    """Return the image with the stem of `label_file`, or a wildcard name if there is none."""
    image_directory = replace_path_component(label_file.parent, "labels", "images")
    for directory in (image_directory, label_file.parent):
        for image in _list_images(directory, "*"):
            if image.stem == label_file.stem:
                return image
    return _to_image_wildcard(label_file)


def _pair_in_image_list(path: Path, root: Path) -> LabelFiles:
    """Pair the images that `path` lists, relative to it or to `root`, with their text files."""
    label_files: LabelFiles = {}
    for line in filter(is_data_line, read_lines(path)):
        if image := _resolve_declared_path(line, [path.parent, root]):
            label_files[str(image)] = _find_label_file(image)
        else:
            label_files[line] = None
    return label_files


def _pair_in_directory(label_directory: Path, pattern: str) -> LabelFiles:
    """Pair text files with the images in the parallel `images` directory, or else next to them.

    `pattern` is the glob `*`, or `**/*` to include subdirectories.
    """
    image_directory = replace_path_component(label_directory, "labels", "images")
    images = _list_images(image_directory, pattern)
    if not images:
        image_directory = label_directory
        images = _list_images(label_directory, pattern)
    files_by_key = {
        _to_pairing_key(file, label_directory): file
        for file in sorted(label_directory.glob(pattern + _TXT_SUFFIX_GLOB))
    }
    label_files: LabelFiles = {
        str(image): files_by_key.get(_to_pairing_key(image, image_directory)) for image in images
    }
    paired_files = set(label_files.values())
    for file in files_by_key.values():
        if file in paired_files or not _has_label_file_name(file):
            continue
        if is_yolo_text(file):
            label_files[str(_to_image_wildcard(file))] = file
        else:
            warn_grouped(
                file, "left out {n} text files that have no image and do not look like labels."
            )
    return label_files


def _list_images(directory: Path, pattern: str) -> list[Path]:
    files = sorted(directory.glob(pattern))
    return [file for file in files if _is_image(file) and not file.name.startswith(".")]


def _is_image(path: Path | PurePosixPath) -> bool:
    return path.suffix.lower() in RASTER_SUFFIXES


def _to_pairing_key(file: Path, directory: Path) -> str:
    """Return the case-folded path of `file` relative to `directory`, without its suffix."""
    return str(file).removeprefix(str(directory)).removesuffix(file.suffix).casefold()


def _to_image_wildcard(label_file: Path) -> Path:
    """Return the expected path of a text file's image, with a wildcard for the unknown suffix."""
    return replace_path_component(label_file, "labels", "images").with_suffix(ANY_SUFFIX)


def _has_label_file_name(file: Path) -> bool:
    """Return false for hidden files, class lists, documentation and image lists."""
    return not (file.name.lower().startswith(_NON_LABEL_PREFIXES) or parse_split_name(file.stem))
