"""Ignored regions, scored labels, sources, and pre-split label directories."""

import json
import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image

import deepscan
from deepscan.cli import main
from deepscan.errors import InputError, OutputError, SettingsError
from tests import scenes
from tests.training.helpers import (
    CLASS_COLORS,
    call_after_step,
    raise_memory_error,
    read_weights,
    train,
    write_deepforest_model,
    write_plots,
)

CONVERGING_SETTINGS = {
    "max_steps": 40,
    "batch_size": 4,
    "lr": 0.003,
    "colour_jitter": 0,
    "zoom": (0.9, 1.1),
}


@pytest.fixture
def table(tmp_path):
    """The labels of plots with red and blue boxes, with absolute image paths."""
    labels = pd.read_csv(write_plots(tmp_path, classes=("Red", "Blue")))
    return labels.assign(image_path=[str(tmp_path / name) for name in labels.image_path])


def compute_mean_scores_by_color(model, table):
    """Return, for each label, the mean over its boxes of the highest score inside the box."""
    detections = deepscan.predict_tile(
        list(table.image_path.unique()), model=model, score_thresh=0.001
    )
    x, y = (detections.xmin + detections.xmax) / 2, (detections.ymin + detections.ymax) / 2
    best_scores = [
        detections.score[
            (detections.image_path == row.image_path)
            & x.between(row.xmin, row.xmax)
            & y.between(row.ymin, row.ymax)
        ].max()
        for row in table.itertuples()
    ]
    return pd.Series(best_scores).fillna(0).groupby(table.label).mean()


def test_objects_in_ignored_regions_are_not_learned_as_background(table, tmp_path):
    marked = table.replace({"label": {"Blue": "skip"}})
    ignoring_model = train(
        marked, tmp_path / "ignoring", ignore_label="skip", **CONVERGING_SETTINGS
    )
    assert deepscan.load_model(ignoring_model).spec.label_dict == {"Red": 0}
    unmarked_model = train(
        table[table.label == "Red"], tmp_path / "unmarked", **CONVERGING_SETTINGS
    )
    ignored_scores, unmarked_scores = (
        compute_mean_scores_by_color(model, table) for model in (ignoring_model, unmarked_model)
    )
    assert ignored_scores.Blue > 2 * unmarked_scores.Blue
    assert min(ignored_scores.Red, unmarked_scores.Red) > 0.4


def test_retinanet_learns_no_background_in_ignored_regions(tmp_path):
    initial_weights, path = write_deepforest_model(tmp_path / "df"), tmp_path / "a.tif"
    scenes.write_raster(path, scenes.draw_boxes([], 64, 64))
    scenes.write_raster(tmp_path / "b.tif", scenes.draw_boxes([(20, 20, 44, 44)], 64, 64))
    rows = [(str(tmp_path / "b.tif"), 20, 20, 44, 44, "Red", "b")]
    rows.append((str(path), 0, 0, 64, 64, "skip", "a"))
    labels = pd.DataFrame(rows, columns=["image_path", *scenes.BOX_COLUMNS, "label", "site"])
    options = {"source_column": "site", "source_weights": {"b": 0}, "ignore_label": "skip"}
    options |= {"max_steps": 1, "batch_size": 1, "weight_decay": 0, "zoom": (1, 1)}
    bias_name, bias_changed = "head.classification_head.cls_logits.bias", []
    for region_width in (64, 32):
        labels.loc[1, "xmax"] = region_width
        result = train(labels, tmp_path / str(region_width), model=tmp_path / "df", **options)
        bias_changed.append(
            (
                deepscan.load_model(result).network.state_dict()[bias_name]
                != initial_weights[bias_name]
            ).any()
        )
    assert bias_changed == [False, True]


def test_georeferenced_polygon_marks_ignored_region(tmp_path, caplog):
    path = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([(20, 20, 44, 44)], 2100, 100))
    plot, tree = shapely.box(0, 0, 90, 90), shapely.box(20, 20, 44, 44)
    geometries = gpd.GeoSeries([tree, shapely.box(0, 0, 2100, 100) - plot], crs=scenes.CRS)
    geometries = geometries.affine_transform(scenes.TRANSFORM.to_shapely())
    gpd.GeoDataFrame({"label": ["Red", "skip"]}, geometry=geometries).to_file(tmp_path / "l.gpkg")
    result = train(tmp_path / "l.gpkg", tmp_path / "model", image=path, ignore_label="skip")
    assert deepscan.load_model(result).spec.label_dict == {"Red": 0}
    assert "as background" not in caplog.text


