"""Running a caller's `torch.nn.Module`, and `transformers` detectors."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.models import detection

import deepscan
from deepscan.demo import draw_forest
from tests import scenes
from tests.detectors import BlobDetector, build_output
from tests.scenes import assert_boxes

IMAGE = scenes.draw_boxes(scenes.generate_boxes(0, 12, 128, 128, (8, 30)), 128, 128)
SMALL_MODEL_OPTIONS = {"weights_backbone": None, "num_classes": 2, "min_size": 128, "max_size": 128}


def calibrate_batch_norm(model):
    """Fit the batch norm statistics to `IMAGE`, so that activations stay in range."""
    for layer in model.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform([torch.from_numpy(IMAGE) / 255] * 2)[0].tensors)
    return model


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: detection.fcos_resnet50_fpn(score_thresh=0.01, **SMALL_MODEL_OPTIONS),
        lambda: detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            rpn_score_thresh=0, **SMALL_MODEL_OPTIONS
        ),
        lambda: detection.maskrcnn_resnet50_fpn(
            box_detections_per_img=5, rpn_post_nms_top_n_test=20, **SMALL_MODEL_OPTIONS
        ),
    ],
    ids=["fcos", "faster r-cnn", "mask r-cnn"],
)
def test_torchvision_detector_matches_plain_output_and_is_not_modified(build_model):
    torch.manual_seed(1)
    model = calibrate_batch_norm(build_model())
    original_repr = repr(model)
    original_weights = {key: value.clone() for key, value in model.state_dict().items()}
    detections = deepscan.predict_tile(
        image=IMAGE, model=model, patch_size=128, precision="float32"
    )
    deepscan.predict_tile(
        image=IMAGE, model=model, patch_size=128, score_thresh=0.2, nms_thresh=0.1
    )
    assert model.training and repr(model) == original_repr
    assert all(
        torch.equal(original_weights[k], v) and v.is_contiguous()
        for k, v in model.state_dict().items()
    )
    with torch.no_grad():
        (expected,) = model.eval()([torch.from_numpy(IMAGE) / 255])
    assert len(detections) > 0
    if "masks" in expected:
        areas = (expected["masks"] > 0.5).sum(dim=(1, 2, 3))
        np.testing.assert_allclose(detections.area, areas[areas > 0], atol=3)
    else:
        boxes = expected["boxes"]
        assert_boxes(detections, boxes[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)], tolerance=0.1)


def test_module_with_label_dict_and_uncopyable_attribute_runs():
    model = BlobDetector()
    model.label_dict, model.lock = {"Cow": 0}, threading.Lock()
    assert set(deepscan.predict_tile(image=IMAGE, model=model).label) == {"Cow"}
    assert set(deepscan.predict_tile(image=IMAGE, model=model, label_dict={0: "Ox"}).label) == {
        "Ox"
    }


def test_thresholds_apply_to_any_module():
    class ThreeBoxDetector(nn.Module):
        def forward(self, images):
            boxes = torch.tensor([[0.0, 0, 50, 50], [5, 5, 50, 50], [80, 80, 99, 99]])
            return [build_output("boxes", boxes, [0.9, 0.8, 0.3]) for _ in images]

    def predict_scores(**settings):
        return list(deepscan.predict_tile(image=IMAGE, model=ThreeBoxDetector(), **settings).score)

    assert predict_scores() == [0.9, 0.8, 0.3]
    assert predict_scores(score_thresh=0.8) == [0.9, 0.8]
    assert predict_scores(nms_thresh=0.5) == [0.9, 0.3]


def test_float16_overflow_falls_back_to_float32(caplog):
    class OverflowingDetector(BlobDetector):
        def forward(self, images):
            large_value = torch.ones(1, 4) @ torch.full((4, 1), 30_000.0)
            return [{**detections, "extra": large_value} for detections in super().forward(images)]

    assert (
        len(deepscan.predict_tile(image=IMAGE, model=OverflowingDetector(), precision="float16"))
        > 0
    )
    assert "going on in float32" in caplog.text


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "returned a NoneType"),
        ([{"boxes": torch.zeros(1, 4)}], "needs scores, labels"),
        ([build_output("boxes", torch.zeros(1, 5))], "N x 4"),
    ],
)
def test_invalid_output_raises_specific_error(returned, message):
    class ConstantOutput(nn.Module):
        def forward(self, images):
            return returned

    with pytest.raises(deepscan.DeepscanError, match=message):
        deepscan.predict_tile(image=IMAGE, model=ConstantOutput())


def test_transformers_detector_matches_its_processor(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        model = deepscan.load_model("facebook/detr-resnet-50")
    except deepscan.DeepscanError as error:
        if "hub did not supply" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")
    draw_forest(tmp_path / "forest.tif", side=400)
    image = np.array(Image.open(tmp_path / "forest.tif")).transpose(2, 0, 1)
    detections = deepscan.predict_tile(image=image, model=model, score_thresh=0.05)
    inputs = model.processor(images=image.transpose(1, 2, 0), return_tensors="pt")
    with torch.no_grad():
        (expected,) = model.processor.post_process_object_detection(
            model.network(**inputs), 0.05, [(400, 400)]
        )
    assert isinstance(model.network, transformers.DetrForObjectDetection) and len(detections) > 0
    best_index, expected_index = detections.score.idxmax(), expected["scores"].argmax()
    assert_boxes(
        detections.loc[[best_index]], expected["boxes"][expected_index].clamp(0, 400), tolerance=2
    )
    assert (
        detections.label[best_index]
        == model.network.config.id2label[int(expected["labels"][expected_index])]
    )
