"""`deepscan.train`, from labels to a model that predicts."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet18
from torchvision.models.resnet import BasicBlock, ResNet

import deepscan
from deepscan.cli import main
from deepscan.errors import InputError, ModelError, OutputError, SettingsError
from deepscan.models.architectures.crownnet import CrownNet, convert_resnet_weights
from tests import scenes
from tests.models.adapters.test_deepforest import CROP, HEALTH, write_checkpoint
from tests.training.helpers import (
    CLASS_COLORS,
    read_weights,
    train,
    write_deepforest_model,
    write_plots,
)

CONVERGING_SETTINGS = {
    "max_steps": 50,
    "batch_size": 4,
    "lr": 0.003,
    "colour_jitter": 0,
    "zoom": (0.9, 1.1),
}


def test_fine_tuning_learns_new_classes_and_metrics_match_prediction(tmp_path, monkeypatch):
    labels = write_plots(tmp_path / "data", classes=("Red", "Blue"))
    monkeypatch.chdir(tmp_path)
    result = train(labels, "model", holdout={"site": "B"}, validate_every=30, **CONVERGING_SETTINGS)
    assert [metrics["step"] for metrics in result.history] == [0, 30, 50]
    assert result.after["f1"] >= max(0.85, result.before["f1"])
    assert result.after["label_accuracy"] == 1

    spec = deepscan.load_model(result).spec
    assert (spec.label_dict, spec.gsd) == ({"Blue": 0, "Red": 1}, 0.1)
    assert spec.score_thresh == result.after["score_thresh"]
    detections = deepscan.predict_tile("data/plot3.tif", model=result)
    assert deepscan.evaluate(detections, labels).f1 == pytest.approx(result.after["f1"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "model"]
    filenames = sorted(path.name for path in result.path.iterdir())
    assert filenames == ["config.json", "model.safetensors", "training.json"]


@pytest.mark.parametrize("initialization", [{"backbone": "random"}, {"model": "crowns-v2"}])
def test_detector_learns_points_from_four_bands(tmp_path, initialization):
    table = pd.read_csv(write_plots(tmp_path, bands=4))
    points = table[["image_path", "site"]].assign(
        x=(table.xmin + table.xmax) / 2, y=(table.ymin + table.ymax) / 2
    )
    points.to_csv(tmp_path / "points.csv", index=False)
    options = {**initialization, "bands": [1, 2, 3, 4], "holdout": {"site": "B"}}
    result = train(tmp_path / "points.csv", tmp_path / "model", **CONVERGING_SETTINGS | options)
    assert result.before is None
    assert deepscan.load_model(result).spec.bands == (1, 2, 3, 4)
    detections = deepscan.predict_tile(tmp_path / "plot3.tif", model=result)
    assert set(detections.geom_type) == {"Point"}
    assert deepscan.evaluate(detections, tmp_path / "points.csv", distance=0.6).f1 > 0.75


def test_convnext_backbone_initializes_only_a_detector(tmp_path):
    timm, labels = pytest.importorskip("timm"), write_plots(tmp_path, classes=("Red", "Blue"))
    for size in ("atto", "femto"):
        save_file(
            timm.create_model(f"convnext_{size}").state_dict(), tmp_path / f"{size}.safetensors"
        )
    result = train(labels, tmp_path / "model", backbone=tmp_path / "atto.safetensors")
    assert json.loads((result.path / "config.json").read_text())["architecture"] == "crownnext"
    with pytest.raises(ModelError, match="needs a ConvNeXt-Atto"):
        train(labels, tmp_path / "other", backbone=tmp_path / "femto.safetensors")
    with pytest.raises(ModelError, match="needs a ResNet"):
        train(labels, tmp_path / "other", backbone=tmp_path / "atto.safetensors", task="classifier")


def test_batch_norm_folding_preserves_backbone_features():
    resnet = resnet18().train()
    images = torch.rand(2, 3, 32, 32)
    resnet(images * 3)  # So that the running statistics are not the identity.
    network = CrownNet(3, 1)
    assert not network.load_state_dict(convert_resnet_weights(resnet.state_dict()), False)[1]
    folded = torch.nn.Sequential(network.stem, resnet.maxpool, *network.stages)
    reference = torch.nn.Sequential(*list(resnet.eval().children())[:7])
    torch.testing.assert_close(folded(images), reference(images), atol=1e-4, rtol=1e-3)


def test_deepforest_checkpoint_is_fine_tuned_with_new_class(tmp_path):
    initial_weights = write_deepforest_model(tmp_path / "df")
    labels = write_plots(tmp_path, count=1, classes=("Red", "Blue"))
    result = train(labels, tmp_path / "model", model=tmp_path / "df", max_steps=1, background=0)
    model = deepscan.load_model(result)
    assert (model.spec.label_dict, model.spec.gsd) == ({"Blue": 0, "Red": 1}, 0.1)
    tuned_weights, bias_name = (
        model.network.state_dict(),
        "head.classification_head.cls_logits.bias",
    )
    bias_change = (
        (tuned_weights[bias_name].view(9, 2)[:, 1] - initial_weights[bias_name]).abs().max()
    )
    assert 0 < bias_change < 0.01
    assert torch.equal(
        tuned_weights["backbone.body.conv1.weight"], initial_weights["backbone.body.conv1.weight"]
    )
    detections = deepscan.predict_tile(
        scenes.draw_boxes([], 32, 32), model=model, score_thresh=0.001
    )
    assert set(detections["label"]) == {"Red", "Blue"}


@pytest.mark.parametrize("source", ["directories", "boxes"])
def test_classifier_learns_from_class_directories_or_boxes(tmp_path, source):
    labels = write_plots(tmp_path / "plots", classes=("Red", "Blue"))
    options = {"task": "classifier", "holdout": {"site": "B"}}
    if source == "directories":
        for index in range(12):
            name = list(CLASS_COLORS)[index % 2]
            directory = tmp_path / ("train" if index < 8 else "test") / name
            directory.mkdir(parents=True, exist_ok=True)
            noise = np.random.default_rng(index).integers(-20, 20, (20 + index, 24, 3))
            Image.fromarray((CLASS_COLORS[name] + noise).astype(np.uint8)).save(
                directory / f"{index}.png"
            )
        labels, options = tmp_path / "train", {"validation": tmp_path / "test"}
    quick_settings = {"backbone": "random", "max_steps": 16, "batch_size": 4, "frozen_stages": 4}
    result = train(
        labels, tmp_path / "model", **quick_settings, **options, lr=0.02, colour_jitter=0
    )
    assert result.after["accuracy"] == 1

    def detect_two_boxes(images):
        boxes = torch.tensor([[0.0, 0, 20, 20], [30, 30, 50, 50]])
        return [{"boxes": boxes, "scores": torch.ones(2), "labels": torch.zeros(2).long()}]

    detector = type(
        "TwoBoxDetector", (torch.nn.Module,), {"forward": staticmethod(detect_two_boxes)}
    )()
    image = scenes.draw_boxes([(0, 0, 20, 20)], 64, 64)
    image[:, 30:50, 30:50] = np.array(CLASS_COLORS["Blue"])[:, None, None]
    detections = deepscan.predict_tile(image, model=detector, crop_model=result, patch_size=64)
    assert list(detections.sort_values("xmin")["cropmodel_label"]) == ["Red", "Blue"]


def test_fine_tuned_classifier_keeps_crop_settings(tmp_path):
    labels = write_plots(tmp_path / "plots", classes=("Red", "Blue"))
    resnet = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=2)
    initial_path = write_checkpoint(tmp_path, resnet, {"config_args": CROP}, label_dict=HEALTH)
    settings = {"task": "classifier", "max_steps": 1, "batch_size": 2, "progress": False}
    deepscan.train(labels, tmp_path / "model", model=initial_path, **settings)
    before, after = map(deepscan.load_model, (initial_path, tmp_path / "model"))
    assert (list(after.crop_config.size), after.crop_config.expand) == ([64, 96], 7)
    assert torch.equal(after.normalize.std, before.normalize.std)


def test_overwrite_replaces_model_and_preserves_other_files(tmp_path):
    labels, directory = write_plots(tmp_path), tmp_path / "model"
    first_weights = read_weights(train(labels, directory))
    (directory / "notes.txt").write_text("mine")
    with pytest.raises(OutputError, match="--overwrite"):
        train(labels, directory, seed=1)
    assert torch.equal(read_weights(directory), first_weights)
    assert not torch.equal(
        read_weights(train(labels, directory, model=directory, overwrite=True)), first_weights
    )
    assert (directory / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_step": 3}, "Did you mean max_steps"),
        ({"lr": -1}, "lr=-1"),
        ({"zoom": (2, 1)}, "ascending order"),
        ({"model": "crowns-v1", "backbone": "random"}, "only one"),
        ({"holdout": {"plot": "B"}}, "have only"),
        ({"holdout": {"site": "C"}}, "There are A, B"),
        ({"holdout": {"site": ["A", "B"]}}, "training labels hold no object"),
        ({"task": "classifier", "backbone": "random"}, "two classes"),
        ({"task": "classifier", "model": "crowns-v1"}, "is a detector"),
        ({"bands": [1, 2, 3, 4]}, "has 3 band"),
        ({"devices": 0}, "nothing to run on"),
    ],
)
def test_invalid_settings_are_rejected_before_writing(tmp_path, settings, message):
    with pytest.raises((SettingsError, InputError), match=message):
        train(write_plots(tmp_path), tmp_path / "model", **settings)
    assert not (tmp_path / "model").exists()


def test_validation_on_training_image_is_rejected(tmp_path):
    labels = write_plots(tmp_path)
    with pytest.raises(InputError, match="inflate"):
        train(labels, tmp_path / "model", validation=shutil.copy(labels, tmp_path / "copy.csv"))


def test_quiet_command_prints_nothing_and_matches_python_api(tmp_path, capfd):
    labels = write_plots(tmp_path / "forêt (1),v=2")
    overrides = ["window_size=64", "batch_size=2", "max_steps=2", "accelerator=cpu"]
    assert main(["train", str(labels), "-o", str(tmp_path / "cli"), "-q", *overrides]) == 0
    assert capfd.readouterr() == ("", "")
    assert torch.equal(
        read_weights(tmp_path / "cli"), read_weights(train(labels, tmp_path / "python"))
    )


@pytest.mark.parametrize(
    ("recipe", "expected_line"),
    [
        ("crowns-v1", "backbone: timm/resnet18.a1_in1k"),
        ("crowns-v2-first", "backbone: timm/convnext_atto.d2_in1k"),
        ("crowns-v2", "model: crowns-v2-first"),
    ],
)
def test_bundled_recipes_compose(capsys, recipe, expected_line):
    assert main(["train", f"recipe={recipe}", "max_steps=7", "--print-config"]) == 0
    stdout = capsys.readouterr().out
    assert expected_line in stdout
    assert "max_steps: 7\n" in stdout
