"""Crop classifiers in the prediction pipeline."""

import json

import geopandas as gpd
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import resnet18
from torchvision.transforms import functional as T

import deepscan
from deepscan.errors import ModelError
from tests import scenes
from tests.detectors import BlobDetector

BOXES = [(0, 0, 30, 40), (370, 100, 430, 150), (100, 500, 140, 540), (560, 570, 600, 600)]


class BandClassifier(nn.Module):
    """Predicts class 1 if `band` is bright at the center of the crop."""

    def __init__(self, band, names):
        super().__init__()
        self.band, self.label_dict, self.batch_sizes = (
            band,
            dict(zip(names, (0, 1), strict=True)),
            [],
        )

    def forward(self, crops):
        self.batch_sizes.append(len(crops))
        center = crops[:, self.band, 112, 112]
        return torch.stack([0.5 - center, center - 0.5], dim=1) * 10


@pytest.fixture
def scene(tmp_path):
    image = scenes.draw_boxes(BOXES, 600, 600)
    for (x0, y0, x1, y1), color in zip(
        BOXES, [(0, 0), (255, 0), (0, 255), (255, 255)], strict=True
    ):
        image[:, y0:y1, x0:x1] = np.array([255, *color])[:, None, None]
    return scenes.write_raster(tmp_path / "scene.tif", image), image


@pytest.mark.parametrize("kind", ["boxes", "points", "masks"])
def test_two_classifiers_label_each_row(scene, kind):
    models = [BandClassifier(1, ["dead", "alive"]), BandClassifier(2, ["oak", "pine"])]
    result = deepscan.predict_tile(scene[0], model=BlobDetector(kind), crop_model=models)
    result = result.iloc[np.argsort(-result.centroid.y.to_numpy())]
    assert list(result.cropmodel_label_0) == ["dead", "alive", "dead", "alive"]
    assert list(result.cropmodel_label_1) == ["oak", "oak", "pine", "pine"]
    assert (result.cropmodel_score_0 > 0.99).all() and models[0].batch_sizes == [4]


def test_deepforest_classifier_expands_and_clips_crops(scene, tmp_path):
    torch.manual_seed(0)
    network = resnet18(num_classes=3).eval()
    save_file(
        {f"model.{key}": value for key, value in network.state_dict().items()},
        tmp_path / "model.safetensors",
    )
    section = {"label_dict": {"a": 0, "b": 1, "c": 2}, "resize": [64, 48], "expand": 10}
    (tmp_path / "config.json").write_text(
        json.dumps({"label_dict": {"Tree": 0}, "cropmodel": section})
    )
    models = [tmp_path, BandClassifier(1, ["dead", "alive"])]
    result = deepscan.predict_tile(
        scene[0], model=BlobDetector(), crop_model=models, precision="float32"
    )
    assert len(result) == 4
    for row in result.itertuples():
        x0, y0, x1, y1 = (np.array(row[1:5], int) + np.array([-10, -10, 10, 10])).clip(0, 600)
        crop = T.resize(torch.from_numpy(scene[1][:, y0:y1, x0:x1]) / 255, [64, 48])
        probabilities = network(
            T.normalize(crop, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]
        ).softmax(1)
        assert row.cropmodel_label_0 == "abc"[probabilities.argmax()]
        assert row.cropmodel_score_0 == pytest.approx(probabilities.max().item(), abs=1e-4)
        assert row.cropmodel_label_1 == ("alive" if row.xmin > 300 else "dead")
    with pytest.raises(deepscan.DeepscanError, match="Pass it as crop_model"):
        deepscan.predict_tile(scene[0], model=tmp_path)


def test_timm_classifier_uses_its_input_size_and_normalization(scene):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=2).eval()
    config = network.pretrained_cfg
    result = deepscan.predict_tile(
        scene[0], model=BlobDetector(), crop_model=network, precision="float32"
    )
    crop = T.resize(torch.from_numpy(scene[1][:, :40, :30]) / 255, config["input_size"][1:])
    probabilities = network(T.normalize(crop, config["mean"], config["std"])[None]).softmax(1)
    assert result.cropmodel_score[0] == pytest.approx(probabilities.max().item(), abs=1e-4)


def test_shapefile_has_distinct_classifier_columns_even_when_empty(scene, tmp_path):
    for name, model in (("nonempty", BlobDetector()), ("empty", BlobDetector(level=2.0))):
        output = tmp_path / f"{name}.shp"
        deepscan.predict_to_file(
            scene[0],
            output,
            model=model,
            crop_model=[BandClassifier(1, "ab"), BandClassifier(2, "cd")],
        )
        assert list(gpd.read_file(output))[-5:-1] == [
            "crop_lbl_0",
            "crop_scr_0",
            "crop_lbl_1",
            "crop_scr_1",
        ]


class BinaryClassifier(nn.Module):
    """Returns one logit in `shape`, which is 4 for a green center and otherwise -4."""

    def __init__(self, shape, label_dict):
        super().__init__()
        self.shape, self.label_dict = shape, label_dict

    def forward(self, crops):
        return (8 * crops[:, 1, 112, 112] - 4).reshape(self.shape)


@pytest.mark.parametrize("shape", [(-1, 1), (-1,)])
def test_single_logit_is_log_odds_of_class_one(scene, shape):
    classifier = BinaryClassifier(shape, {"dead": 0, "alive": 1})
    rows = deepscan.predict_tile(scene[0], model=BlobDetector(), crop_model=classifier)
    rows = rows.sort_values("ymin")
    assert rows["cropmodel_label"].tolist() == ["dead", "alive", "dead", "alive"]
    assert rows["cropmodel_score"].tolist() == pytest.approx([0.982] * 4, abs=1e-3)


@pytest.mark.parametrize("label_dict", [{"dead": 0}, {"oak": 0, "pine": 1, "ash": 2}])
def test_label_dict_that_does_not_fit_logits_is_rejected(scene, label_dict):
    classifier = BinaryClassifier((-1, 1), label_dict)
    with pytest.raises(ModelError, match="label_dict"):
        deepscan.predict_tile(scene[0], model=BlobDetector(), crop_model=classifier)
