"""Scoring of a crop classifier's labels."""

import pytest

import deepscan
from deepscan.errors import InputError
from tests.evaluation.helpers import create_box_row, create_box_table

HEALTH = ["Alive", "Alive", "Dead", "Dead"]


def create_table(**columns):
    return create_box_table(create_box_row(4), **columns)


@pytest.mark.parametrize("column", ["cropmodel_label", "cropmodel_label_1", "crop_lbl"])
def test_classifier_column_with_labeled_class_names_is_scored(column):
    predictions = create_table(label="Tree", cropmodel_label_0="Oak", **{column: HEALTH})
    evaluation = deepscan.evaluate(predictions, create_table(label=["Alive", *["Dead"] * 3]))
    assert (evaluation.f1, evaluation.label_accuracy) == (1, 0.75)
    assert evaluation.per_class["recall"].to_dict() == {"Alive": 1, "Dead": 2 / 3}
    assert evaluation.to_dict()["prediction_column"] == column and column in repr(evaluation)
    assert set(evaluation.predictions["label"]) == {"Tree"}
    assert deepscan.evaluate(predictions, create_table(label="Tree")).label_accuracy == 1


def test_corrections_count_in_either_column():
    predictions = create_table(label="Tree", cropmodel_label=HEALTH)
    truth = create_table(
        label=["Dead", "Tree", "Tree", "Tree"], cropmodel_label=["Alive", "Alive", "Alive", "Dead"]
    )
    assert deepscan.evaluate(predictions, truth).label_accuracy == 0.5
    evaluation = deepscan.evaluate(predictions, truth.assign(label="Tree"))
    assert (evaluation.prediction_column, evaluation.label_accuracy) == ("cropmodel_label", 0.75)


def test_prediction_column_selects_any_column():
    predictions, truth = create_table(label="Tree", health=HEALTH), create_table(label=HEALTH)
    assert deepscan.evaluate(predictions, truth, prediction_column="health").label_accuracy == 1
    with pytest.raises(InputError, match=r"prediction_column to one of .*health"):
        deepscan.evaluate(predictions, truth, prediction_column="species")
