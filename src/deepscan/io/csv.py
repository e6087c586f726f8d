"""Parsing of delimited text as spreadsheets export it: header, delimiter and number formats."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from deepscan.errors import InputError
from deepscan.io.columns import normalize_column_name
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.io.sidecar import get_sidecar_path
from deepscan.system.parsing import check_column_count, read_text

_COMMENT_PREFIXES = ("#", "```")
_TOTAL_PATTERN = re.compile(r"(?:grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
_DELIMITERS = ",;\t|"
#: The number of lines that are searched for the header, which may follow titles and notes.
_MAX_HEADER_LINES = 30
#: The number of characters of each of those lines that are searched.
_MAX_HEADER_LENGTH = 2**16

_FLOAT_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_MISSING_VALUES = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-"]
#: Thousands separators that are never a decimal mark: spaces and apostrophes.
_UNAMBIGUOUS_SEPARATORS = " \u00a0\u202f'\u2019"


def read_csv_cells(
    path: Path, column_sets: Sequence[Sequence[str]], columns_description: str
) -> tuple[pd.DataFrame, bool]:
    """Read a delimited text file as strings, detecting its header line and its delimiter.

    Blank lines, comments, repeated headers, rows of totals and unnamed columns are dropped.

    Args:
        path: A UTF-8 text file.
        column_sets: Alternative sets of normalized column names. The header is the first line that
            contains every column of one set.
        columns_description: `column_sets` in words, for the error message.

    Returns:
        The cells, indexed by 1-based line number, and `dot_is_decimal` for `parse_numbers`. It is
        false for the delimiter `;`, which spreadsheets use where the decimal mark is a comma.

    Raises:
        InputError: The file is not UTF-8, has no such header, or has a malformed row.
    """
    is_result = get_sidecar_path(path).exists()  # deepscan reads its own output at any size.
    lines = io.StringIO(read_text(path, "'CSV UTF-8'", limit_size=not is_result)).readlines()
    header_index, delimiter = _find_header(lines, path, column_sets, columns_description)
    # A polygon's WKT can exceed the default field size limit of 128 kB.
    previous_limit = csv.field_size_limit(2**30)
    try:
        return _parse_rows(lines, header_index, delimiter, path), delimiter != ";"
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}.") from None
    finally:
        csv.field_size_limit(previous_limit)


def _find_header(
    lines: list[str], path: Path, column_sets: Sequence[Sequence[str]], columns_description: str
) -> tuple[int, str]:
    """Return the index of the header line, and the delimiter that splits it into known columns."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINES]):
        for delimiter in _DELIMITERS:
            names = {
                normalize_column_name(cell) for cell in line[:_MAX_HEADER_LENGTH].split(delimiter)
            }
            if any(names.issuperset(columns) for columns in column_sets):
                return index, delimiter
    first_line = next((line.strip() for line in lines if line.strip()), None)
    if first_line is None:
        raise InputError(f"{path} is empty.")
    raise InputError(
        f"{path} needs a header with the columns {columns_description}. "
        f"It starts {first_line[:120]!r}."
    )


def _parse_rows(lines: list[str], header_index: int, delimiter: str, path: Path) -> pd.DataFrame:
    """Return the stripped cells of the data rows, indexed by line number."""
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    header = [cell.strip() for cell in next(reader)]
    column_count = len(header)
    check_column_count(sum(map(bool, header)), path)
    # The columns in which a row of totals has its caption.
    caption_columns = [
        index
        for index, name in enumerate(header)
        if index == 0 or normalize_column_name(name) == "image_path"
    ]
    rows, line_numbers = [], []
    for row in reader:
        row = list(map(str.strip, row))
        if not any(row) or row == header:
            continue
        if not any(row[2:]) and row[0].startswith(_COMMENT_PREFIXES):
            continue
        if any(_TOTAL_PATTERN.fullmatch(row[i]) for i in caption_columns if i < len(row)):
            warn_grouped(path, "left out {n} rows of totals.")
            continue
        line_number = header_index + reader.line_num
        if any(row[column_count:]):
            raise InputError(
                f"{path}, line {line_number}: {len(row)} cells under {column_count} headings. "
                f"A cell that holds {delimiter!r} needs double quotes around it."
            )
        # After an unclosed quote, one cell contains the following rows with their delimiters.
        if "\n" in "".join(row) and max(cell.count(delimiter) for cell in row) >= column_count - 1:
            raise InputError(f"{path}, above line {line_number}: a double quote is never closed.")
        if len(row) != column_count:
            row = (row + [""] * column_count)[:column_count]
        rows.append(row)
        line_numbers.append(line_number)
    cells = pd.DataFrame(rows, index=line_numbers, columns=header, dtype="str")
    cells = cells.loc[:, [bool(name) for name in header]]
    # Remove the apostrophe that stops a spreadsheet from evaluating text as a formula.
    return cells.apply(lambda column: column.str.replace(r"^'([-=+@])", r"\1", regex=True))


