"""DeepForest's RetinaNet: the fused inference path, reduced precision and fitted windows."""

import gc
import re
import weakref

import numpy as np
import pandas as pd
import pytest
import torch

import deepscan
from deepscan.models.accelerate.onednn import has_onednn
from deepscan.models.accelerate.tensor_formats import supports_precision
from deepscan.models.base import ModelSpec
from deepscan.prediction.windows import plan_raster
from deepscan.raster.profile import RasterProfile
from deepscan.raster.sources import RasterSource
from deepscan.settings.prediction import PredictSettings
from tests import scenes
from tests.commands import start_python, wait_for_exit
from tests.scenes import BOX_COLUMNS, assert_boxes

IMAGE = scenes.draw_boxes(scenes.generate_boxes(0, 30, 400, 400), 400, 400)


def test_fused_network_matches_torchvision_boxes(stock_retinanet, deepforest_directory):
    stock_retinanet.detections_per_img = 1000
    (expected,) = stock_retinanet([torch.from_numpy(IMAGE) / 255])
    detections = deepscan.predict_tile(image=IMAGE, model=deepforest_directory, precision="float32")
    assert len(detections) > 10 and set(detections.label) == {"Livestock"}
    has_area = (expected["boxes"][:, 2:] > expected["boxes"][:, :2]).all(dim=1)
    assert_boxes(detections, expected["boxes"][has_area], tolerance=0.05)
    np.testing.assert_allclose(detections.score, expected["scores"][has_area], atol=1e-3)


def test_batch_of_small_tiles_matches_single_tiles(deepforest_directory):
    model = deepscan.load_model(deepforest_directory)
    tiles = [IMAGE[:, :90, :150], IMAGE[:, 200:290, :150]]
    settings = {"model": model, "precision": "float32", "score_thresh": 0.03}
    batched = deepscan.predict_tile(image=tiles, batch_size=2, **settings)
    single = deepscan.predict_tile(image=tiles[1], **settings)
    assert len(single) and single.xmax.max() <= 150
    assert_boxes(batched[batched.image_path == "image_1"], single[BOX_COLUMNS], tolerance=0.05)


def test_confident_detections_are_not_limited(stock_retinanet, tmp_path):
    weights = dict(stock_retinanet.state_dict())
    for name, bias in (
        ("classification_head.cls_logits", [2.0] * 9),
        ("regression_head.bbox_reg", [0, 0, -3.0, -3.0] * 9),
    ):
        weights[f"head.{name}.weight"] = torch.zeros_like(weights[f"head.{name}.weight"])
        weights[f"head.{name}.bias"] = torch.tensor(bias)
    torch.save(weights, tmp_path / "dots.pt")
    assert (
        len(deepscan.predict_tile(image=IMAGE[:, :96, :96], model=tmp_path / "dots.pt")) >= 24 * 24
    )


@pytest.mark.parametrize("name", ["BLAN_005_2019.tif", "SOAP_061.png"])
def test_boxes_match_deepforest(shared, name):
    table = pd.read_csv(shared / "models/deepforest-boxes.csv")
    expected = table.loc[table.image_path == name, BOX_COLUMNS].to_numpy()
    actual = deepscan.predict_tile(
        shared / "data/neon/test" / name,
        model=shared / "models/retinanet-neon",
        precision="float32",
    )
    distance = np.abs(expected[:, None] - actual[BOX_COLUMNS].to_numpy()).max(axis=2).min(axis=1)
    assert np.mean(distance <= 1) >= 0.99 and len(actual) == len(expected)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_reduced_precision_recalls_float32_detections(shared, precision):
    if not supports_precision(torch.device("cpu"), precision):
        pytest.skip(f"this CPU has no {precision}")
    image = shared / "data/neon/test/BLAN_005_2019.tif"
    settings = {"model": shared / "models/retinanet-neon", "accelerator": "cpu"}
    reference = deepscan.predict_tile(image, precision="float32", score_thresh=0.3, **settings)
    detections = deepscan.predict_tile(image, precision=precision, **settings)
    assert (
        len(reference) > 10
        and deepscan.evaluate(detections, reference, iou_threshold=0.5).recall >= 0.9
    )


def test_int8_is_independent_of_other_images(deepforest_directory):
    if not supports_precision(torch.device("cpu"), "int8"):
        pytest.skip("this CPU has no int8")
    tile, settings = IMAGE[:, :96, :96], {"model": deepforest_directory, "precision": "int8"}
    single = deepscan.predict_tile(tile, score_thresh=0.01, **settings)
    combined = deepscan.predict_tile([255 - tile, tile], score_thresh=0.01, **settings)
    columns = [*BOX_COLUMNS, "score"]
    assert len(single)
    np.testing.assert_allclose(
        combined.loc[combined.image_path == "image_1", columns], single[columns], 1e-5
    )


