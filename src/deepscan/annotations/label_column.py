"""Selection of the column that holds the classes, and default labels for objects with none."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from deepscan.annotations.annotation_set import DEFAULT_LABEL, UNKNOWN_LABEL, AnnotationSet
from deepscan.errors import InputError
from deepscan.io.columns import normalize_column_name, to_stripped_strings
from deepscan.io.grouped_warnings import warn_grouped

logger = logging.getLogger(__name__)

#: Normalized headers of class columns, in order of precedence.
_CLASS_HEADER_PATTERNS = [
    re.compile(pattern)
    for terms in (
        "label|class|cls|category",
        "species|spp?",
        "sci|scientific|latin|common|taxon|genus",
    )
    for pattern in (rf"(tree|bird|animal|object)?({terms})(name)?", rf"({terms})(code|id)")
]
#: Normalized headers of text columns that do not hold classes.
_METADATA_HEADER_PATTERN = re.compile(r"site|plot|date|time|note|comment|id$")
#: A text column with more distinct values than this identifies objects, not classes.
_MAX_CLASS_COUNT = 50


def assign_class_labels(
    annotation_sets: Sequence[AnnotationSet],
    label_column: str | None,
    *,
    are_predictions: bool = False,
) -> list[AnnotationSet]:
    """Return copies of `annotation_sets` in which every object has a non-blank `label`.

    A blank label becomes `UNKNOWN_LABEL`, or `DEFAULT_LABEL` if all labels of its set are blank.

    Args:
        annotation_sets: The sets as they were parsed.
        label_column: The column that holds the classes. `None` selects `label` if it has any
            value, and otherwise infers the column from the headers.
        are_predictions: Whether the sets are predictions, to which the `label_column` setting does
            not apply. Warnings then offer another remedy.

    Raises:
        InputError: A set with objects has no column `label_column`.
    """
    remedy = "rename it to label" if are_predictions else "name it as label_column"
    labeled_sets = [
        _fill_labels(annotations, label_column, remedy) for annotations in annotation_sets
    ]
    _warn_about_similar_labels(labeled_sets)
    return labeled_sets


def _fill_labels(
    annotations: AnnotationSet, label_column: str | None, remedy: str
) -> AnnotationSet:
    frame = annotations.frame
    if not len(frame):
        return annotations
    if label_column:
        header = _find_column(annotations, label_column)
    elif (frame["label"] != "").any():
        header = "label"
    else:
        header = _infer_label_column(annotations, remedy)
    labels = to_stripped_strings(frame[header])
    is_blank = labels == ""
    if is_blank.all():
        fill_value = DEFAULT_LABEL
    else:
        fill_value = UNKNOWN_LABEL
        template = f"{{n}} objects have no label and are {UNKNOWN_LABEL}."
        warn_grouped(annotations.source_name, template, is_blank.sum())
    return replace(annotations, frame=frame.assign(label=labels.mask(is_blank, fill_value)))


def _warn_about_similar_labels(annotation_sets: Sequence[AnnotationSet]) -> None:
    """Warn about labels that differ only in case, Unicode form or outer periods."""
    names = {
        name for annotations in annotation_sets for name in annotations.frame["label"].unique()
    }
    labels = pd.Series(sorted(names), dtype="str")
    normalized_labels = labels.str.normalize("NFKC").str.lower().str.strip(".")
    similar_labels = labels[normalized_labels.duplicated(keep=False)].tolist()
    if similar_labels:
        logger.warning(
            "The labels %s differ in spelling, so they are separate classes.", similar_labels
        )


def _find_column(annotations: AnnotationSet, label_column: str) -> str:
    """Return the header that matches `label_column`, ignoring case."""
    headers = list(annotations.frame.columns.drop("geometry"))
    # The second pass finds an alias, such as `class`, that was already renamed to `label`.
    for normalize in (str.lower, normalize_column_name):
        for header in headers:
            if normalize(str(header)) == normalize(label_column):
                return header
    raise InputError(
        f"{annotations.source_name} has no column {label_column!r}. "
        f"Set label_column to one of {', '.join(map(str, headers))}."
    )


def _infer_label_column(annotations: AnnotationSet, remedy: str) -> str:
    """Return the first non-blank column with a class-like header, or `label` if there is none."""
    frame = annotations.frame
    headers = frame.columns.drop(["image_path", "label", "geometry"])
    for pattern in _CLASS_HEADER_PATTERNS:
        for header in headers:
            if not pattern.fullmatch(normalize_column_name(header)):
                continue
            if (to_stripped_strings(frame[header]) != "").any():
                warn_grouped(
                    annotations.source_name,
                    f"the classes come from {header}. To use another column, {remedy}.",
                )
                return header
    candidates = [str(header) for header in headers if _can_hold_classes(frame, header)]
    if candidates:
        warn_grouped(
            annotations.source_name,
            f"there is no label column, so every object is {DEFAULT_LABEL}. "
            f"If the classes are in {' or '.join(candidates)}, {remedy}.",
        )
    return "label"


def _can_hold_classes(frame: pd.DataFrame, header: str) -> bool:
    return (
        not _METADATA_HEADER_PATTERN.search(normalize_column_name(header))
        and pd.api.types.infer_dtype(frame[header]) in ("string", "categorical")
        and frame[header].nunique() <= _MAX_CLASS_COUNT
        # Classes vary within an image, unlike a site or a date.
        and frame.groupby("image_path")[header].nunique().max() > 1
    )
