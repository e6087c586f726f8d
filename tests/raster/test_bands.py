"""Identification and selection of the red, green and blue bands."""

import shutil
import subprocess

import numpy as np
import pytest
import rasterio

import deepscan
from tests.detectors import BlobDetector
from tests.scenes import assert_boxes, draw_boxes, write_raster

BOX = (10, 20, 30, 40)
SCENE = draw_boxes([BOX], 100, 100)
BLUE_FIRST = SCENE[[2, 1, 0, 1, 1]].astype("uint16") * 16


def write_band_stack(path, image=BLUE_FIRST, names=None, tags=(), domain=None, **options):
    with rasterio.open(write_raster(path, image, **options), "r+") as dataset:
        dataset.descriptions = names or dataset.descriptions
        for band, band_tags in enumerate(tags, 1):
            dataset.update_tags(band, domain, **band_tags)
    return path


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": ("Blue", "Green", "Red", "Red edge", "NIR")},
        {"names": ("b", "g", "r", "re", "nir")},
        {"names": ("B2_blue", "B3_green", "B4_red", "B5_RedEdge1", "B8_NearInfraRed")},
        {"names": ("475 nm", "560 nm", "668 nm", "717 nm", "842 nm")},
        {"tags": [{"BandName": name} for name in ("Blue", "Green", "Red", "Red edge", "NIR")]},
        {"tags": [{"wavelength": wavelength} for wavelength in (480, 545, 655, 690, 850)]},
        {
            "tags": [{"CENTRAL_WAVELENGTH_UM": um} for um in (0.48, 0.56, 0.66, 0.72, 0.85)],
            "domain": "IMAGERY",
        },
        {"names": ("B2", "B3", "B4", "B5", "B8")},
        {"image": BLUE_FIRST[:3], "names": ("B02", "B03", "B04")},
        {"colors": ["blue", "green", "red", "undefined", "undefined"]},
        {"image": SCENE[::-1], "names": ("Blue", "Green", "Red")},
    ],
)
def test_rgb_bands_are_selected_from_metadata(tmp_path, metadata):
    path = write_band_stack(tmp_path / "a.tif", **metadata)
    assert deepscan.inspect(path)[["bands", "bands_basis"]].values.tolist() == [[[3, 2, 1], "tag"]]
    assert_boxes(deepscan.predict_tile(path, model=BlobDetector()), [BOX])


@pytest.mark.parametrize(
    ("metadata", "message", "suggested_bands"),
    [
        ({}, "5 bands and does not say", [3, 2, 1]),
        ({"image": BLUE_FIRST[:4]}, "4 bands and does not say", [3, 2, 1]),
        (
            {"image": BLUE_FIRST[1:], "names": ("Green", "Red", "Red Edge", "NIR")},
            "no blue",
            [2, 1, 1],
        ),
        ({"image": SCENE[[1, 0, 1]], "names": ("NIR", "Red", "Green")}, "no blue", [2, 3, 3]),
    ],
)
def test_ambiguous_bands_raise_and_suggested_bands_work(
    tmp_path, metadata, message, suggested_bands
):
    path = write_band_stack(tmp_path / "a.tif", **metadata)
    formatted_bands = str(suggested_bands).replace(" ", "")
    with pytest.raises(deepscan.DeepscanError, match=message) as exc_info:
        deepscan.predict_tile(path, model=BlobDetector())
    assert f"bands={formatted_bands}" in str(exc_info.value) and "deepscan inspect" in str(
        exc_info.value
    )
    assert_boxes(deepscan.predict_tile(path, model=BlobDetector(), bands=suggested_bands), [BOX])


def test_directory_scan_skips_dsm_and_hillshade_with_warning(tmp_path, caplog):
    ortho = write_raster(tmp_path / "ortho.tif", SCENE)
    dsm = write_raster(tmp_path / "dsm.tif", SCENE[:1] / np.float32(7))
    write_raster(tmp_path / "hillshade.tif", SCENE[:1])
    write_raster(tmp_path / "old.png", SCENE[:1], None, None, driver="PNG")
    detections = deepscan.predict_tile(tmp_path, model=BlobDetector())
    assert detections.attrs["images"] == [str(tmp_path / "old.png"), ortho]
    assert "dsm.tif and 1 more: left out" in caplog.text
    assert len(deepscan.predict_tile(dsm, model=BlobDetector())) == 1
    assert "may be heights" in caplog.text


@pytest.mark.parametrize(
    ("names", "expect_warning"), [("Blau Grün Rot", True), ("b1 b2 b3", False)]
)
def test_unrecognized_band_names_warn_unless_they_are_defaults(
    tmp_path, caplog, names, expect_warning
):
    path = write_band_stack(tmp_path / "a.tif", BLUE_FIRST[:3], tuple(names.split()))
    deepscan.predict_tile(path, model=BlobDetector())
    assert ("set bands" in caplog.text) == expect_warning


@pytest.mark.skipif(not shutil.which("gdalbuildvrt"), reason="needs gdal-bin")
@pytest.mark.parametrize("separate", [False, True])
def test_vrt_inherits_band_names_from_its_sources(tmp_path, separate):
    names = ("blue", "green", "red edge", "red")
    image = BLUE_FIRST[[0, 1, 1, 2]]
    if separate:
        files = [
            write_raster(tmp_path / f"green_lake_{name}.tif", image[[index]])
            for index, name in enumerate(names)
        ]
    else:
        files = [write_band_stack(tmp_path / "a.tif", image, names)]
    vrt = tmp_path / "a.vrt"
    flags = ["-separate"] if separate else []
    command = ["gdalbuildvrt", *flags, vrt, *files]
    subprocess.run(command, check=True, capture_output=True)
    assert deepscan.inspect(vrt)["bands"][0] == [4, 2, 1]
