"""Fingerprints that version 0.2.0 computed. A mismatch invalidates users' saved work."""

import json
from dataclasses import fields, replace

import numpy as np
import pytest
import shapely
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models.detection import retinanet_resnet50_fpn

import deepscan
from deepscan.geo.grid import GridAxis, WindowSpan
from deepscan.io.aoi import AreaOfInterest
from deepscan.models.adapters.huggingface import TransformersModel
from deepscan.models.adapters.yolo.torch_model import HEAD_SPECS, YoloModel, YoloNetwork
from deepscan.models.architectures.crownnet import Conv
from deepscan.models.base import ModelSpec
from deepscan.models.classifier import CropConfig
from deepscan.models.fingerprint import compute_fingerprint
from deepscan.models.loading import load_classifier
from deepscan.settings.training import TrainSettings
from deepscan.training.plan import plan_training
from tests.stored.test_resume import write_classifier
from tests.training.helpers import write_plots

#: The first 16 digits for each family: as a model to fine-tune, and as a model to predict with.
MODEL_FINGERPRINTS = {
    "crowns-v1": ("c70f0246e44a87b6", "81c9d49fcb88e6ac"),
    "crowns-v2": ("7d3e209cbd4fbf8d", "336890817312dda4"),
    "retinanet": ("c583a592edacfb65", "df5c8e16f84c9a88"),
    "classifier": ("05c5715c4545f4bd", "05c5715c4545f4bd"),
    "module": ("6de2b3a067b5b625", "6de2b3a067b5b625"),
    "module classifier": ("52fb5548bbf4990e", "52fb5548bbf4990e"),
    "transformers": ("9c382a41db8867a0", "9c382a41db8867a0"),
    "yolo detect": ("7d98705871dd17fc", "b44a95a9f47d0b74"),
    "yolo segment": ("878b25e52de002d5", "df677e443a0e54cb"),
}
AREA_FINGERPRINT = "00a0f5cacb38940e"
SIDECAR_FINGERPRINTS = ("012cdce9bc2b7d54", "e8e28f7389ea397d", "846ff71223bf9382")
TRAINING_FINGERPRINT = "f2a410b5536a6486"


def build_layer():
    layer = nn.Conv2d(3, 2, 1)
    nn.init.constant_(layer.weight, 0.5)
    nn.init.constant_(layer.bias, 0.25)
    return layer


def write_retinanet(directory):
    with torch.device("meta"):
        shapes = retinanet_resnet50_fpn(weights_backbone=None, num_classes=1).state_dict()
    weights = {
        f"model.{name}": torch.ones(tensor.shape, dtype=torch.uint8)
        for name, tensor in shapes.items()
        if "num_batches" not in name
    }
    directory.mkdir()
    save_file(weights, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"label_dict": {"Bird": 0}}))


def build_model(family, directory):
    """Build a model with fixed weights. `directory` must be the working directory.

    The transformers and YOLO adapters hold plain torch layers here, because the fingerprints of
    those libraries' own layers change with their versions.
    """
    spec = ModelSpec(family, "v1", label_dict={"Nest": 0})
    match family:
        case "retinanet":
            write_retinanet(directory / family)
        case "classifier":
            write_classifier(directory / family)
        case "module":
            return deepscan.load_model(nn.Sequential(build_layer(), nn.ReLU()))
        case "module classifier":
            return load_classifier(nn.Sequential(build_layer(), nn.Flatten()))
        case "transformers":
            return TransformersModel(spec, build_layer(), {"size": 64})
        case "yolo detect" | "yolo segment":
            has_masks = family == "yolo segment"
            prototypes = build_layer() if has_masks else None
            head = HEAD_SPECS["Segment26" if has_masks else "Detect"]
            layers, branches = [build_layer()], [build_layer()]
            network = YoloNetwork(layers, [-1, [0]], branches, prototypes, head, has_masks)
            return YoloModel(spec, network, 32)
    return deepscan.load_model(family)


