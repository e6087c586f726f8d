"""Warnings about input files, logged once per message regardless of the number of files."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PureWindowsPath

logger = logging.getLogger(__name__)

#: Maps each message template to its count for each source.
_pending_warnings: ContextVar[defaultdict[str, Counter[str]]] = ContextVar("pending_warnings")


@contextmanager
def group_warnings() -> Iterator[None]:
    """Defer every `warn_grouped` call until the outermost `group_warnings` block exits."""
    if _pending_warnings.get(None) is not None:
        yield
        return
    token = _pending_warnings.set(defaultdict(Counter))
    try:
        yield
    finally:
        for template, counts in _pending_warnings.get().items():
            _log_warning(template, counts)
        _pending_warnings.reset(token)


def warn_grouped(source: object, template: str, count: int = 1) -> None:
    """Log a warning about a file, merged with others of the same `template` in `group_warnings`.

    Args:
        source: The file's path or display name.
        template: The message. `{n}` is replaced by the sum of `count` over all sources.
        count: The number of affected items. Nothing is logged for 0 or `False`.
    """
    if count:
        with group_warnings():
            _pending_warnings.get()[template][str(source)] += int(count)


def format_source_name(source: object, image: str) -> str:
    """Return `source` with a wildcard stem, as in `*.xml`, replaced by the stem of `image`."""
    return str(source).replace("*.", f"{PureWindowsPath(image).stem}.")


def _log_warning(template: str, counts: Counter[str]) -> None:
    sources = next(iter(counts))
    if len(counts) == 2:
        sources += " and 1 other file"
    elif len(counts) > 2:
        sources += f" and {len(counts) - 1} other files"
    logger.warning("%s: %s", sources, template.replace("{n}", str(counts.total())))
