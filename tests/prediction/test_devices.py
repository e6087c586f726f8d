"""GPU execution and fallbacks: on a simulated GPU with injected faults, and on any real one."""

import json
from typing import NamedTuple

import numpy as np
import pytest
import rasterio
import torch
import torchvision
from scipy.optimize import linear_sum_assignment

import deepscan
from deepscan.cli import main
from deepscan.demo import draw_forest
from deepscan.errors import SettingsError
from deepscan.models.accelerate import onednn
from deepscan.models.devices import list_visible_gpus
from tests import scenes
from tests.fake_device import simulate_gpu
from tests.models.conftest import deepforest_directory, stock_retinanet  # noqa: F401

CPU_FLOAT32 = {"accelerator": "cpu", "precision": "float32"}
TRAIN_SETTINGS = {
    "max_steps": 3,
    "window_size": 64,
    "batch_size": 2,
    "workers": 0,
    "progress": False,
}


class Tolerance(NamedTuple):
    """The largest accepted difference from the CPU's float32 result."""

    pixels: float
    score: float


FLOAT32 = Tolerance(pixels=0.02, score=1e-4)
#: For float16, and for a real GPU's TF32, which has the same mantissa.
FLOAT16 = Tolerance(pixels=0.2, score=0.002)
#: For `precision=auto` on the CPU, which is bfloat16 on processors that support it.
BFLOAT16 = Tolerance(pixels=0.5, score=0.02)
#: The CPU rounds downsampled uint8 pixels to integers, and a GPU does not.
RESAMPLED = Tolerance(pixels=1.5, score=0.01)


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    path = tmp_path_factory.mktemp("forest") / "forest.tif"
    return path, draw_forest(path, side=320), deepscan.predict_tile(path, **CPU_FLOAT32)


@pytest.fixture(params=["fake cuda", "fake mps", "real"])
def gpu(request, monkeypatch, caplog):
    """Provide a GPU, and yield its tolerance for `precision=float32`."""
    if request.param == "real":
        if not list_visible_gpus():
            pytest.skip("needs a GPU")
        yield FLOAT16
    else:
        kind = request.param.removeprefix("fake ")
        with simulate_gpu(monkeypatch, kind) as device:
            yield FLOAT32
        assert len(device.convolution_inputs) > 9
        assert any(channels_last for _, channels_last in device.convolution_inputs[1:]) == (
            kind == "cuda"
        )
    assert not [r.message for r in caplog.get_records("call") if "doctor" in r.message]


def assert_rows_match(actual, expected, tolerance):
    """Assert that the rows pair one to one. Rows with nearly equal scores may be reordered."""
    assert len(actual) == len(expected) > 3
    actual_boxes, expected_boxes = (
        frame[scenes.BOX_COLUMNS].to_numpy() for frame in (actual, expected)
    )
    box_errors = np.abs(actual_boxes[:, None] - expected_boxes).max(axis=2)
    actual_rows, expected_rows = linear_sum_assignment(box_errors)
    actual, expected = actual.iloc[actual_rows], expected.iloc[expected_rows]
    assert box_errors[actual_rows, expected_rows].max() <= tolerance.pixels
    assert actual["score"].tolist() == pytest.approx(
        expected["score"].tolist(), abs=tolerance.score
    )
    assert actual["label"].tolist() == expected["label"].tolist()


@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize("model", ["crowns-v2", "crowns-v1"])
@pytest.mark.parametrize("gsd", [0.1, 0.12], ids=["native", "resampled"])
def test_gpu_detections_match_cpu(forest, gpu, gsd, model, precision):
    settings = {"model": model, "patch_size": 192, "gsd": gsd, "batch_size": 2}
    actual = deepscan.predict_tile(forest[0], precision=precision, **settings)
    expected = deepscan.predict_tile(forest[0], **settings, **CPU_FLOAT32)
    tolerance = gpu if precision == "float32" else FLOAT16
    assert_rows_match(actual, expected, tolerance if gsd == 0.1 else RESAMPLED)


def test_deepforest_model_and_classifier_on_gpu_match_cpu(forest, deepforest_directory, gpu):  # noqa: F811
    with rasterio.open(forest[0]) as file:
        image = file.read(window=((0, 80), (0, 80)))
    classifier = torchvision.models.resnet18(num_classes=2)
    classifier.pretrained_cfg = {"input_size": (3, 32, 32)}
    settings = {"model": deepforest_directory, "crop_model": classifier}
    actual = deepscan.predict_tile(image, precision="float32", **settings)
    expected = deepscan.predict_tile(image, **settings, **CPU_FLOAT32)
    assert_rows_match(actual, expected, gpu)
    assert actual["cropmodel_score"].mean() == pytest.approx(
        expected["cropmodel_score"].mean(), 0.02
    )


