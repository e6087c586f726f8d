"""Table builders that the evaluation, plotting and command tests share."""

import pandas as pd

from tests.scenes import BOX_COLUMNS


def create_box_table(rows, image="a.tif", **columns):
    """Return a table of boxes in the pixels of `image`."""
    return pd.DataFrame(rows, columns=BOX_COLUMNS).assign(image_path=image, **columns)


def create_box_row(count):
    """Return the bounds of `count` 10 px squares in a horizontal line, 10 px apart."""
    return [(20 * index, 0, 20 * index + 10, 10) for index in range(count)]


def get_counts(evaluation):
    return evaluation.tp, evaluation.fp, evaluation.fn
