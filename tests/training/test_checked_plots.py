"""Training on the checked plots of a mosaic."""

import geopandas as gpd
import pytest
from torch.nn import functional as F

import deepscan
from deepscan.errors import InputError, SettingsError
from deepscan.settings.training import TrainSettings
from deepscan.training.plan import plan_training
from deepscan.training.sampler import SampleKey
from tests import scenes
from tests.annotations.fixtures import create_map_features
from tests.checking import build_survey, replace_objects

QUICK = {"max_steps": 2, "window_size": 64, "batch_size": 2, "progress": False}


@pytest.fixture
def check_file(tmp_path):
    detections, _ = build_survey(tmp_path)
    deepscan.sample(detections, path := tmp_path / "check.gpkg", plots=10, plot_size=10)
    replace_objects(
        path,
        create_map_features(scenes.generate_boxes(0, 700, 600, 600, (8, 14))).assign(label="Tree"),
    )
    return path


def test_unchecked_objects_are_masked(check_file):
    settings = TrainSettings(gsd=0.1, zoom=(1, 1), colour_jitter=0, rotate=0, window_size=128)
    dataset = plan_training(check_file, settings, 1).dataset
    for position in range(40):
        sample = dataset[SampleKey(position * len(dataset) // 40, 0, position)]
        unlabeled = sample.image[0] > 0.7
        for x0, y0, x1, y1 in sample.boxes.round().int().tolist():
            unlabeled[max(y0 - 1, 0) : y1 + 1, max(x0 - 1, 0) : x1 + 1] = False
        assert not sample.ignore_mask.all()
        # Only the edges of objects that are centered outside the plot or window remain.
        dilated_mask = F.max_pool2d(sample.ignore_mask[None].float(), 17, 1, 8)[0].bool()
        assert not (unlabeled & ~dilated_mask)[8:-8, 8:-8].any()


def test_model_records_training_plots_and_they_give_no_interval(tmp_path, check_file):
    result = deepscan.train(check_file, tmp_path / "model", holdout={"plot": [2]}, **QUICK)
    assert result.verdict.word == "too few labels to tell"
    assert {"f1_low", "f1_high", "count_bias_low"} <= result.after.keys()
    retrained = deepscan.train(
        create_map_features([(0, 0, 30, 30)]),
        tmp_path / "retrained",
        model=result,
        image=tmp_path / "a.tif",
        **QUICK,
    )
    for model in (result, retrained):
        detections = deepscan.predict_tile(tmp_path / "a.tif", model=model)
        assert set(detections.attrs["trained_on"]) == set(
            gpd.read_file(check_file, layer="plots")["plot_id"]
        )
    table = deepscan.summarize(detections, checked=check_file, by=None)
    assert table["estimate_low"].isna().all() and "trained" in table["estimate_note"][0]
    with pytest.raises(SettingsError, match="no plot 11"):
        deepscan.train(check_file, tmp_path / "other", holdout={"plot": 11}, **QUICK)


def test_validation_accepts_disjoint_plots_of_same_raster(tmp_path):
    _, annotations = build_survey(tmp_path)
    raster, west, east = (
        tmp_path / "a.tif",
        create_map_features([(0, 0, 300, 600)]),
        create_map_features([(300, 0, 600, 600)]),
    )
    validation = deepscan.read_annotations(annotations, raster, aoi=east)
    plan = plan_training(
        annotations, TrainSettings(image=raster, aoi=west, validation=validation), 1
    )
    assert plan.dataset.rasters[0].bounds.reshape(-1, 2, 2).mean(axis=1)[:, 0].max() <= 300
    with pytest.raises(InputError, match="share the image"):
        plan_training(annotations, TrainSettings(image=raster, validation=validation), 1)


def test_sparsely_labeled_raster_requires_aoi(tmp_path):
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([], 1500, 1500))
    labels = create_map_features([(10, 10, 40, 40), (60, 60, 90, 90)])
    with pytest.raises(InputError, match="aoi=all"):
        deepscan.train(labels, tmp_path / "model", image=raster, **QUICK)
    for aoi in ("all", create_map_features([(0, 0, 100, 100)])):
        (labeled_raster,) = plan_training(
            labels, TrainSettings(image=raster, aoi=aoi), 1
        ).dataset.rasters
        assert (labeled_raster.ignored_geometry is None) == isinstance(aoi, str)


@pytest.mark.parametrize(("object_size", "gsd"), [(130, 0.33), (40, 0.1), (8, 0.05)])
def test_gsd_is_fitted_to_object_size(tmp_path, object_size, gsd):
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([], 400, 400))
    labels = create_map_features([(x, x, x + object_size, x + object_size) for x in (10, 200)])
    config = plan_training(labels, TrainSettings(image=raster), 1).learner.config
    assert config.gsd == pytest.approx(gsd, rel=0.04)


def test_plot_training_retains_fraction_of_initial_weights(tmp_path, check_file):
    def compute_head_update(name, **settings):
        model = deepscan.load_model(
            deepscan.train(check_file, tmp_path / name, **QUICK, **settings)
        )
        return model.network.head.conv.weight - initial_model.network.head.conv.weight

    initial_model = deepscan.load_model("crowns-v2")
    full_update, default_update = (
        compute_head_update("full", retain=0, lr=0.02),
        compute_head_update("default", lr=0.02),
    )
    assert (
        full_update.norm() > 0.01
        and (default_update - 0.7 * full_update).norm() < 0.05 * full_update.norm()
    )


def test_classifier_validates_on_labels_centered_in_holdout_plot(tmp_path):
    boxes = [(10, 10, 30, 30), (40, 40, 60, 60), (120, 10, 140, 30), (85, 60, 105, 80)]
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes(boxes, 200, 100))
    labels = create_map_features(boxes).assign(label=["Oak", "Ash", "Oak", "Ash"])
    plots = create_map_features([(0, 0, 70, 100), (100, 0, 200, 100)])
    settings = QUICK | {"task": "classifier", "backbone": "random", "holdout": {"plot": [2]}}
    result = deepscan.train(labels, tmp_path / "model", image=raster, aoi=plots, **settings)
    assert result.after["accuracy"] in (0, 1)  # The last label only touches the plot.
    with pytest.raises(InputError, match="center in a validation plot"):
        deepscan.train(labels.drop(2), tmp_path / "other", image=raster, aoi=plots, **settings)