def test_gpu_class_map_matches_cpu(tmp_path, forest, gpu):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3, padding=1) for _ in range(3)))
    model.to(memory_format=torch.channels_last if torch.cuda.device_count() else None)
    maps = []
    for name, settings in (("gpu", {}), ("cpu", CPU_FLOAT32)):
        output = tmp_path / f"{name}.tif"
        deepscan.predict_to_file(
            forest[0], output, model=model, patch_size=96, batch_size=2, **settings
        )
        with rasterio.open(output) as file:
            maps.append(file.read())
    assert np.mean(maps[0] == maps[1]) > 0.999


@pytest.mark.parametrize("options", [{}, {"model": "crowns-v1"}])
def test_gpu_training_matches_cpu(tmp_path, forest, gpu, options):
    path, labels, _ = forest
    results = []
    for name, device_settings in (("gpu", {"precision": "float32"}), ("cpu", CPU_FLOAT32)):
        settings = TRAIN_SETTINGS | options | device_settings
        model = deepscan.train(labels, tmp_path / name, image=path, **settings)
        results.append(deepscan.predict_tile(path, model=model, score_thresh=0.3, **CPU_FLOAT32))
    assert_rows_match(*results, gpu)


class FixedDetector(torch.nn.Module):
    def __init__(self, boxes):
        super().__init__()
        self.boxes = torch.tensor(boxes).float()

    def forward(self, images):
        ones = torch.ones(len(self.boxes))
        return [{"boxes": self.boxes, "scores": ones, "labels": ones.long()} for _ in images]


def raise_no_kernel_image(x, result):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore")


def make_conditional_fault(condition, corrupt=lambda result: result.flip(1)):
    return lambda x, result: corrupt(result) if x.shape[1] > 3 and condition(x) else result


