"""Ultralytics `.pt` checkpoints and `YOLO` objects, compared with Ultralytics' own predictions."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import deepscan
from deepscan.errors import DeepscanError, ModelError
from tests.fake_device import simulate_gpu
from tests.models.adapters.yolo.helpers import (
    IMAGE,
    IMAGE_SIZE,
    YOLO,
    assert_matches_ultralytics,
    build_yolo,
    create_checkpoint,
    initialize_for_detections,
    save_checkpoint,
)


@pytest.fixture
def checkpoint_path(tmp_path):
    return create_checkpoint("Detect", tmp_path)


@pytest.mark.parametrize("head", ["Detect", "v10Detect", "OBB", "OBB26", "Segment", "Segment26"])
def test_each_head_matches_ultralytics(head, tmp_path):
    path = create_checkpoint(head, tmp_path)
    assert_matches_ultralytics(path, YOLO(path))
    assert_matches_ultralytics(path, YOLO(path), settings={"nms_thresh": 0.2}, iou=0.2)


def test_full_yolo26_network_matches_ultralytics(tmp_path):
    torch.manual_seed(0)
    path = save_checkpoint(initialize_for_detections(YOLO("yolo26n.yaml")), tmp_path / "best.pt")
    settings = {"score_thresh": 0.5}
    assert_matches_ultralytics(path, YOLO(path), settings=settings, conf=0.5, max_det=1000)


@pytest.mark.parametrize("head", ["Detect", "OBB26", "Segment26"])
def test_fused_one_to_one_network_skips_nms(head, tmp_path):
    yolo = initialize_for_detections(build_yolo(head, tmp_path, one_to_one=True))
    yolo.model.end2end = True
    yolo.fuse()
    path = save_checkpoint(yolo, tmp_path / "fused.pt")
    assert deepscan.load_model(path).spec.nms_thresh is None
    assert_matches_ultralytics(path, YOLO(path), nms=False)


@pytest.mark.parametrize(("head", "device_type"), [("OBB", "mps"), ("Segment", "cuda")])
def test_float16_on_gpu_matches_cpu(head, device_type, tmp_path, monkeypatch, caplog):
    path = create_checkpoint(head, tmp_path)
    expected = deepscan.predict_tile(image=IMAGE, model=path, precision="float32")
    with simulate_gpu(monkeypatch, device_type) as gpu:
        actual = deepscan.predict_tile(image=IMAGE, model=path)
    assert gpu.convolution_inputs[-1][0] == torch.float16
    assert "doctor" not in caplog.text
    assert deepscan.evaluate(actual, expected, iou_threshold=0.8).f1 > 0.9


def test_letterbox_matches_ultralytics(checkpoint_path):
    assert_matches_ultralytics(checkpoint_path, YOLO(checkpoint_path), IMAGE[:, :71])
    # Ultralytics rounds resized pixels to uint8. Multiples of 16 upsample by 2 without rounding.
    half_size_image = IMAGE[:, ::2, :-14:2] // 16 * 16
    settings = {"patch_size": IMAGE_SIZE // 2}
    assert_matches_ultralytics(
        checkpoint_path, YOLO(checkpoint_path), half_size_image, settings=settings
    )


def test_yolo_object_runs_without_being_modified(checkpoint_path):
    yolo = YOLO(checkpoint_path)
    original_state = repr(yolo), yolo.training
    for model in (yolo, yolo.model):
        spec = deepscan.load_model(model).spec
        assert (spec.patch_size, spec.label_dict) == (IMAGE_SIZE, {"Nest": 0, "Égret": 1})
        deepscan.predict_tile(image=IMAGE, model=model)
    assert (repr(yolo), yolo.training) == original_state
    assert_matches_ultralytics(yolo, YOLO(checkpoint_path))


def test_training_checkpoint_uses_ema_weights(checkpoint_path, tmp_path):
    yolo = YOLO(checkpoint_path)
    untrained = build_yolo("Detect", tmp_path).model
    path = save_checkpoint(
        yolo, tmp_path / "last.pt", ema=yolo.model, model=untrained, fitness=np.float64(0.3)
    )
    assert_matches_ultralytics(path, YOLO(checkpoint_path))


def test_detections_per_window_are_unlimited(checkpoint_path):
    image = np.tile(IMAGE, (1, 3, 3))
    yolo = YOLO(checkpoint_path)
    yolo.overrides["imgsz"] = 3 * IMAGE_SIZE
    detections = deepscan.predict_tile(image=image, model=yolo, score_thresh=0.05, nms_thresh=1)
    assert len(detections) > 1000


def test_five_bands_and_duplicate_class_names_are_supported(tmp_path):
    yolo = initialize_for_detections(build_yolo("Detect", tmp_path, band_count=5))
    yolo.model.names = ["bird", "bird"]
    image = np.concatenate([IMAGE, IMAGE[:2]])
    model = deepscan.load_model(save_checkpoint(yolo, tmp_path / "best.pt"))
    detections = deepscan.predict_tile(image=image, model=model)
    assert model.spec.band_count == 5
    assert set(detections.label) == {"bird (0)", "bird (1)"}


def test_four_band_model_warns_unless_bands_is_set(tmp_path, caplog):
    yolo = build_yolo("Detect", tmp_path, band_count=4)
    image = np.concatenate([IMAGE, IMAGE[:1]])
    for bands in (None, [3, 2, 1, 4]):
        deepscan.predict_tile(image=image, model=yolo, bands=bands)
        assert caplog.text.count("bands=[3,2,1,4]") == 1


def test_unsupported_task_is_named_in_error(tmp_path):
    for yolo, model_type in [
        (build_yolo("Pose", tmp_path), "pose"),
        (YOLO("yolov8n-cls.yaml"), "classification"),
    ]:
        for model in (yolo, save_checkpoint(yolo, tmp_path / "best.pt")):
            with pytest.raises(ModelError, match=f"Ultralytics {model_type} model.*wrap it"):
                deepscan.load_model(model)


class CreatesFileOnUnpickle:
    def __reduce__(self):
        return shutil.copy, ("best.pt", "executed")


class CustomLayer(torch.nn.Identity):
    pass


def test_loading_checkpoint_executes_no_code(checkpoint_path, monkeypatch):
    monkeypatch.chdir(checkpoint_path.parent)
    yolo = YOLO(checkpoint_path)
    yolo.model.model[0].extra = yolo.model.model[2].extra = CreatesFileOnUnpickle()
    yolo.model.yaml["activation"] = "open('executed', 'w')"
    path = save_checkpoint(yolo, Path("untrusted.pt"), note=CreatesFileOnUnpickle())
    assert_matches_ultralytics(path, YOLO(checkpoint_path))
    assert not Path("executed").exists()


def test_custom_layer_runs_in_object_but_is_rejected_in_checkpoint(checkpoint_path):
    yolo = YOLO(checkpoint_path)
    yolo.model.model[0].act = CustomLayer()
    assert_matches_ultralytics(yolo, yolo)
    with pytest.raises(ModelError, match=r"CustomLayer.*export the model to ONNX"):
        deepscan.load_model(save_checkpoint(yolo, checkpoint_path))


def test_misused_yolo_object_raises_without_starting_training(checkpoint_path, monkeypatch):
    monkeypatch.setattr(YOLO, "train", lambda *_, **__: pytest.fail("YOLO.train was called"))
    yolo = YOLO(checkpoint_path)
    for settings, message in [
        ({"model": torch.nn.Sequential(yolo)}, "Store its .model"),
        ({"crop_model": torch.nn.Sequential(yolo)}, "Store its .model"),
        ({"crop_model": yolo}, "not a crop classifier"),
        ({"model": yolo, "weights": checkpoint_path}, "Pass that file as model"),
    ]:
        with pytest.raises(ModelError, match=message):
            deepscan.predict_tile(image=IMAGE, **settings)


def test_missing_ultralytics_error_names_extra(checkpoint_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(DeepscanError, match=r'pip install "\.\[ultralytics\]"'):
        deepscan.load_model(checkpoint_path)
