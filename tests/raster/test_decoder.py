"""Decoding of band layouts, dtypes, file formats, in-memory images and nodata masks."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.io import MemoryFile
from rasterio.vrt import WarpedVRT

import deepscan
from tests.detectors import BatchRecorder, BlobDetector, GridDetector
from tests.scenes import (
    BOX_COLUMNS,
    CRS,
    SQUARES,
    TRANSFORM,
    assert_boxes,
    draw_boxes,
    write_raster,
)

SCENE = draw_boxes(SQUARES)
OPAQUE = np.full((1, 1200, 1200), 255, np.uint8)
#: A near-infrared band that is 0 on the squares, as it can be over water.
INFRARED = np.where(SCENE[:1] > 200, 0, SCENE[:1] * 5)
RGBA = ["red", "green", "blue", "alpha"]


def predict(source, model=None, **settings):
    return deepscan.predict_tile(source, model=model or BlobDetector(), **settings)


@pytest.mark.parametrize(
    ("image", "colors"),
    [
        (np.vstack([SCENE, OPAQUE]), RGBA),
        (np.vstack([SCENE, INFRARED]), [*RGBA[:3], "undefined"]),
        (np.vstack([SCENE, INFRARED]), RGBA),
        (SCENE[::-1], ["blue", "green", "red"]),
        (SCENE[:1], ["gray"]),
    ],
    ids=["rgba", "nir", "nir tagged as alpha", "bgr", "grey"],
)
def test_band_layout_is_decoded_as_rgb(tmp_path, image, colors):
    assert_boxes(predict(write_raster(tmp_path / "a.tif", image, colors=colors)), SQUARES)


def test_alpha_band_masks_pixels(tmp_path):
    alpha = OPAQUE.copy()
    alpha[:, 700:850, 700:850] = 0
    path = write_raster(tmp_path / "a.tif", np.vstack([SCENE, alpha]), colors=RGBA)
    assert_boxes(predict(path), SQUARES[:2] + SQUARES[3:])


def test_bands_setting_selects_model_input(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.vstack([draw_boxes(), draw_boxes(), SCENE[:1]]))
    assert_boxes(predict(path, BlobDetector(band=3), bands=[1, 2, 3, 7]), SQUARES)
    with pytest.raises(deepscan.DeepscanError, match=r"7 bands.*bands=\["):
        predict(path)
    with pytest.raises(deepscan.DeepscanError, match=r"7 band.*\[1, 2, 8\]"):
        predict(path, bands=[1, 2, 8])


def test_palette_is_expanded_to_rgb(tmp_path):
    Image.fromarray(SCENE.transpose(1, 2, 0)).quantize(16, Image.Quantize.FASTOCTREE).save(
        tmp_path / "a.png"
    )
    assert_boxes(predict(tmp_path / "a.png"), SQUARES)


def add_hole(image, value):
    image = image.copy()
    image[:, 500:600, 200:300] = value
    return image


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (SCENE.astype("uint16") * 16, {}),
        (SCENE.astype("uint16") * 4, {"nbits": 12}),
        (add_hole(SCENE.astype("uint16") * 16, 65535), {"nodata": 65535}),
        (add_hole(SCENE.astype("int16") * 16, -9999), {"nodata": -9999}),
        (add_hole(SCENE.astype("float32"), -3.4e38), {"nodata": -3.4e38}),
        (add_hole(SCENE.astype("float32") / 255, np.nan), {}),
    ],
)
def test_wide_dtype_is_scaled(tmp_path, image, options):
    assert_boxes(predict(write_raster(tmp_path / "a.tif", image, **options)), SQUARES)


def test_value_scale_overrides_white_point(tmp_path):
    assert predict(write_raster(tmp_path / "a.tif", SCENE.astype("uint16")), value_scale=1000).empty


def test_white_point_is_estimated_from_narrow_strip_of_imagery(tmp_path):
    image = np.zeros((3, 2500, 2500), "float32")
    image[:, 400:600] = draw_boxes([(100, 50, 2400, 150)], 2500, 200)
    assert_boxes(
        predict(write_raster(tmp_path / "a.tif", image, tiled=True)), [(100, 450, 2400, 550)]
    )


@pytest.mark.parametrize(
    ("driver", "options"),
    [("COG", {}), ("VRT", {}), ("PNG", {}), ("JPEG", {"quality": 95}), ("JP2OpenJPEG", {})],
)
def test_file_format_is_decoded_with_its_crs(tmp_path, ortho, driver, options):
    rasterio.shutil.copy(ortho, tmp_path / "copy", driver=driver, **options)
    detections = predict(tmp_path / "copy", dataloader_strategy="window")
    assert_boxes(detections, SQUARES)
    assert detections.crs == CRS


def test_in_memory_images_are_decoded(ortho):
    hwc = SCENE.transpose(1, 2, 0)
    for image in (
        SCENE,
        hwc,
        hwc / 255,
        hwc[..., 0],
        Image.fromarray(hwc),
        np.ma.masked_less(SCENE, 11),
    ):
        assert_boxes(deepscan.predict_tile(image=image, model=BlobDetector()), SQUARES)
    with (
        rasterio.open(ortho) as on_disk,
        WarpedVRT(on_disk) as warped,
        MemoryFile() as file,
        file.open(**on_disk.profile) as in_memory,
    ):
        in_memory.write(SCENE)
        for dataset in (on_disk, warped, in_memory):
            detections = predict(dataset)
            assert_boxes(detections, SQUARES)
            assert detections.total_bounds[0] == pytest.approx(TRANSFORM.c + 1)


@pytest.mark.parametrize(
    "nodata_kind", ["nodata", "alpha", "mask", "black", "white", "white nodata", "nan"]
)
def test_all_nodata_windows_are_skipped(tmp_path, nodata_kind):
    image, is_imagery = SCENE.copy(), np.ones((1200, 1200), bool)
    is_imagery[:, 600:] = False
    options = {
        "nodata": {"nodata": 77},
        "white nodata": {"nodata": 255},
        "mask": {"mask": is_imagery},
    }
    if nodata_kind == "alpha":
        image = np.vstack([image, OPAQUE * is_imagery])
    elif nodata_kind == "nan":
        image = np.where(is_imagery, image, np.nan).astype("float32")
    elif nodata_kind != "mask":
        image[:, ~is_imagery] = {"nodata": 77, "black": 0}.get(nodata_kind, 255)
    model = BatchRecorder()
    detections = predict(
        write_raster(tmp_path / "a.tif", image, **options.get(nodata_kind, {})), model
    )
    assert_boxes(detections, [box for box in SQUARES if box[2] < 600])
    assert model.window_count == 8


@pytest.mark.parametrize("value", [0, 255])
def test_detections_entirely_inside_collar_are_dropped(tmp_path, value):
    y, x = np.mgrid[:1200, :1200]
    is_collar = x + y < 900
    all_boxes = predict(write_raster(tmp_path / "a.tif", draw_boxes()), GridDetector())[
        BOX_COLUMNS
    ].to_numpy(int)
    detections = predict(
        write_raster(tmp_path / "b.tif", np.where(is_collar, np.uint8(value), draw_boxes())),
        GridDetector(),
    )
    expected_boxes = [
        (x0, y0, x1, y1) for x0, y0, x1, y1 in all_boxes if not is_collar[y0:y1, x0:x1].all()
    ]
    assert len(expected_boxes) < len(all_boxes)
    assert_boxes(detections, expected_boxes)


@pytest.mark.parametrize("options", [{}, {"nodata": 255}])
def test_saturated_pixels_are_not_nodata(tmp_path, options):
    image, squares = SCENE.copy(), [*SQUARES, (1160, 1160, 1200, 1200)]
    for x0, y0, x1, y1 in squares:
        image[:, y0:y1, x0:x1] = 255
    assert_boxes(predict(write_raster(tmp_path / "a.tif", image, **options)), squares, tolerance=0)


def test_objects_are_kept_beside_white_collar_and_on_snow(tmp_path):
    image = draw_boxes()
    image[:, 330:450, 330:450] = image[:, 1000:, :200] = 255
    assert_boxes(predict(write_raster(tmp_path / "a.tif", image)), [(330, 330, 450, 450)])
    snow = np.where(SCENE > 200, 30, 255)[[0, 0, 0]].astype("uint8")
    assert_boxes(
        predict(write_raster(tmp_path / "b.tif", snow), transform=lambda x: 1 - x), SQUARES
    )


@pytest.mark.parametrize("value", [0, 255])
def test_collar_without_corner_is_detected(tmp_path, value):
    y, x = np.mgrid[:1200, :1200]
    is_collar = np.abs(x - 700) < 250 - y / 2
    detections = predict(
        write_raster(tmp_path / "a.tif", np.where(is_collar, np.uint8(value), draw_boxes())),
        GridDetector(),
    )
    assert not any(
        is_collar[y0:y1, x0:x1].all() for x0, y0, x1, y1 in detections[BOX_COLUMNS].to_numpy(int)
    )


def test_large_dark_raster_is_scaled_to_show_its_objects(tmp_path):
    image = draw_boxes(SQUARES[:2], 2000, 2000).astype("uint16") * 16
    assert_boxes(predict(write_raster(tmp_path / "a.tif", image, tiled=True)), SQUARES[:2])


def test_all_nodata_raster_warns(tmp_path, caplog):
    assert predict(write_raster(tmp_path / "a.tif", np.vstack([SCENE, OPAQUE * 0]))).empty
    assert "showed only nodata" in caplog.text