def test_validation_excludes_ignored_regions(table, tmp_path):
    squares = table.assign(label="Red")
    settings = {
        "model": train(squares, tmp_path / "start", **CONVERGING_SETTINGS),
        "holdout": {"site": "B"},
    }
    settings["score_thresh"] = 0.3
    is_unlabeled = (table.site == "B") & (table.label == "Blue")
    assert (
        train(squares[~is_unlabeled], tmp_path / "unmarked", **settings).before["precision"] < 0.7
    )
    marked = squares.assign(label=np.where(is_unlabeled, "skip", "Red"))
    assert train(marked, tmp_path / "marked", ignore_label="skip", **settings).before["f1"] == 1


def test_low_confidence_label_is_learned_with_lower_score(table, tmp_path):
    scored = table.assign(label="Red", score=np.where(table.label == "Blue", 0.3, np.nan))
    mean_scores = compute_mean_scores_by_color(
        train(scored, tmp_path / "a", label_scores=(0.3, 0.6), **CONVERGING_SETTINGS), table
    )
    assert 0.05 < mean_scores.Blue < mean_scores.Red - 0.15


def test_scores_apply_only_with_label_scores_and_lowest_are_ignored(table, tmp_path):
    is_blue = table.label == "Blue"
    scored = table.assign(label="Red", score=np.where(is_blue, 0.1, 0.9))
    plain = train(scored.drop(columns="score"), tmp_path / "plain")
    assert torch.equal(read_weights(train(scored, tmp_path / "scores-unused")), read_weights(plain))
    marked = train(table, tmp_path / "marked", ignore_label="Blue")
    thresholded = train(scored, tmp_path / "thresholded", label_scores=(0.2, 0.5))
    assert torch.equal(read_weights(thresholded), read_weights(marked))


def test_source_with_zero_weight_does_not_affect_weights(table, tmp_path):
    options = {"source_column": "site", "source_weights": {"B": 0}, "max_steps": 4}
    first_weights = read_weights(train(table, tmp_path / "first", **options))
    scenes.write_raster(tmp_path / "plot3.tif", scenes.draw_boxes([], 128, 128, seed=9))
    assert torch.equal(read_weights(train(table, tmp_path / "second", **options)), first_weights)
    options["source_weights"] = {"B": 5}
    assert not torch.equal(read_weights(train(table, tmp_path / "third", **options)), first_weights)


@pytest.mark.parametrize("change", [{"score": 0.4}, {"site": "A"}, {"xmax": 128}])
def test_checkpoint_is_rejected_after_scores_sources_or_regions_change(table, tmp_path, change):
    options = {"label_scores": (0.2, 0.5), "source_column": "site", "ignore_label": "Blue"}
    options["checkpoint_every"] = 1
    table = table.assign(score=0.3)
    with call_after_step(1, raise_memory_error), pytest.raises(MemoryError):
        train(table, tmp_path / "model", **options)
    rows = table.label == "Blue" if "xmax" in change else table.index
    table.loc[rows, list(change)] = list(change.values())
    with pytest.raises(OutputError, match="unfinished run"):
        train(table, tmp_path / "model", **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_scores": (0.5, 0.2)}, "ascending order"),
        ({"label_scores": (0.2, 0.5)}, "needs the column 'score'"),
        ({"source_column": "flight"}, "needs the column 'flight'"),
        ({"source_weights": {"A": 2}}, "needs source_column"),
        ({"source_column": "site", "source_weights": {"C": 2}}, "There are A, B"),
        ({"source_column": "site", "source_weights": {"A": 0, "B": 0}}, "weight of 0"),
        ({"source_column": "site", "source_weights": {"A": -1}}, "not valid"),
        ({"source_column": "site", "task": "classifier", "backbone": "random"}, "classifier"),
        ({"ignore_label": "Red"}, "hold no object"),
    ],
)
def test_invalid_label_settings_are_rejected(tmp_path, settings, message):
    with pytest.raises((SettingsError, InputError), match=message):
        train(write_plots(tmp_path), tmp_path / "model", **settings)


