"""Reading of text, JSON, YAML and XML files, within limits of size, depth and alias expansion.

Every function raises `InputError` for a file that is malformed or over a limit.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from deepscan.errors import InputError

MAX_FILE_BYTES = 10**9
#: PyYAML parses about a hundred times slower than the JSON and XML parsers.
MAX_YAML_BYTES = 10**6
#: The number of keys and values in a YAML file, after its aliases are expanded.
MAX_YAML_NODES = 50_000
#: The number of nested lists, mappings or XML elements. Labeling tools write up to about 10.
MAX_DEPTH = 32
#: The number of columns of a table, which is also the limit of a GeoPackage.
MAX_COLUMNS = 2000
#: The number of characters in a path or URL that a file lists.
MAX_PATH_LENGTH = 4096


@dataclass
class _OpenCollection:
    """A YAML list or mapping whose end has not been parsed yet."""

    anchor: str | None
    #: The document's node and character counts at the start of the collection.
    first_node: int
    first_character: int
    #: The depth of its deepest child so far. A scalar has a depth of 0.
    child_depth: int = 0


def check_file_size(path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
    """Raise `InputError` if the file at `path` is larger than `max_bytes`, without reading it."""
    size = path.stat().st_size
    if size > max_bytes:
        raise InputError(
            f"{path} is too large: {size / 1e6:,.1f} MB, over the limit of "
            f"{max_bytes / 1e6:,.0f} MB. Check that it is the right file, or split it."
        )


def check_column_count(column_count: int, source: object) -> None:
    """Raise `InputError` if the table in the file `source` has more than `MAX_COLUMNS` columns."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {column_count:,} columns or attributes, over the limit of "
            f"{MAX_COLUMNS:,}. Remove those that are not needed."
        )


def check_listed_path(listed_path: str, source: object) -> None:
    """Raise `InputError` if `listed_path`, from the file `source`, is too long or contains NUL."""
    if len(listed_path) > MAX_PATH_LENGTH or "\0" in listed_path:
        raise InputError(
            f"{source}: {listed_path[:60]!r} is not a path. It has a NUL character, or is over the "
            f"limit of {MAX_PATH_LENGTH:,} characters."
        )


def read_text(path: Path, format_name: str = "UTF-8", *, limit_size: bool = True) -> str:
    """Read a UTF-8 file, dropping any byte-order mark.

    Args:
        path: The file.
        format_name: The format in which the error message tells the user to save the file.
        limit_size: Whether `MAX_FILE_BYTES` applies.
    """
    if limit_size:
        check_file_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as {format_name}.") from None


def read_json(path: Path) -> Any:
    """Read and decode a JSON file."""
    check_file_size(path)
    try:
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise _build_depth_error(path) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(content, dict | list):
        _check_depth(content, _list_json_containers, path)
    return content


def read_xml(path: Path) -> ElementTree.Element:
    """Read an XML file, and return its root. Expat itself limits the expansion of entities."""
    check_file_size(path)
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not valid XML: {error}.") from None
    _check_depth(root, iter, path)
    return root


def read_yaml(path: Path, load: Callable[[bytes], Any]) -> Any:
    """Check a YAML file against the limits, and then return `load` of its bytes."""
    check_file_size(path, MAX_YAML_BYTES)
    data = path.read_bytes()
    try:
        _check_yaml_events(yaml.parse(data), path)
        return load(data)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML's constructors raise built-in errors for a value that does not fit its tag.
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _list_json_containers(container: dict[str, Any] | list[Any]) -> list[Any]:
    values = container.values() if isinstance(container, dict) else container
    return [value for value in values if type(value) in (dict, list)]


def _check_depth(root: Any, get_children: Callable[[Any], Iterable[Any]], path: Path) -> None:
    """Raise if the tree under `root` has more than `MAX_DEPTH` levels. Does not recurse."""
    level = [root]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in get_children(node)]
        if not level:
            return
    raise _build_depth_error(path)


def _check_yaml_events(events: Iterable[yaml.Event], path: Path) -> None:
    """Raise as soon as the document, with its aliases expanded, exceeds a limit."""
    node_count = character_count = 0
    open_collections: list[_OpenCollection] = []
    #: The node count, character count and depth of each anchored node.
    anchored_sizes: dict[str | None, tuple[int, int, int]] = {}
    for event in events:
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append(_OpenCollection(event.anchor, node_count, character_count))
            # An alias inside its own anchor has unbounded depth.
            anchored_sizes[event.anchor] = (0, 0, MAX_DEPTH + 1)
            node_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            collection = open_collections.pop()
            depth = collection.child_depth + 1
            anchored_sizes[collection.anchor] = (
                node_count - collection.first_node,
                character_count - collection.first_character,
                depth,
            )
        elif isinstance(event, yaml.ScalarEvent):
            anchored_sizes[event.anchor] = (1, len(event.value), 0)
            node_count += 1
            character_count += len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            nodes, characters, depth = anchored_sizes.get(event.anchor, (0, 0, 0))
            node_count += nodes
            character_count += characters
        if open_collections:
            open_collections[-1].child_depth = max(open_collections[-1].child_depth, depth)
        if len(open_collections) + depth > MAX_DEPTH:
            raise _build_depth_error(path)
        if node_count > MAX_YAML_NODES or character_count > MAX_YAML_BYTES:
            raise InputError(
                f"{path} is too large with its aliases expanded: the limit is {MAX_YAML_NODES:,} "
                f"keys and values, and {MAX_YAML_BYTES:,} characters."
            )


def _build_depth_error(path: Path) -> InputError:
    return InputError(
        f"{path} is nested too deeply: the limit is {MAX_DEPTH} levels. Check that it is the "
        "right file."
    )
