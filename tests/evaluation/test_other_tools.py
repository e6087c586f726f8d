"""Predictions in the formats and score scales of other tools."""

import json

import pytest

import deepscan
from deepscan.errors import InputError
from tests import scenes
from tests.annotations.fixtures import create_map_features
from tests.evaluation.helpers import create_box_row, create_box_table, get_counts


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def test_coco_results_take_images_and_classes_from_coco_labels(tmp_path):
    rows = [{"image_id": number, "category_id": 3, "bbox": [5, 5, 20, 20]} for number in (7, 8)]
    content = {
        "images": [{"id": 7, "file_name": "a.tif"}, {"id": 8, "file_name": "b.tif"}],
        "categories": [{"id": 3, "name": "Seal"}],
        "annotations": rows,
    }
    truth = write_json(tmp_path / "truth.json", content)
    results = write_json(tmp_path / "results.json", [rows[1] | {"score": 0.9}])
    evaluation = deepscan.evaluate(results, truth)
    assert evaluation.per_image["tp"].to_dict() == {"a.tif": 0, "b.tif": 1}
    assert (evaluation.label_accuracy, evaluation.average_precision) == (1, 0.5)
    assert get_counts(deepscan.evaluate(write_json(results, []), truth)) == (0, 0, 2)
    with pytest.raises(InputError, match="image_id 9"):
        deepscan.evaluate(write_json(results, [rows[0] | {"image_id": 9}]), truth)


@pytest.mark.parametrize(("image_id", "name"), [("north", "north.png"), (12, "0012.png")])
def test_coco_results_name_images_by_stem_for_other_labels(tmp_path, image_id, name):
    row = {"image_id": image_id, "category_id": 0, "bbox": [0, 0, 10, 10], "score": 0.9}
    results = write_json(tmp_path / "results.json", [row])
    truth = create_box_table(create_box_row(2), name)
    assert get_counts(deepscan.evaluate(results, truth)) == (1, 0, 1)


@pytest.mark.parametrize("scores", [[95.0, 20.0, 0.8], [95, 20, 1], ["95%", "20 %", "0.8%"]])
def test_scores_in_percent_are_rescaled(tmp_path, caplog, scores):
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([], 100, 100))
    path = tmp_path / "detections.shp"
    create_map_features(create_box_row(3)).assign(Confidence=scores).to_file(path)
    truth = create_box_table(create_box_row(1), raster)
    assert deepscan.evaluate(path, truth).best_score_thresh == 0.95
    assert get_counts(deepscan.evaluate(path, truth, score_thresh=0.5)) == (1, 0, 0)
    assert deepscan.summarize(path, image=raster, score_thresh=0.5)["count"].sum() == 1
    assert "percent" in caplog.text


def test_scores_on_unknown_scale_log_warning(caplog):
    predictions = create_box_table(create_box_row(2), score=[7.5, -3])
    assert deepscan.evaluate(predictions, predictions).average_precision == 1
    assert "not from 0 to 1" in caplog.text