#: Each fault, a phrase of each warning that it causes, and whether the GPU stays in use.
FAULTS = {
    "unsupported card": (raise_no_kernel_image, ["no kernel image"], False),
    "NaN in float16": (
        make_conditional_fault(
            lambda x: x.dtype == torch.float16, lambda result: result * torch.nan
        ),
        ["Trying float32"],
        True,
    ),
    "zeros in float16": (
        make_conditional_fault(lambda x: x.dtype == torch.float16, torch.zeros_like),
        ["Trying float32"],
        True,
    ),
    "wrong in channels last": (
        make_conditional_fault(lambda x: not x.is_contiguous()),
        ["Trying float32", "slower memory layout"],
        True,
    ),
    "always wrong": (
        make_conditional_fault(lambda x: True),
        ["Trying float32", "slower memory layout", "with the CPU"],
        False,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faulty_gpu_falls_back_and_matches_cpu(monkeypatch, caplog, forest, name):
    fault, expected_messages, keeps_gpu = FAULTS[name]
    with simulate_gpu(monkeypatch, "cuda", fault) as device:
        tolerance = FLOAT32 if keeps_gpu else BFLOAT16
        assert_rows_match(deepscan.predict_tile(forest[0]), forest[2], tolerance)
        assert len(caplog.messages) == len(expected_messages)
        assert all(
            phrase in message
            for phrase, message in zip(expected_messages, caplog.messages, strict=True)
        )
        assert not keeps_gpu or device.convolution_inputs[-1][0] == torch.float32


@pytest.mark.parametrize(
    ("name", "precision"), [(None, "float16"), ("zeros in float16", "float32")]
)
def test_sidecar_records_precision_after_fallback(monkeypatch, tmp_path, forest, name, precision):
    fault = FAULTS[name][0] if name else None
    with simulate_gpu(monkeypatch, "cuda", fault):
        deepscan.predict_to_file(forest[0], tmp_path / "a.gpkg")
    record = json.loads((tmp_path / "a.gpkg.deepscan.json").read_bytes())
    assert record["settings"]["precision"] == precision


def test_wrong_gpu_output_is_detected_on_image_without_objects(monkeypatch, caplog):
    empty_image = np.random.default_rng(0).integers(100, 120, (3, 128, 128), np.uint8)
    suppress_logits = make_conditional_fault(
        lambda x: x.dtype == torch.float32, lambda result: result - 30
    )
    with simulate_gpu(monkeypatch, "mps"):
        assert deepscan.predict_tile(empty_image, image_gsd=0.1).empty and not caplog.text
    with simulate_gpu(monkeypatch, "mps", suppress_logits):
        deepscan.predict_tile(empty_image, image_gsd=0.1)
    assert "with the CPU" in caplog.text


@pytest.mark.parametrize("count", [1, 4])
def test_unusable_gpu_is_skipped_unless_requested(monkeypatch, forest, count):
    with simulate_gpu(monkeypatch, "cuda", raise_no_kernel_image, count):
        assert_rows_match(deepscan.predict_tile(forest[0]), forest[2], BFLOAT16)
        with pytest.raises(SettingsError, match=r"no kernel image.*accelerator=cpu"):
            deepscan.predict_tile(forest[0], accelerator="gpu")


def test_training_falls_back_to_contiguous_layout(monkeypatch, caplog, tmp_path, forest):
    path, labels, _ = forest
    with simulate_gpu(monkeypatch, "cuda", FAULTS["wrong in channels last"][0]) as device:
        deepscan.train(labels, tmp_path / "a", image=path, precision="float32", **TRAIN_SETTINGS)
    assert "slower memory layout" in caplog.text and "with the CPU" not in caplog.text
    assert not any(channels_last for _, channels_last in device.convolution_inputs[-40:])


@pytest.mark.parametrize("change", ["missing", "wrong"])
def test_missing_or_wrong_onednn_operator_falls_back_to_plain_layers(
    monkeypatch, caplog, forest, change
):
    if not onednn.has_onednn():
        pytest.skip("needs an x86 processor")
    original = torch.ops.mkldnn._convolution_pointwise
    replacement = None if change == "missing" else lambda *operands: original(*operands) * 2
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", replacement)
    onednn.supports_fused_conv.cache_clear()
    try:
        assert_rows_match(deepscan.predict_tile(forest[0], accelerator="cpu"), forest[2], BFLOAT16)
    finally:
        onednn.supports_fused_conv.cache_clear()
    assert "slower layers" in caplog.text


def test_doctor_validates_and_times_each_device(monkeypatch, capsys):
    with simulate_gpu(monkeypatch, "cuda"):
        assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert f"torch {torch.__version__}" in report and "GDAL" in report
    for device, precision in (("cpu", "float32"), ("cuda:0", "float16")):
        assert f"{precision}: right, " in report.partition(f"\n{device}")[2]


@pytest.mark.parametrize(
    ("build", "driver", "advice"),
    [
        (None, "13.0", "without CUDA"),
        ("13.0", "12.4", "Update the"),
        ("13.0", "13.0", "older CUDA"),
    ],
)
def test_doctor_reports_installation_advice(monkeypatch, capsys, build, driver, advice):
    report = f"CUDA Version : {driver}\n    Product Name : GeForce GTX 1080\n"
    monkeypatch.setattr("deepscan.diagnostics.query_nvidia_smi", lambda: report)
    monkeypatch.setattr(torch.version, "cuda", build)
    with simulate_gpu(monkeypatch, "cuda", raise_no_kernel_image, count=int(bool(build))):
        assert main(["doctor"]) == 0
    stdout = capsys.readouterr().out
    assert advice in stdout and "GTX 1080" in stdout and "pytorch.org" in stdout


def test_ambiguous_crops_are_reclassified_in_float32(monkeypatch, forest):
    torch.manual_seed(0)
    classifier = torchvision.models.resnet18(num_classes=2).requires_grad_(False)
    classifier.pretrained_cfg = {"input_size": (3, 32, 32)}
    classifier.fc.weight[1] = classifier.fc.weight[0] + 1e-5 * torch.randn(512)
    classifier.fc.bias.zero_()
    rows = [(x, y, x + 30, y + 30) for x in range(0, 280, 40) for y in range(0, 280, 40)]
    settings = {"model": FixedDetector(rows), "crop_model": classifier}
    with simulate_gpu(monkeypatch, "mps") as device:
        actual = deepscan.predict_tile(forest[0], **settings)
    assert any(dtype == torch.float16 for dtype, _ in device.convolution_inputs)
    expected = deepscan.predict_tile(forest[0], **settings, **CPU_FLOAT32)
    assert actual["cropmodel_score"].tolist() == pytest.approx(
        expected["cropmodel_score"], abs=3e-6
    )
