"""Overlapping and repeated rasters: one survey is one surface, and two flights stay separate."""

import sqlite3
from contextlib import closing

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from PIL import ExifTags, Image

import deepscan
from tests.detectors import BlobDetector
from tests.scenes import draw_boxes, shift_transform, write_raster

SIDE, TILE_SIDE, HECTARES = 600, 300, 0.36
#: A lattice whose middle row and column lie on the tile boundaries.
BOXES = [(x, y, x + 30, y + 24) for x in range(15, 570, 54) for y in range(18, 570, 54)]
JPEG = {"compress": "jpeg", "photometric": "ycbcr", "tiled": True}
RGBA = ["red", "green", "blue", "alpha"]


def draw_scene(seed=0, boxes=BOXES):
    return draw_boxes(boxes, SIDE, SIDE, seed)


def write_tiles(directory, overlap, image=None, name="{x}_{y}.tif", **options):
    image = draw_scene() if image is None else image
    return [
        write_raster(
            directory / name.format(x=x, y=y),
            image[:, y : y + TILE_SIDE + overlap, x : x + TILE_SIDE + overlap],
            shift_transform(x, y),
            **options,
        )
        for y in (0, TILE_SIDE)
        for x in (0, TILE_SIDE)
    ]


def predict(rasters, **settings):
    return deepscan.predict_tile(rasters, model=BlobDetector(), **settings)


def assert_objects(detections, boxes=BOXES, tolerance=0.01):
    """Assert that the map geometry of `detections` is `boxes`, within `tolerance` pixels."""
    bounds = detections.geometry.bounds.to_numpy()[:, [0, 3, 2, 1]]
    actual = (bounds - [400_000, 3_280_000] * 2) * [10, -10, 10, -10]
    assert len(actual) == len(boxes)
    assert np.abs(actual[:, None] - boxes).max(axis=2).min(axis=0).max() <= tolerance


def assert_totals(result, count=None, hectares=HECTARES, **settings):
    table = deepscan.summarize(result, **settings)
    assert table["count"].sum() == (count or len(BOXES))
    assert table["imaged_ha"].sum() == pytest.approx(hectares, rel=0.005)


@pytest.mark.parametrize(
    ("overlap", "options"), [(1, {}), (7, {}), (100, {}), (250, {}), (5, JPEG), (100, JPEG)]
)
def test_overlapping_tiles_give_each_object_once(tmp_path, caplog, overlap, options):
    detections = predict(write_tiles(tmp_path, overlap, **options)[::-1])
    assert_objects(detections, tolerance=2 if options else 0.01)
    assert_totals(detections)
    assert not caplog.text


@pytest.mark.parametrize("options", [{}, JPEG], ids=["lossless", "jpeg"])
def test_repeated_mosaic_and_its_tiles_give_each_object_once(tmp_path, caplog, options):
    write_raster(tmp_path / "mosaic.tif", draw_scene())
    write_raster(tmp_path / "backup" / "mosaic.tif", draw_scene(), **options)
    write_tiles(tmp_path / "tiles", 0, **options)
    detections = predict(tmp_path)
    assert_objects(detections, tolerance=2)
    assert_totals(detections, cell_size=20)
    assert_totals(detections, by="image_path")
    assert not caplog.text


@pytest.mark.parametrize(
    ("pixel_size", "shift"), [(0.0999997, 0), (0.10004, 0), (0.1, 0.3), (0.1, -0.4)]
)
def test_tiles_with_rounded_georeference_are_joined(tmp_path, pixel_size, shift):
    image = draw_scene()
    write_raster(tmp_path / "a.tif", image[..., :TILE_SIDE])
    origin = shift_transform(TILE_SIDE + shift, shift)
    transform = Affine(pixel_size, 0, origin.c, 0, -pixel_size, origin.f)
    write_raster(tmp_path / "b.tif", image[..., TILE_SIDE:], transform)
    detections = predict(tmp_path)
    assert_objects(detections)
    assert_totals(detections)


