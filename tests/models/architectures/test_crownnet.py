"""The bundled models, and the decoding of their heatmap head."""

import socket
from dataclasses import replace
from importlib.resources import files

import pytest
import torch

import deepscan
from deepscan.models.architectures.crownnet import CrownNet, CrownNetModel
from deepscan.models.architectures.heatmap import decode_boxes
from deepscan.models.base import InferenceConfig, ModelSpec

CPU = torch.device("cpu")
BUNDLED_NAMES = ["crowns-v1", "crowns-v2"]


@pytest.fixture(scope="module", params=BUNDLED_NAMES)
def bundled_model(request):
    return deepscan.load_model(request.param)


@pytest.fixture(scope="module")
def images():
    coarse = torch.rand(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, (150, 170), mode="bicubic").clamp(0, 1)


def predict(model, images, precision="float32", score_thresh=0.001, nms_thresh=0.3):
    return model.prepare_for_inference(
        InferenceConfig(CPU, precision, score_thresh, nms_thresh, 400)
    )(images)


@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_bundled_model_is_small_documented_and_loads_offline(name, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    spec = deepscan.load_model(name).spec
    assert (spec.kind, spec.label_dict, spec.gsd) == ("boxes", {"Tree": 0}, 0.1)
    directory = files("deepscan") / "bundled" / name
    assert len((directory / "model.safetensors").read_bytes()) <= 10_000_000
    assert "NEON" in (directory / "README.md").read_text(encoding="utf-8")


def test_fused_network_matches_plain_network_and_keeps_weights(bundled_model, images):
    original_weights = {name: value.clone() for name, value in bundled_model.state_dict().items()}
    detections = predict(bundled_model, images[:1])[0]
    with torch.no_grad():
        output = bundled_model.network(images[:1])[0]
    row, column = (output[0] == output[0].max()).nonzero(as_tuple=True)
    box = decode_boxes(output[1:5, row, column].T, row, column)[0]
    best_index = detections["scores"].argmax()
    slope, intercept = bundled_model.options.calibration
    score = (output[0].max() * slope + intercept).sigmoid().item()
    assert detections["scores"][best_index] == pytest.approx(score, abs=1e-4)
    image_bounds = torch.tensor([170, 150, 170, 150])
    torch.testing.assert_close(
        detections["boxes"][best_index], box.clamp(min=0).minimum(image_bounds)
    )
    torch.testing.assert_close(bundled_model.state_dict(), original_weights, rtol=0, atol=0)


def test_output_is_independent_of_other_images_in_batch(bundled_model, images):
    for image, batch_output in zip(images, predict(bundled_model, images), strict=True):
        assert len(batch_output["scores"])
        torch.testing.assert_close(
            predict(bundled_model, image[None])[0], batch_output, atol=1e-3, rtol=0
        )


def test_reduced_precision_decodes_in_float32(bundled_model, images):
    reference, reduced = (
        predict(bundled_model, images[:1], name)[0] for name in ("float32", "bfloat16")
    )
    assert reduced["boxes"].dtype == reduced["scores"].dtype == torch.float32
    assert (reduced["boxes"] != reduced["boxes"].bfloat16()).float().mean() > 0.5
    assert reduced["scores"].max() == pytest.approx(reference["scores"].max().item(), abs=0.03)


def test_detection_count_is_unlimited_and_may_be_zero(bundled_model):
    noise = torch.rand(1, 3, 640, 640, generator=torch.Generator().manual_seed(0))
    assert len(predict(bundled_model, noise, score_thresh=0, nms_thresh=1)[0]["scores"]) > 400
    empty_outputs = predict(bundled_model, torch.zeros(2, 3, 5, 7), score_thresh=1)
    assert [output["boxes"].shape for output in empty_outputs] == [(0, 4)] * 2


def test_point_is_box_center_with_highest_scoring_class():
    weights = CrownNet(5, 3).state_dict()
    weights["head.conv.weight"].zero_()
    weights["head.conv.bias"].copy_(torch.tensor([3, -3, -3, -2, -3, 0, 0, 1]))
    spec = ModelSpec("test", kind="boxes", label_dict={"a": 0, "b": 1, "c": 2}, band_count=5)
    boxes, points = (
        predict(CrownNetModel(replace(spec, kind=kind), weights), torch.rand(1, 5, 4, 4))[0]
        for kind in ("boxes", "points")
    )
    short_distance, long_distance = (16 * torch.tensor([-3.0, -2]).exp()).tolist()
    assert boxes["boxes"].tolist() == [
        pytest.approx([2 - short_distance, 2 - short_distance, 4, 2 + short_distance])
    ]
    assert points["points"].tolist() == [
        pytest.approx([2 + (long_distance - short_distance) / 2, 2])
    ]
    assert points["labels"].tolist() == [2]


@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_bundled_model_reaches_f1_on_held_out_plots(shared, name):
    directory = shared / "data" / "plots" / "validation"
    detections = deepscan.predict_tile(directory, model=name)
    min_f1 = {"crowns-v1": 0.53, "crowns-v2": 0.67}[name]
    assert deepscan.evaluate(detections, directory / "annotations.csv").f1 > min_f1