def compute_model_fingerprints(family, directory):
    model = build_model(family, directory)
    return compute_fingerprint(model)[:16], compute_fingerprint(model.get_fingerprint_state())[:16]


def compute_area_fingerprint():
    return compute_fingerprint(AreaOfInterest(shapely.box(0, 0, 30, 20), "EPSG:32617"))[:16]


def compute_sidecar_fingerprints(directory):
    """Predict with many non-default settings, and return the sidecar's three fingerprints."""
    write_classifier(directory / "classifier")
    settings = {"model": "crowns-v2", "crop_model": "classifier", "label_dict": {"Oak": 0}}
    settings |= {"patch_size": 64, "patch_overlap": 0.25, "gsd": 0.2, "image_gsd": 0.1}
    settings |= {"bands": [3, 2, 1], "value_scale": 200, "fill": 0, "join_tiles": False}
    settings |= {"score_thresh": 0.5, "nms_thresh": 0.4, "iou_threshold": 0.2, "point_distance": 3}
    image = np.full((3, 64, 200), 90, np.uint8)
    deepscan.predict_to_file(image, "out.csv", precision="float32", accelerator="cpu", **settings)
    sidecar = json.loads((directory / "out.csv.deepscan.json").read_text())
    return sidecar["model"]["digest"][:16], sidecar["recipe"][:16], sidecar["fingerprint"][:16]


def compute_training_fingerprint(directory):
    """Return the fingerprint of a job that uses the settings which are hashed only when set."""
    settings = {"model": "crowns-v2", "fill": 0, "rotate": 0.5, "closeups": 0.1, "degrade": 0.2}
    settings |= {"source_column": "site", "source_weights": {"A": 2}, "ignore_label": "Unknown"}
    labels = write_plots(directory, count=2)
    return plan_training(labels, TrainSettings.parse(settings), 1).fingerprint[:16]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A model's path is part of its fingerprint, so the tests use relative paths."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("family", MODEL_FINGERPRINTS)
def test_model_fingerprints_match_release(family, tmp_path):
    assert compute_model_fingerprints(family, tmp_path) == MODEL_FINGERPRINTS[family]


def test_area_fingerprint_matches_release():
    assert compute_area_fingerprint() == AREA_FINGERPRINT


def test_sidecar_fingerprints_match_release(tmp_path, monkeypatch):
    monkeypatch.setattr(deepscan, "__version__", "0.2.0", raising=False)
    assert compute_sidecar_fingerprints(tmp_path) == SIDECAR_FINGERPRINTS


def test_training_fingerprint_matches_release(tmp_path):
    assert compute_training_fingerprint(tmp_path) == TRAINING_FINGERPRINT


@pytest.mark.parametrize(
    "value", [ModelSpec("name"), CropConfig(), AreaOfInterest(shapely.Polygon(), None)]
)
def test_cache_key_covers_every_compared_field(value):
    for field in fields(value):
        changed = replace(value, **{field.name: "changed"})
        assert (compute_fingerprint(changed) != compute_fingerprint(value)) == field.compare, (
            field.name
        )


@pytest.mark.parametrize(
    "value", [GridAxis(8, 4, 2), WindowSpan(0, 0, 1), CropConfig, load_classifier]
)
def test_internal_value_without_cache_key_is_rejected(value):
    with pytest.raises(TypeError, match="has no cache key"):
        compute_fingerprint([{"nested": value}])


def test_internal_subclass_does_not_inherit_cache_key():
    subclass = type("Wider", (Conv,), {"__module__": Conv.__module__})
    with pytest.raises(TypeError, match="Wider has no cache key"):
        compute_fingerprint(nn.Sequential(subclass(3, 4)))


def test_user_module_may_hold_internal_values_without_cache_key():
    class Detector(nn.Module):
        def __init__(self, stride):
            super().__init__()
            self.axis = GridAxis(8, 4, stride)

    assert (
        compute_fingerprint(Detector(2))
        == compute_fingerprint(Detector(2))
        != compute_fingerprint(Detector(4))
    )