def test_rounded_pixel_size_opens_no_gap_in_long_row_of_tiles(tmp_path):
    boxes = [(x - 10, 20, x + 10, 40) for x in range(100, 2000, 100)]
    image = draw_boxes(boxes, 2000, 60)
    for x in range(0, 2000, 100):
        transform = Affine(0.0998, 0, shift_transform(x, 0).c, 0, -0.0998, 3_280_000)
        write_raster(tmp_path / f"{x:04}.tif", image[..., x : x + 100], transform)
    detections = predict(tmp_path)
    assert_objects(detections, boxes, tolerance=0.5)
    assert_totals(detections, len(boxes), 0.12)


@pytest.mark.parametrize("marker", ["nodata", "white nodata", "alpha", "mask", "black", "white"])
def test_nodata_of_one_tile_is_filled_from_the_other(tmp_path, marker):
    image = draw_scene()
    left = image[..., :400].copy()
    is_valid = np.broadcast_to(np.arange(400) < 300, (SIDE, 400))
    left[:, ~is_valid] = 255 if "white" in marker else 0
    options = {
        "nodata": {"nodata": 0},
        "white nodata": {"nodata": 255},
        "mask": {"mask": is_valid},
        "alpha": {"colors": RGBA},
    }.get(marker, {})
    if marker == "alpha":
        left = np.concatenate([left, is_valid[None] * np.uint8(255)])
    write_raster(tmp_path / "a.tif", left, **options)
    write_raster(tmp_path / "b.tif", image[..., 250:], shift_transform(250, 0))
    detections = predict(tmp_path)
    assert_objects(detections)
    assert_totals(detections)


def test_each_tile_keeps_its_nodata_value_and_alpha_band(tmp_path):
    image = draw_scene(boxes=[(185, 100, 215, 130), (385, 100, 415, 130)])
    image[:, 500:, :200], image[:, 500:, 200:400], image[:, 500:, 400:] = 1, 254, 250
    alpha = np.broadcast_to((np.arange(SIDE) < 500)[:, None] * np.uint8(255), (1, SIDE, 200))
    write_raster(tmp_path / "a.tif", image[..., :200], nodata=1)
    write_raster(tmp_path / "b.tif", image[..., 200:400], shift_transform(200, 0), nodata=254)
    rgba = np.concatenate([image[..., 400:], alpha])
    write_raster(tmp_path / "c.tif", rgba, shift_transform(400, 0), colors=RGBA)
    assert_totals(predict(tmp_path), 2, 0.3)


def test_overlapping_tiles_are_counted_once_by_every_command(tmp_path):
    paths, output = write_tiles(tmp_path / "tiles", 60), tmp_path / "objects.gpkg"
    deepscan.predict_to_file(tmp_path / "tiles", output, model=BlobDetector())
    assert_totals(output, cell_size=20)
    assert_totals(output, by=["image_path"])
    assert_totals(gpd.read_file(output))
    table = deepscan.inspect(paths, model=BlobDetector())
    assert table["hectares"].sum() == pytest.approx(HECTARES, rel=0.005)
    assert table["joined"].all() and not table["overlaps"].any()
    labels = gpd.GeoDataFrame(geometry=gpd.read_file(output).geometry)
    scores = deepscan.evaluate(output, labels)
    assert (scores.precision, scores.recall) == (1, 1)
    assert len(deepscan.plot(output).axes) == 1


@pytest.mark.parametrize("options", [{}, JPEG], ids=["lossless", "jpeg"])
@pytest.mark.parametrize("change", ["background", "objects", "registration", "exposure"])
def test_two_flights_stay_separate_with_warning(tmp_path, caplog, change, options):
    second_image = {
        "background": draw_scene(seed=1),
        "objects": draw_scene(boxes=BOXES[:-1]),
        "registration": np.roll(draw_scene(), 2, axis=2),
        "exposure": (draw_scene() * 0.85).astype(np.uint8),
    }[change]
    first = write_raster(tmp_path / "may.tif", draw_scene(), **options)
    second = write_raster(tmp_path / "june.tif", second_image, **options)
    counts = predict([first, second])["image_path"].value_counts()
    assert (counts[first], counts[second]) == (len(BOXES), len(BOXES) - (change == "objects"))
    assert "Do not add" in caplog.text
    assert deepscan.inspect([first, second], model=BlobDetector())["overlaps"].tolist() == [
        second,
        first,
    ]


