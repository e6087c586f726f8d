"""Normalization of image paths, and matching of different paths that refer to the same image."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from deepscan.errors import InputError
from deepscan.raster.inputs import find_enclosing_zip
from deepscan.raster.sources import NON_FILE_PATTERN
from deepscan.urls import redact_url, register_url

#: The wildcard suffix of an image name whose real suffix is unknown.
ANY_SUFFIX = ".*"
#: The prefix that Label Studio adds to an uploaded file's name. Outside an upload directory, eight
#: decimal digits are not matched, because they may be a date.
_UPLOAD_PREFIX = re.compile(
    r"(?:.*upload/(?:\d+/)?|(?:.*/)?(?!\d{8}))[0-9a-f]{8}(?:-|__)(?=[^/]+$)"
)


def is_local_image(path: str) -> bool:
    """Return whether `path` is an existing file, a path inside a zip file, or a Zarr directory."""
    if os.path.isfile(path):  # noqa: PTH113 (never raises)
        return True
    if ".zip" in path.lower() and find_enclosing_zip(Path(path)):
        return True
    return path.lower().endswith(".zarr") and Path(path).is_dir()


def can_open_image(path: str) -> bool:
    """Return whether `path` is a local image, or an address such as a URL, which is not probed."""
    return is_local_image(path) or bool(NON_FILE_PATTERN.match(path))


def normalize_image_path(path: str) -> str:
    """Return the absolute path of a local image. A URL is redacted, and all else is unchanged."""
    expanded = os.path.expanduser(path)  # noqa: PTH111
    return os.path.abspath(expanded) if is_local_image(expanded) else register_url(path)  # noqa: PTH100


def get_base_name(path: str) -> str:
    """Return the case-folded last component of a POSIX or Windows path."""
    return _split_path(path)[-1]


def normalize_stem(path: str) -> str:
    """Return the case-folded stem of `path`, without what an upload to a labeling server changes.

    The upload prefix and punctuation are removed, and spaces become underscores.
    """
    without_prefix = _UPLOAD_PREFIX.sub("", "/".join(_split_path(path)), 1)
    return re.sub(r"[^-\w.]", "", _get_stem(without_prefix).replace(" ", "_"))


def match_image_paths(paths: Sequence[str], candidates: Sequence[str]) -> dict[str, str]:
    """Map each of `paths` to the candidate that refers to the same image.

    Paths are matched by real path first, then by base name, with parent directories as the
    tie-breaker. A path with `ANY_SUFFIX` or an upload prefix is finally matched by stem.

    Returns:
        The matches. A path with no match is omitted.

    Raises:
        InputError: Several paths share a base name, and their directories do not resolve the tie.
    """
    by_real_path = {_get_real_path(candidate): candidate for candidate in candidates}
    matches = {}
    for path in paths:
        real_path = _get_real_path(path)
        if real_path in by_real_path:
            matches[path] = by_real_path[real_path]

    for path_group, candidate_group in _group_unmatched(paths, candidates, matches, get_base_name):
        matches |= _match_by_directory(path_group, candidate_group)

    inexact_paths = [
        path
        for path in paths
        if path not in matches and (path.endswith(ANY_SUFFIX) or _UPLOAD_PREFIX.match(path))
    ]
    if not inexact_paths:
        return matches
    for get_key in (_get_stem, normalize_stem):
        groups = _group_unmatched(inexact_paths, candidates, matches, get_key)
        for path_group, candidate_group in groups:
            suffix = PurePosixPath(path_group[0]).suffix
            same_suffix = [candidate for candidate in candidate_group if candidate.endswith(suffix)]
            matches |= _match_by_directory(path_group, same_suffix or candidate_group)
    return matches


def _group_unmatched(
    paths: Sequence[str],
    candidates: Sequence[str],
    matches: Mapping[str, str],
    get_key: Callable[[str], str],
) -> list[tuple[list[str], list[str]]]:
    """Group the unmatched paths by key, and pair each group with its unmatched candidates."""
    path_groups, candidate_groups = defaultdict(list), defaultdict(list)
    for path in dict.fromkeys(paths):
        if path not in matches:
            path_groups[get_key(path)].append(path)
    matched_candidates = set(matches.values())
    for candidate in dict.fromkeys(candidates):
        if candidate not in matched_candidates:
            candidate_groups[get_key(candidate)].append(candidate)
    return [(group, candidate_groups[key]) for key, group in path_groups.items()]


def _match_by_directory(paths: list[str], candidates: list[str], depth: int = 1) -> dict[str, str]:
    """Match paths whose last `depth` components agree, by recursing on the preceding component."""
    if not paths or not candidates:
        return {}
    if len(paths) == len(candidates) == 1:
        return {paths[0]: candidates[0]}

    def get_directory(path: str) -> str:
        return _split_path(path)[-depth - 1]

    matches: dict[str, str] = {}
    if all(len(_split_path(path)) > depth for path in (*paths, *candidates)):
        for directory in dict.fromkeys(map(get_directory, paths)):
            matches |= _match_by_directory(
                [path for path in paths if get_directory(path) == directory],
                [candidate for candidate in candidates if get_directory(candidate) == directory],
                depth + 1,
            )
    if len(matches) < min(len(paths), len(candidates)):
        raise InputError(
            f"The image name {PurePosixPath(paths[0]).name} is ambiguous: {', '.join(paths[:3])} "
            f"could be {' or '.join(candidates[:3])}. Write image_path with its directory."
        )
    return matches


def _get_real_path(path: str) -> str:
    return os.path.realpath(redact_url(path)) if path else path


def _get_stem(path: str) -> str:
    return PurePosixPath(get_base_name(path)).stem


def _split_path(path: str) -> list[str]:
    """Split a POSIX or Windows path, or a URL without its query, into case-folded components."""
    if NON_FILE_PATTERN.match(path):
        path = re.sub(r"\?redacted=\w+", "", redact_url(path))
    return path.replace("\\", "/").casefold().split("/")
