"""Band order from satellite metadata, quality masks, and unusual band layouts and masks."""

import numpy as np
import pytest
import rasterio

import deepscan
from tests.detectors import BlobDetector
from tests.raster.test_bands import BLUE_FIRST, BOX, SCENE, write_band_stack
from tests.scenes import assert_boxes, write_raster


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(
    ("codes", "expected_bands"), [("B G R N", [3, 2, 1]), ("C B G Y R RE N N2", [5, 3, 2])]
)
def test_band_order_is_read_from_imd_file(tmp_path, dtype, codes, expected_bands):
    path = write_raster(tmp_path / "a.TIF", SCENE[[1] * len(codes.split())].astype(dtype))
    groups = [f"BEGIN_GROUP = BAND_{code}\nEND_GROUP = BAND_{code}\n" for code in codes.split()]
    (tmp_path / "a.IMD").write_text("".join(groups) + "END;\n")
    assert deepscan.inspect(path)["bands"][0] == expected_bands


@pytest.mark.parametrize(
    ("names", "expected_bands"),
    [
        ("B2 B3 B4", [3, 2, 1]),
        ("B4 B3 B2", [1, 2, 3]),
        ("SR_B2 SR_B3 SR_B4 SR_B5", [3, 2, 1]),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B6 SR_B7", [4, 3, 2]),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B7", [3, 2, 1]),
        ("T32TQM_B02_10m T32TQM_B03_10m T32TQM_B04_10m", [3, 2, 1]),
    ],
)
def test_band_order_is_read_from_satellite_band_codes(tmp_path, names, expected_bands):
    names = tuple(names.split())
    table = deepscan.inspect(
        write_band_stack(tmp_path / "a.tif", BLUE_FIRST[[0] * len(names)], names)
    )
    assert table[["bands", "bands_basis"]].values.tolist() == [[expected_bands, "tag"]]


@pytest.mark.parametrize(
    ("image", "settings", "expect_warning"),
    [
        (BLUE_FIRST[:3], {}, True),
        (BLUE_FIRST[:3], {"bands": [1, 2, 3]}, False),
        (BLUE_FIRST[[0, 0, 0]], {}, False),
        (np.float32(SCENE), {}, False),
    ],
)
def test_three_unnamed_deep_bands_warn(tmp_path, caplog, image, settings, expect_warning):
    deepscan.predict_tile(write_raster(tmp_path / "a.tif", image), model=BlobDetector(), **settings)
    assert ("bands=[3,2,1]" in caplog.text) == expect_warning


@pytest.mark.parametrize(
    ("file_name", "names"),
    [("flags.tif", ("clear", "snow", "shadow", "cloud")), ("a_udm2_clip.tif", None)],
)
def test_quality_mask_beside_imagery_is_skipped(tmp_path, caplog, file_name, names):
    write_raster(tmp_path / "a.tif", SCENE)
    write_band_stack(tmp_path / file_name, SCENE[[0] * 4], names, photometric="minisblack")
    assert_boxes(deepscan.predict_tile(tmp_path, model=BlobDetector()), [BOX])
    assert f"{file_name}: left out" in caplog.text


def test_vrt_with_bands_of_different_dtypes_is_read(tmp_path):
    write_raster(tmp_path / "a.tif", SCENE)
    bands = "".join(
        f'<VRTRasterBand dataType="{dtype}" band="{band}"><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">a.tif</SourceFilename><SourceBand>{band}</SourceBand>'
        "</SimpleSource></VRTRasterBand>"
        for band, dtype in enumerate(["Byte", "UInt16", "Float32"], 1)
    )
    path = tmp_path / "a.vrt"
    path.write_text(f'<VRTDataset rasterXSize="100" rasterYSize="100">{bands}</VRTDataset>')
    assert_boxes(deepscan.predict_tile(path, model=BlobDetector()), [BOX])


def test_nodata_values_tag_is_a_mask(tmp_path):
    path = write_raster(tmp_path / "a.tif", SCENE)
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(NODATA_VALUES="240 60 40")
    assert deepscan.predict_tile(path, model=BlobDetector()).empty


def test_mask_band_of_in_memory_dataset_is_applied(tmp_path):
    path = write_raster(tmp_path / "a.tif", SCENE, mask=SCENE[0] < 200)
    with rasterio.open(path, "r+") as dataset:
        assert deepscan.predict_tile(dataset, model=BlobDetector()).empty