@pytest.mark.parametrize("overlap", [0, 40])
@pytest.mark.parametrize("name", ["{year}_{x}_{y}.tif", "{x}_{y}_{year}.tif"])
def test_tiled_flights_in_one_directory_are_two_surfaces(tmp_path, overlap, name):
    for year in (2023, 2024):
        write_tiles(tmp_path, overlap, draw_scene(year), name.replace("{year}", str(year)))
    detections = predict(tmp_path)
    detections["year"] = detections["image_path"].str.extract(r"(202[34])[^/\\]*$")
    for _, rows in detections.groupby("year"):
        assert_objects(rows)
    assert_totals(detections)
    assert_totals(detections, 2 * len(BOXES), 2 * HECTARES, by="year")


def test_rasters_that_overlap_only_in_nodata_give_no_warning(tmp_path, caplog):
    image = draw_scene(boxes=[])
    image[..., 300:] = 0
    write_raster(tmp_path / "a.tif", image, nodata=0)
    coarse_transform = shift_transform(320, 0) @ Affine.scale(2)
    write_raster(tmp_path / "b.tif", draw_scene(boxes=[]), coarse_transform)
    predict(tmp_path)
    assert not caplog.text


def write_photo(path, east_m, yaw=None):
    """Write a nadir photo of 60 x 40 m, taken `east_m` east of a point on the equator."""
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 24
    seconds = 30 - east_m / 30.92
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "S", 2: (0, 1, 0), 3: "W", 4: (78, 5, seconds)})
    tags = 'drone-dji:RelativeAltitude="+40.0" drone-dji:GimbalPitchDegree="-90.0"'
    if yaw is not None:
        tags += f' drone-dji:GimbalYawDegree="{yaw}"'
    xmp = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description {tags}/></x:xmpmeta>'
    image = Image.fromarray(np.moveaxis(draw_boxes(BOXES[:1], 600, 400), 0, 2))
    image.save(path, exif=exif, xmp=xmp.encode())


@pytest.mark.parametrize(
    ("distance_m", "yaw", "is_overlapping"),
    [(15, None, True), (80, None, False), (50, 0, True), (50, -90, False), (35, 90, True)],
)
def test_photos_that_overlap_by_gps_give_warning(tmp_path, caplog, distance_m, yaw, is_overlapping):
    write_photo(tmp_path / "a.jpg", 0, yaw)
    write_photo(tmp_path / "b.jpg", distance_m, yaw)
    assert len(predict(tmp_path)) == 2
    assert ("Do not add" in caplog.text) == is_overlapping


def test_mbtiles_with_global_bounds_has_extent_of_its_tiles(tmp_path):
    size = 40_075_016.68557849 / 2**28
    transform = Affine(size, 0, 1000 * 256 * size, 0, -size, 2000 * 256 * size)
    source = write_raster(tmp_path / "a.tif", draw_boxes(BOXES[:2], 512, 256), transform, 3857)
    path = tmp_path / "a.mbtiles"
    rasterio.shutil.copy(source, path, driver="MBTiles")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE metadata SET value = '-180,-85,180,85' WHERE name = 'bounds'")
    expected = predict(source).geometry.bounds.to_numpy()
    np.testing.assert_allclose(predict(path).geometry.bounds.to_numpy(), expected, atol=0.01)


def test_unreadable_raster_inside_another_is_reported(tmp_path):
    write_raster(tmp_path / "a.tif", draw_boxes(BOXES[:2], 512, 256))
    write_raster(tmp_path / "b.tif", draw_boxes([], 100, 100, seed=1))
    (tmp_path / "b.tif").write_bytes((tmp_path / "b.tif").read_bytes()[:20_000])
    with pytest.raises(deepscan.PartialResultError, match=r"b\.tif"):
        predict(tmp_path)
