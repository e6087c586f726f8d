import numpy as np
import pytest
import rasterio
import shapely
import torch
from torch import nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import deepscan
from tests import scenes
from tests.detectors import BlobDetector, BrightestBandSegmenter


def generate_noise(seed, width, height):
    return np.random.default_rng(seed).integers(1, 255, (3, height, width), np.uint8)


def predict_class_map(directory, image, model, options=None, **settings):
    path = scenes.write_raster(directory / "in.tif", image, **(options or {}))
    deepscan.predict_to_file(path, directory / "classes.tif", model=model, **settings)
    with rasterio.open(directory / "classes.tif") as result:
        return result.read(1)


@pytest.mark.parametrize("seed", range(6))
def test_per_pixel_model_equals_untiled_result(tmp_path, seed):
    rng = np.random.default_rng(seed)
    image = generate_noise(seed, *rng.integers(30, 700, 2))
    settings = {
        "patch_size": int(rng.integers(64, 300)),
        "patch_overlap": [0, 0.05, 0.3, 0.7][seed % 4],
    }
    assert np.array_equal(
        predict_class_map(tmp_path, image, BrightestBandSegmenter(), **settings),
        image.argmax(axis=0),
    )


@pytest.mark.parametrize("stride", [1, 4])
def test_convolutional_model_has_no_seams(tmp_path, stride):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, stride, 2), nn.ReLU(), nn.Conv2d(8, 4, 3, 1, 1, bias=False)
    )
    image = generate_noise(0, 1000, 900)
    scores = model(torch.from_numpy(image)[None] / 255)
    expected = (
        nn.functional.interpolate(scores, (900, 1000), mode="bilinear")[0].argmax(dim=0).numpy()
    )
    assert len(np.unique(expected)) > 1
    overlap = 0.05 if stride == 1 else 0.15
    assert (
        np.mean(predict_class_map(tmp_path, image, model, patch_overlap=overlap) == expected)
        >= 0.999
    )


def test_output_is_cog_on_input_grid_with_nodata_and_probabilities(tmp_path):
    image, mask = generate_noise(1, 900, 700), np.ones((700, 900), bool)
    mask[:, 450:] = mask[100:120, 100:130] = False
    names = {"Soil": 0, "Leaf": 1, "Water": 2}
    classes = predict_class_map(
        tmp_path,
        image,
        BrightestBandSegmenter(),
        {"mask": mask},
        probabilities=True,
        label_dict=names,
    )
    assert np.array_equal(classes, np.where(mask, image.argmax(axis=0), 255))
    with rasterio.open(tmp_path / "classes.tif") as result:
        assert (result.transform, result.crs, result.nodata) == (scenes.TRANSFORM, scenes.CRS, 255)
        assert result.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert result.tags()["CLASS_1"] == "Leaf"
    with rasterio.open(tmp_path / "classes.probabilities.tif") as result:
        assert result.descriptions == tuple(names)
        expected = (torch.from_numpy(image) / 255 * 4).softmax(dim=0).numpy()
        np.testing.assert_allclose(result.read(), np.where(mask, expected, np.nan), atol=1e-5)


def test_class_map_respects_gsd_and_aoi(tmp_path):
    image = np.full((3, 1500, 1500), 50, np.uint8)
    image[1, :, :700] = image[2, :, 700:] = 200
    area = shapely.box(400_060, 3_279_960, 400_080, 3_279_980)
    classes = predict_class_map(
        tmp_path, image, BrightestBandSegmenter(), gsd=0.2, patch_size=200, aoi=area
    )
    expected = np.full((1500, 1500), 255)
    expected[200:400, 600:700], expected[200:400, 700:800] = 1, 2
    assert np.array_equal(classes, expected)


def test_separate_rasters_get_one_class_map_each(tmp_path):
    for seed, name in enumerate("ab"):
        scenes.write_raster(tmp_path / f"{name}.tif", generate_noise(seed, 200, 100))
    summary = deepscan.predict_to_file(
        tmp_path, tmp_path / "map.tif", model=BrightestBandSegmenter()
    )
    assert [path.name for path in summary.outputs] == ["map.a.classes.tif", "map.b.classes.tif"]
    with rasterio.open(summary.outputs[1]) as result:
        assert np.array_equal(result.read(1), generate_noise(1, 200, 100).argmax(axis=0))
    assert deepscan.predict_to_file(
        tmp_path, tmp_path / "map.tif", model=BrightestBandSegmenter()
    ).already_done


def test_torchvision_segmenter_gets_normalized_input(tmp_path):
    torch.manual_seed(0)
    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    image = generate_noise(2, 128, 128)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    normalized = (torch.from_numpy(image)[None] / 255 - mean) / std
    for layer in model.modules():
        layer.momentum = 1.0  # One pass then gives batch norm this image's statistics.
    model(normalized.repeat(2, 1, 1, 1))
    expected = model.eval()(normalized)["out"][0].argmax(dim=0).numpy()
    classes = predict_class_map(tmp_path, image, model, patch_size=128, precision="float32")
    assert len(np.unique(expected)) > 1 and np.mean(classes == expected) > 0.999


def test_unsuitable_output_is_rejected(tmp_path, ortho):
    with pytest.raises(deepscan.DeepscanError, match=r"\.tif"):
        deepscan.predict_tile(ortho, model=BrightestBandSegmenter())
    with pytest.raises(deepscan.DeepscanError, match=r"\.gpkg"):
        deepscan.predict_to_file(ortho, tmp_path / "out.tif", model=BlobDetector())
    with pytest.raises(deepscan.DeepscanError, match="one of the inputs"):
        deepscan.predict_to_file(ortho, ortho, model=BrightestBandSegmenter(), overwrite=True)
