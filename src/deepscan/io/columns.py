"""Standard column names of annotation and result tables, and the headers that map to them."""

import logging
import re

import pandas as pd

from deepscan.errors import InputError
from deepscan.geo.detections import BOX_COLUMNS

logger = logging.getLogger(__name__)

#: Lists, because pandas treats a tuple as a single key.
BOX_COLUMN_NAMES = list(BOX_COLUMNS)
POINT_COLUMN_NAMES = ["x", "y"]

#: The peaks of a heatmap may exceed 1 slightly. A higher score is on another scale.
_MAX_FRACTIONAL_SCORE = 2

_STANDARD_NAMES = (
    *BOX_COLUMN_NAMES,
    *POINT_COLUMN_NAMES,
    *("image_path", "label", "score", "geometry", "longitude", "latitude"),
)
_STANDARD_NAME_BY_KEY = {name.replace("_", ""): name for name in _STANDARD_NAMES}
#: Header keys that substitute for a missing standard column, in order of precedence.
_ALIASES = {
    "image_path": ("filename", "imagename", "image"),
    "label": ("labels", "class", "classname", "category"),
    "score": ("scores", "confidence"),
    "geometry": ("wkt", "polygon"),
    "longitude": ("lon", "long"),
    "latitude": ("lat",),
}


def normalize_column_name(header: object) -> str:
    """Return the standard name that `header` is an alias of, or else its comparison key.

    The key is `header` in lower case without separators, so `X_Min` gives `xmin`.
    """
    key = _to_key(header)
    for name, aliases in _ALIASES.items():
        if key in aliases:
            return name
    return key


def rename_standard_columns(table: pd.DataFrame, source_name: str) -> pd.DataFrame:
    """Rename recognized headers to their standard names, and leave the others unchanged.

    An alias is renamed only if no other column has the standard name.

    Args:
        table: A table with headers as the user wrote them.
        source_name: Identifies the table in error messages.

    Raises:
        InputError: Two columns have the same name after renaming.
    """
    keys = [_to_key(header) for header in table.columns]
    names = [
        _STANDARD_NAME_BY_KEY.get(key, header)
        for key, header in zip(keys, table.columns, strict=True)
    ]
    for name, aliases in _ALIASES.items():
        alias_indices = [keys.index(alias) for alias in aliases if alias in keys]
        if alias_indices and name not in names:
            names[alias_indices[0]] = name
    duplicates = [name for name in names if names.count(name) > 1]
    if duplicates:
        raise InputError(f"{source_name} has more than one column named {duplicates[0]}. Keep one.")
    return table.set_axis(names, axis="columns")


def to_stripped_strings(column: pd.Series) -> pd.Series:
    """Convert `column` to strings without surrounding whitespace. Missing values become `""`."""
    if column.dtype.kind == "f":
        # A GIS stores class 3 as 3.0 in a column that has a missing value.
        column = column.convert_dtypes()
    return column.astype("string").fillna("").str.strip().astype("str")


def normalize_scores(column: pd.Series, source_name: str) -> pd.Series:
    """Convert scores to numbers, and percentages to fractions. Warn about any other scale.

    Args:
        column: The scores of one table. Text that is not a number becomes NaN.
        source_name: Identifies the table in warnings.
    """
    if not pd.api.types.is_numeric_dtype(column):
        texts = to_stripped_strings(column).str.rstrip("% ")
        column = pd.to_numeric(texts, errors="coerce").astype(float)
    scores = column.dropna()
    if scores.between(0, _MAX_FRACTIONAL_SCORE).all():
        return column
    is_percent = scores.between(0, 100).all()
    logger.warning(
        "%s has scores from %g to %g, not from 0 to 1. %s",
        source_name,
        scores.min(),
        scores.max(),
        "They are read as percentages, and divided by 100."
        if is_percent
        else "A score threshold is compared with them as they are.",
    )
    return column / 100 if is_percent else column


def _to_key(header: object) -> str:
    return re.sub(r"[\W_]", "", str(header).lower())
