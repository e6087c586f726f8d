"""Ultralytics ONNX exports, compared with Ultralytics' own predictions."""

import sys

import numpy as np
import pytest

import deepscan
from deepscan.errors import DeepscanError, ModelError
from tests import scenes
from tests.fake_device import simulate_gpu
from tests.models.adapters.yolo.helpers import (
    IMAGE,
    IMAGE_SIZE,
    YOLO,
    assert_matches_ultralytics,
    create_checkpoint,
)

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def export_onnx(head, directory, **options):
    """Write best.pt and best.onnx to `directory`, and return the path of the latter."""
    checkpoint_path = create_checkpoint(head, directory, one_to_one=options.get("nms") is False)
    return YOLO(checkpoint_path).export(format="onnx", simplify=False, **options)


@pytest.fixture(scope="module")
def onnx_path(tmp_path_factory):
    return export_onnx("Detect", tmp_path_factory.mktemp("onnx"))


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("Detect", {"dynamic": True}),
        ("Detect", {"batch": 3}),
        ("Detect", {"quantize": 16}),
        ("Detect", {"nms": True}),
        ("Detect", {"nms": False, "dynamic": True}),
        ("OBB", {}),
        ("OBB26", {"nms": False}),
        ("Segment", {"dynamic": True}),
        ("Segment", {"nms": True}),
    ],
    ids=str,
)
def test_export_matches_ultralytics(head, options, tmp_path):
    path = export_onnx(head, tmp_path, **options)
    reference_path = tmp_path / "best.pt" if "batch" in options else path
    assert_matches_ultralytics(path, YOLO(reference_path))


def test_small_image_and_rectangular_input_match_ultralytics(onnx_path, tmp_path):
    assert_matches_ultralytics(YOLO(onnx_path), YOLO(onnx_path), IMAGE[:, :71])
    input_size = [IMAGE_SIZE, IMAGE_SIZE + 64]
    path = export_onnx("Detect", tmp_path, imgsz=input_size)
    assert_matches_ultralytics(path, YOLO(path), imgsz=input_size)


def test_float16_inputs_and_outputs_match_float32(onnx_path, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    float16_path = tmp_path / "half.onnx"
    onnx.save(convert_float_to_float16(onnx.load(onnx_path)), float16_path)  # As exported on a GPU.
    actual = deepscan.predict_tile(image=IMAGE, model=float16_path).nlargest(4, "score")
    expected = deepscan.predict_tile(image=IMAGE, model=onnx_path).nlargest(4, "score")
    scenes.assert_boxes(actual, expected[scenes.BOX_COLUMNS], tolerance=0.3)


def test_embedded_nms_covers_every_image_and_warns_of_its_limits(tmp_path, caplog):
    path = export_onnx("Detect", tmp_path, nms=True, dynamic=True, batch=2, max_det=5)
    images = [IMAGE] * 5
    detections = deepscan.predict_tile(image=images, model=path, batch_size=5, score_thresh=0.1)
    assert detections.groupby("image_path").size().tolist() == [5] * 5
    assert caplog.text.count("higher max_det") == caplog.text.count("without nms") == 1


def test_unsupported_gpu_falls_back_to_cpu_with_one_warning(onnx_path, monkeypatch, caplog):
    expected = deepscan.predict_tile(image=IMAGE, model=onnx_path, accelerator="cpu")
    with simulate_gpu(monkeypatch, "mps"):
        actual = deepscan.predict_tile(image=IMAGE, model=onnx_path)
    scenes.assert_boxes(actual, expected[scenes.BOX_COLUMNS], tolerance=0.01)
    assert caplog.text.count("runs on the CPU") == 1
    assert "doctor" not in caplog.text


def test_export_requires_onnxruntime_but_not_ultralytics(onnx_path, monkeypatch):
    for name in list(sys.modules):
        if name.split(".")[0] in ("ultralytics", "onnx"):
            monkeypatch.setitem(sys.modules, name, None)
    assert set(deepscan.predict_tile(image=IMAGE, model=onnx_path).label) == {"Nest", "Égret"}
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(DeepscanError, match=r'pip install "\.\[onnxruntime\]"'):
        deepscan.load_model(onnx_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task": "pose"}, "Ultralytics pose model"),
        ({"head": "RTDETRDecoder"}, "Ultralytics RT-DETR model"),
        ({"task": None}, "not exported by the ultralytics package.*wrap it"),
        ({"names": "open('executed', 'w')"}, "metadata.*damaged"),
        ({"names": "{0: 'Nest'}"}, "do not fit the task detect with 1 classes"),
    ],
)
def test_invalid_metadata_is_rejected(onnx_path, tmp_path, overrides, message):
    graph = onnx.load(onnx_path)
    metadata = {entry.key: entry.value for entry in graph.metadata_props} | overrides
    onnx.helper.set_model_props(graph, {key: value for key, value in metadata.items() if value})
    onnx.save(graph, tmp_path / "invalid.onnx")
    with pytest.raises(ModelError, match=message):
        deepscan.load_model(tmp_path / "invalid.onnx")


def test_truncated_file_is_rejected(onnx_path, tmp_path):
    np.fromfile(onnx_path, np.uint8)[:5000].tofile(tmp_path / "truncated.onnx")
    with pytest.raises(ModelError, match=r"cannot open .*truncated\.onnx"):
        deepscan.load_model(tmp_path / "truncated.onnx")


def test_precision_other_than_float32_is_rejected(onnx_path):
    with pytest.raises(DeepscanError, match="Leave precision unset"):
        deepscan.predict_tile(image=IMAGE, model=onnx_path, precision="bfloat16")