def test_prepared_network_is_cached_until_weights_change(monkeypatch):
    model, calls = deepscan.load_model("crowns-v1"), []
    prepare = type(model).prepare_for_inference
    monkeypatch.setattr(
        type(model), "prepare_for_inference", lambda *args: calls.append(1) or prepare(*args)
    )
    settings = {"model": model, "image_gsd": 0.1, "accelerator": "cpu"}
    first, second = (deepscan.predict_tile(IMAGE, **settings) for _ in range(2))
    assert len(calls) == 1 and first.equals(second)
    model.network.head.conv.bias.data[0] += 3
    assert len(deepscan.predict_tile(IMAGE, **settings)) > len(first)
    reference = weakref.ref(model)
    del model, settings
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("seed", range(40))
def test_fitted_windows_cover_raster_with_bounded_overlap(seed):
    rng = np.random.default_rng(seed)
    scale = rng.choice([1, 1, 0.6, 2.3, 5])
    width, height = (np.exp(rng.uniform(5, 8.5, 2)) * scale).astype(int).tolist()
    spec = ModelSpec("fitted", gsd=0.1, size_multiple=16, largest_patch=640)
    profile = RasterProfile(
        RasterSource("a.tif", "a.tif"), width, height, 3, "uint8", ("red", "green", "blue")
    )
    plan = plan_raster(profile, spec, PredictSettings(image_gsd=0.1 / scale), None, False)
    assert plan.scale == pytest.approx((scale, scale), rel=0.005) and max(plan.padded_size) <= 640
    for axis, length in ((plan.grid.x, width), (plan.grid.y, height)):
        starts = axis.compute_starts(np.arange(len(axis)))
        assert starts[-1] + axis.window_size > length - plan.decimation
        overlaps = (axis.window_size - np.diff(starts)) / scale
        assert (overlaps >= 18).all() and overlaps.sum() <= 36 * len(overlaps) + 18


def test_windows_are_fitted_only_without_patch_size(deepforest_directory):
    image = np.full((3, 480, 960), 90, np.uint8)

    def count_windows(**settings):
        return deepscan.inspect(image, image_gsd=0.1, **settings)["windows"][0]

    assert count_windows(model=deepforest_directory) == 2
    assert count_windows(model=deepforest_directory, patch_size=400) == 6


def test_coarse_anchors_keep_mean_drift_in_fitted_window(stock_retinanet, tmp_path):
    """The weights make only the coarsest levels detect, at every cell, with shrunken anchors."""
    weights = {name: value * 0 for name, value in stock_retinanet.state_dict().items()}
    weights["backbone.fpn.extra_blocks.p6.bias"] += 1
    for name, value in weights.items():
        if name.startswith("head.classification_head") and value.ndim == 4:
            value[0, 0, 1, 1] = 1
    weights["head.classification_head.cls_logits.weight"] *= 20
    weights["head.classification_head.cls_logits.bias"] -= 10
    weights["head.regression_head.bbox_reg.bias"] += torch.tensor([0, 0, -3.0, -3.0] * 9)
    torch.save(weights, tmp_path / "coarse.pt")
    detections = deepscan.predict_tile(
        np.full((3, 48, 496), 90, "u1"), model=tmp_path / "coarse.pt"
    )
    centers = np.unique(((detections.xmin + detections.xmax) / 2).round())
    assert centers[-10:].tolist() == list(range(32 * 6 - 9, 32 * 16 - 9, 32))


PREDICT_TWICE_SCRIPT = """
import sys, torch, deepscan
torch.set_num_threads(2)
model, images = deepscan.load_model(sys.argv[1]), torch.rand(3, 400, 1160).numpy()
# Two windows run in parallel on one thread each, and then the third on both threads.
settings = {"model": model, "accelerator": "cpu", "patch_size": 400}
deepscan.predict_tile(images, **settings)
with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
    deepscan.predict_tile(images, **settings)
"""


@pytest.mark.skipif(not has_onednn(), reason="needs an x86 processor")
def test_avx2_does_not_reorder_weights_for_each_window(deepforest_directory):
    avx2_environment = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    kernels, _ = wait_for_exit(
        start_python("-c", PREDICT_TWICE_SCRIPT, deepforest_directory, **avx2_environment)
    )
    assert ",convolution," in kernels and not re.findall(r",reorder,.*256x256x.*", kernels)