def parse_numbers(
    cells: pd.DataFrame, source_name: str, dot_is_decimal: bool = True
) -> pd.DataFrame:
    """Convert text cells to floats, inferring the decimal mark from all the cells together.

    `1,234` is ambiguous, and so is `1.234` unless `dot_is_decimal` is true. Such a cell is accepted
    only if the unambiguous cells all use the same decimal mark.

    Args:
        cells: Strings, indexed by line number. Blank cells and markers such as `NA` become NaN.
        source_name: The name of the file, for error messages.
        dot_is_decimal: Whether a dot is the decimal mark when no cell indicates otherwise.

    Raises:
        InputError: A cell is not a number, or is ambiguous.
    """
    text = pd.Series(cells.to_numpy().ravel(), dtype="str").str.replace("\u2212", "-")
    is_grouped = text.str.fullmatch(_build_grouped_pattern(_UNAMBIGUOUS_SEPARATORS, ".,"))
    text[is_grouped] = text[is_grouped].str.replace(f"[{_UNAMBIGUOUS_SEPARATORS}]", "", regex=True)

    # Parse every cell under both conventions.
    dot_values = _parse_floats(_remove_thousands_separator(text, ",", decimal_mark="."))
    comma_text = _remove_thousands_separator(text, ".", decimal_mark=",")
    comma_text = comma_text.mask(comma_text.str.contains(".", regex=False), "")
    comma_values = _parse_floats(comma_text.str.replace(",", "."))

    # A longitude or latitude has no thousands separator, so the larger value is discarded.
    is_angle_column = [normalize_column_name(name) in ("longitude", "latitude") for name in cells]
    is_angle = np.tile(np.array(is_angle_column, bool), len(cells))
    dot_magnitudes, comma_magnitudes = abs(dot_values), abs(comma_values)
    dot_values = np.where(is_angle & (dot_magnitudes > comma_magnitudes), np.nan, dot_values)
    comma_values = np.where(is_angle & (comma_magnitudes > dot_magnitudes), np.nan, comma_values)

    def reject_cells(is_invalid: np.ndarray, reason: str) -> None:
        if is_invalid.any():
            row, column = divmod(int(is_invalid.argmax()), cells.shape[1])
            value = f"{cells.columns[column]} is {cells.iat[row, column]!r}"
            raise InputError(f"{source_name}, line {cells.index[row]}: {value}, {reason}.")

    valid_with_dot, valid_with_comma = np.isfinite(dot_values), np.isfinite(comma_values)
    is_missing = text.str.lower().isin(_MISSING_VALUES).to_numpy()
    reject_cells(~valid_with_dot & ~valid_with_comma & ~is_missing, "which is not a number")
    has_decimal_dot = (valid_with_dot & ~valid_with_comma).any()
    has_decimal_comma = (valid_with_comma & ~valid_with_dot).any()
    if has_decimal_dot == has_decimal_comma:
        is_ambiguous = valid_with_dot & valid_with_comma & (dot_values != comma_values)
        if dot_is_decimal and not has_decimal_comma:
            is_ambiguous &= text.str.contains(",").to_numpy()
        reject_cells(
            is_ambiguous,
            "which may hold a decimal mark or a thousands separator. Save the "
            "numbers with a decimal point and no grouping, and commas between the columns",
        )
    use_comma = valid_with_comma if has_decimal_comma and not has_decimal_dot else ~valid_with_dot
    values = np.where(use_comma, comma_values, dot_values).reshape(cells.shape)
    return pd.DataFrame(values, index=cells.index, columns=cells.columns)


def _build_grouped_pattern(separators: str, decimal_marks: str) -> str:
    """Return a regular expression for a number whose digits are grouped in thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+(?:[{decimal_marks}]\d*)?"


def _remove_thousands_separator(text: pd.Series, separator: str, decimal_mark: str) -> pd.Series:
    is_grouped = text.str.fullmatch(_build_grouped_pattern(separator, decimal_mark))
    return text.mask(is_grouped, text.str.replace(separator, ""))


def _parse_floats(text: pd.Series) -> np.ndarray:
    """Parse numbers with a decimal point. Any other text becomes NaN."""
    return text.where(text.str.fullmatch(_FLOAT_PATTERN)).astype(float).to_numpy()
