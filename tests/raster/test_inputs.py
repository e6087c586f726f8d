"""Resolution of input paths, patterns and lists, and the errors for unreadable inputs."""

import os
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
from rasterio.vrt import WarpedVRT

import deepscan
from tests.commands import IS_WINDOWS
from tests.detectors import BlobDetector
from tests.scenes import SQUARES, create_symlink, draw_boxes, shift_transform, write_raster

TILE = draw_boxes([(10, 20, 30, 40)], 120, 100)


def predict_image_paths(source):
    return list(deepscan.predict_tile(source, model=BlobDetector()).image_path)


@pytest.fixture
def raster_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    for index, name in enumerate(("forêt (1),v=2.TIF", "b [1].tif", "day 2/c.tif")):
        write_raster(tmp_path / "my flights" / name, TILE, shift_transform(200 * index, 0))
    for non_raster in ("._b [1].tif", "notes.md", "b [1].tif.aux.xml.bak"):
        (tmp_path / "my flights" / non_raster).write_text("not a raster")
    raster_names = "b [1].tif", "day 2/c.tif", "forêt (1),v=2.TIF"
    return [str(Path("my flights", name)) for name in raster_names]


def test_paths_directories_and_globs_resolve_in_sorted_order(raster_paths):
    assert (
        predict_image_paths("my flights")
        == predict_image_paths(Path("my flights"))
        == predict_image_paths(raster_paths)
        == raster_paths
    )
    match_count = 3 if IS_WINDOWS else 2  # On Windows, globs ignore case.
    assert predict_image_paths("my flights/**/*.tif") == raster_paths[:match_count]
    assert predict_image_paths([raster_paths[0], f"my flights{os.sep}"]) == raster_paths
    assert predict_image_paths(f"~/{raster_paths[2]}") == [f"~/{raster_paths[2]}"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", '\ufeff# survey\r\n{0}\r\n\r\n  "{1}"  \r\n{2}'),
        ("list.csv", 'Survey 2024\n\nsite;Image Path\nA;{0}\nA;{0}\n;\nB; {1}\nC;"{2}"\n'),
        ("list.csv", 'image_path\n{0}\n{1}\n"{2}"\n'),
    ],
)
def test_list_file_formats_are_parsed(raster_paths, name, text):
    Path(name).write_text(text.format(*raster_paths), encoding="utf-8", newline="")
    assert predict_image_paths(name) == raster_paths


def test_vrt_in_directory_replaces_its_tiles(tmp_path, ortho):
    rasterio.shutil.copy(ortho, tmp_path / "all.vrt", driver="VRT")
    assert predict_image_paths(tmp_path) == [str(tmp_path / "all.vrt")] * len(SQUARES)


def test_missing_or_invalid_input_raises(raster_paths):
    Path("empty").mkdir()
    Path("list.txt").write_text("gone.tif")
    Path("wide.txt").write_text(raster_paths[0], encoding="utf-16")
    for source, message in [
        ("gone.tif", "no file or folder 'gone.tif'"),
        ("empty", "holds no raster"),
        ("*.jp2", "matches no raster"),
        ("list.txt", "lists 'gone.tif'"),
        ("wide.txt", "UTF-8"),
        ([], "No input"),
        (7, "input of type int"),
        (np.zeros((2, 3, 50, 50)), "not an image"),
    ]:
        with pytest.raises(deepscan.DeepscanError, match=message):
            predict_image_paths(source)


def test_one_truncated_file_gives_partial_result(tmp_path):
    paths = [
        write_raster(tmp_path / f"{index:02}.tif", TILE, shift_transform(200 * index, 0))
        for index in range(50)
    ]
    Path(paths[20]).write_bytes(Path(paths[20]).read_bytes()[:20_000])
    with pytest.raises(deepscan.PartialResultError, match=r"1 of 50.*\n.*20\.tif") as exc_info:
        predict_image_paths(tmp_path)
    assert list(exc_info.value.result.image_path) == paths[:20] + paths[21:]


@pytest.mark.parametrize("driver", ["GTiff", "PNG", "JPEG", "JP2OpenJPEG"])
@pytest.mark.parametrize("side", [120, 1200])
@pytest.mark.parametrize("retained_fraction", [0, 0.6])
def test_truncated_file_raises_with_its_name(tmp_path, driver, side, retained_fraction):
    path = Path(write_raster(tmp_path / "broken", draw_boxes(SQUARES, side, side), driver=driver))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * retained_fraction)])
    with pytest.raises(deepscan.DeepscanError, match=r"Cannot read \S+broken"):
        predict_image_paths(path)


def test_vrt_with_missing_source_raises(tmp_path, ortho):
    rasterio.shutil.copy(ortho, tmp_path / "all.vrt", driver="VRT")
    Path(ortho).unlink()
    with pytest.raises(deepscan.DeepscanError, match=r"all\.vrt.*ortho\.tif"):
        predict_image_paths(tmp_path / "all.vrt")


@pytest.mark.parametrize(
    ("side", "settings", "message"),
    [
        (10**9, {}, "limits are 5,000,000 pixels"),
        (4 * 10**6, {"patch_size": 64}, "windows, over the limit"),
        (10**6, {"dataloader_strategy": "single"}, "dataloader_strategy=window"),
        (10**6, {"gsd": 100, "image_gsd": 0.1}, None),
        (1000, {"patch_overlap": 0.9999}, "patch_overlap=0.9999 is not valid"),
        (1000, {"patch_size": 10**6}, "patch_size=1000000 is not valid"),
    ],
)
def test_size_limits_raise(tmp_path, side, settings, message):
    bands = '<VRTRasterBand dataType="Byte"/>' * 3
    (tmp_path / "a.vrt").write_text(
        f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}">{bands}</VRTDataset>'
    )
    with pytest.raises(deepscan.DeepscanError, match=message or "A window of"):
        deepscan.predict_tile(tmp_path / "a.vrt", model=BlobDetector(), **settings)


def test_corrupt_jpeg_raises_with_its_name(tmp_path):
    path = Path(write_raster(tmp_path / "a.jpg", draw_boxes(SQUARES), driver="JPEG"))
    content = bytearray(path.read_bytes())
    content[20_000:40_000] = bytes(20_000)
    path.write_bytes(content)
    with pytest.raises(deepscan.DeepscanError, match=r"Cannot read \S+a\.jpg"):
        predict_image_paths(path)


def test_directory_symlink_is_followed_and_clipped_vrt_keeps_its_source(tmp_path):
    source = write_raster(tmp_path / "elsewhere/a.tif", draw_boxes(SQUARES))
    directory = tmp_path / "in"
    directory.mkdir()
    create_symlink(directory / "link", tmp_path / "elsewhere")
    with (
        rasterio.open(source) as dataset,
        WarpedVRT(dataset, transform=dataset.transform, width=99, height=99) as clip,
    ):
        rasterio.shutil.copy(clip, directory / "clip.vrt", driver="VRT")
    assert [Path(name).name for name in predict_image_paths(directory)] == ["clip.vrt"] + [
        "a.tif"
    ] * (len(SQUARES) - 1)


def test_truncated_envi_file_raises(tmp_path):
    path = write_raster(tmp_path / "a.img", draw_boxes([(5, 5, 30, 30)], 64, 64), driver="ENVI")
    assert len(deepscan.predict_tile(path, model=BlobDetector())) == 1
    os.truncate(path, 9000)
    with pytest.raises(deepscan.DeepscanError, match="shorter than its"):
        deepscan.predict_tile(path, model=BlobDetector())