def test_unused_ignore_label_logs_warning(table, tmp_path, caplog):
    train(table, tmp_path / "model", ignore_label="blue")
    assert "ignore_label does nothing. There are Red, Blue" in caplog.text


def write_voc(directory, seed):
    directory.mkdir(parents=True)
    image = scenes.draw_boxes([(10, 10, 40, 40)], 64, 64, seed)
    Image.fromarray(image.transpose(1, 2, 0)).save(directory / "a.png")
    box = "<xmin>10</xmin><ymin>10</ymin><xmax>40</xmax><ymax>40</ymax>"
    (directory / "a.xml").write_text(
        f"<annotation><filename>a.png</filename><object><name>{directory.name}</name>"
        f"<bndbox>{box}</bndbox></object></annotation>"
    )


@pytest.mark.parametrize("name", ["valid", "val", "Validation"])
def test_train_and_valid_directories_define_split(tmp_path, name):
    for seed, split_name in enumerate(("train", name, "test")):
        write_voc(tmp_path / "set" / split_name, seed)
    (tmp_path / "set/test/a.xml").write_text("never read")
    overrides = ["window_size=64", "batch_size=2", "max_steps=2", "accelerator=cpu"]
    assert main(["train", str(tmp_path / "set"), "-o", str(tmp_path / "model"), *overrides]) == 0
    spec = deepscan.load_model(tmp_path / "model").spec
    assert (spec.kind, spec.label_dict) == ("boxes", {"train": 0})
    record = json.loads((tmp_path / "model/training.json").read_text())
    assert record["settings"]["validation"] == str(tmp_path / "set" / name)
    assert [metrics["step"] for metrics in record["history"]] == [0, 2]


def test_test_directory_is_not_used_for_validation(tmp_path):
    for seed, split_name in enumerate(("train", "test")):
        write_voc(tmp_path / "set" / split_name, seed)
    result = train(tmp_path / "set", tmp_path / "model")
    assert (deepscan.load_model(result).spec.kind, result.after) == ("boxes", None)


def test_split_directories_may_hold_classes_but_are_not_classes(tmp_path):
    for split_name in ("train", "valid"):
        for name, color in CLASS_COLORS.items():
            (tmp_path / "set" / split_name / name).mkdir(parents=True)
            Image.new("RGB", (20, 20), color).save(tmp_path / "set" / split_name / name / "a.png")
    result = train(tmp_path / "set", tmp_path / "model", backbone="random")
    assert deepscan.load_model(result).spec.label_dict == {"Blue": 0, "Red": 1}
    assert "accuracy" in result.after

    for split_name, name in zip(("train", "valid"), CLASS_COLORS, strict=True):
        shutil.copytree(tmp_path / "set/train" / name, tmp_path / "bare" / split_name)
    with pytest.raises(InputError, match="neither a label file"):
        train(tmp_path / "bare", tmp_path / "other", backbone="random")


def test_adjacent_and_separated_tiles_give_equal_metrics(table, tmp_path):
    model = train(table.assign(label="Red"), tmp_path / "start", **CONVERGING_SETTINGS)
    image = scenes.draw_boxes([(20, 20, 44, 44), (112, 50, 144, 74), (114, 96, 142, 120)], 256, 128)
    rows = [("west.tif", 20, 20, 44, 44), ("west.tif", 112, 50, 128, 74)]
    rows += [("west.tif", 114, 96, 128, 120), ("east.tif", 0, 50, 16, 74)]
    rows += [("east.tif", 0, 96, 14, 120)]
    metrics = []
    for gap in (0, 500):
        directory = tmp_path / f"gap{gap}"
        scenes.write_raster(directory / "west.tif", image[..., :128])
        scenes.write_raster(
            directory / "east.tif", image[..., 128:], scenes.shift_transform(128 + gap, 0)
        )
        validation = pd.DataFrame(rows, columns=["image_path", *scenes.BOX_COLUMNS]).assign(
            label="Red"
        )
        validation.to_csv(directory / "labels.csv", index=False)
        options = {"model": model, "validation": directory / "labels.csv"}
        metrics.append(train(table.assign(label="Red"), directory / "model", **options).before)
    assert metrics[0] == metrics[1]
    assert metrics[0]["recall"] > 0.7
