"""Map coordinates, pixel sizes and areas of interest, for various transforms and CRSs."""

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from affine import Affine
from pyproj import Geod, Transformer

import deepscan
from tests import scenes
from tests.detectors import BatchRecorder, BlobDetector
from tests.scenes import SQUARES, assert_boxes, draw_boxes, write_raster

BOX = (10, 20, 30, 40)


def predict(source, model=None, **settings):
    return deepscan.predict_tile(source, model=model or BlobDetector(), **settings)


@pytest.mark.parametrize(
    "coefficients",
    [(0.1, 0, 0, -0.2), (0.1, 0, 0, 0.1), (0.0866025, 0.05, 0.05, -0.0866025)],
    ids=["not square", "south up", "rotated"],
)
def test_box_corners_follow_affine_transform(tmp_path, coefficients):
    a, b, d, e = coefficients
    path = write_raster(
        tmp_path / "a.tif", draw_boxes([BOX]), Affine(a, b, 400_000, d, e, 3_280_000)
    )
    corners = [(10, 20), (30, 20), (30, 40), (10, 40)]
    expected = shapely.Polygon(
        [(400_000 + a * x + b * y, 3_280_000 + d * x + e * y) for x, y in corners]
    )
    assert predict(path).geometry[0].hausdorff_distance(expected) < 1e-6
    assert_boxes(predict(path, gsd=0.1), [BOX])


def build_5_cm_transform(crs):
    if crs == "EPSG:4326":
        lon, _, _ = Geod(ellps="WGS84").fwd(10, 60, 90, 0.05)
        _, lat, _ = Geod(ellps="WGS84").fwd(10, 60, 180, 0.05)
        return Affine(lon - 10, 0, 10, 0, lat - 60, 60)
    if crs == "EPSG:3857":
        return Affine(0.1, 0, 1_113_195, 0, -0.1, 8_399_738)
    step = 0.05 / 0.3048006 if crs == "EPSG:2236" else 0.05
    return Affine(step, 0, 656_000, 0, -step, 1_500_000)


@pytest.mark.parametrize(
    "crs",
    [
        "EPSG:4326",
        "EPSG:3857",
        "EPSG:2236",
        "+proj=tmerc +lat_0=10 +lon_0=20 +x_0=656000 +ellps=GRS80",
        'LOCAL_CS["site",UNIT["metre",1]]',
    ],
)
def test_sizes_in_meters_are_correct_in_any_crs(tmp_path, crs):
    path = write_raster(
        tmp_path / "a.tif",
        draw_boxes([(100, 100, 140, 140)], 800, 800),
        build_5_cm_transform(crs),
        crs,
    )
    model = BatchRecorder()
    detections = predict(path, model, gsd=0.1)
    assert model.batches == [(1, 3, 400, 400)]
    assert_boxes(detections, [(100, 100, 140, 140)])
    assert detections.area_m2[0] == pytest.approx(4, rel=0.01)
    assert detections.size_x_m[0] == pytest.approx(2, rel=0.005)


@pytest.mark.parametrize("overviews", [False, True])
@pytest.mark.parametrize("pixel_size_m", [0.02, 0.033, 0.2])
def test_windows_are_resampled_to_model_gsd(tmp_path, pixel_size_m, overviews):
    factor = 0.1 / pixel_size_m
    boxes = (np.array([BOX, (360, 100, 420, 160)]) * factor).round().astype(int)
    image = draw_boxes(boxes, round(601 * factor), round(301 * factor))
    path = write_raster(
        tmp_path / "a.tif",
        image,
        Affine(pixel_size_m, 0, 400_000, 0, -pixel_size_m, 3_280_000),
        tiled=True,
    )
    if overviews:
        with rasterio.open(path, "r+") as dataset:
            dataset.build_overviews([2, 4])
    model = BatchRecorder()
    model.gsd = 0.1
    assert_boxes(predict(path, model), boxes, tolerance=max(1, factor))
    assert model.batches == [(2, 3, 400, 400)]


def test_downsampling_does_not_alias_stripes():
    image = draw_boxes(width=800, height=800)
    image[0, :, 1::4] = image[0, :, 2::4] = 200  # The columns that bilinear 4x reduction samples.
    assert deepscan.predict_tile(image=image, model=BlobDetector(), image_gsd=0.025, gsd=0.1).empty


def test_too_coarse_imagery_raises_and_suggested_gsd_works(tmp_path):
    path = write_raster(
        tmp_path / "a.tif", draw_boxes([BOX], 300, 300), Affine(0.6, 0, 400_000, 0, -0.6, 3_280_000)
    )
    with pytest.raises(deepscan.DeepscanError, match=r"0\.6 m pixels, 6 times.*0\.1 m.*gsd=0\.6"):
        predict(path, gsd=0.1)
    assert_boxes(predict(path, gsd=0.6), [BOX], tolerance=0)


def test_rasters_in_two_utm_zones_are_reprojected_to_output_crs(tmp_path):
    zones = ["EPSG:32617", "EPSG:32618"]
    paths = [
        write_raster(tmp_path / f"{index}.tif", draw_boxes([BOX], 100, 100), crs=crs)
        for index, crs in enumerate(zones)
    ]
    expected_lon_lat = [
        Transformer.from_crs(zone, 4326, always_xy=True).transform(400_002, 3_279_997)
        for zone in zones
    ]
    for output_crs, expected in ((None, zones[0]), ("EPSG:3857", "EPSG:3857")):
        detections = predict(paths, output_crs=output_crs)
        assert detections.crs == expected
        np.testing.assert_allclose(
            detections.centroid.to_crs(4326).get_coordinates(), expected_lon_lat, atol=1e-8, rtol=0
        )


def test_world_file_georeferences_png(tmp_path):
    write_raster(tmp_path / "a.png", draw_boxes([BOX], 100, 100), None, None, driver="PNG")
    assert predict(tmp_path / "a.png").geometry[0].bounds == BOX
    (tmp_path / "a.pgw").write_text("0.1\n0\n0\n-0.1\n400000.05\n3279999.95\n")
    detections = predict(tmp_path / "a.png")
    assert detections.geometry[0].bounds == pytest.approx(
        (400_001, 3_279_996, 400_003, 3_279_998), abs=1e-6
    )


def test_ungeoreferenced_image_has_null_geometry_in_georeferenced_result(tmp_path, ortho):
    ungeoreferenced = write_raster(
        tmp_path / "a.png", draw_boxes([BOX], 100, 100), None, None, driver="PNG"
    )
    detections = predict([ungeoreferenced, ortho])
    assert list(detections.geometry.isna()) == [True] + [False] * len(SQUARES)


@pytest.mark.parametrize("aoi_format", ["gpkg", "geojson", "frame", "geometry"])
def test_aoi_with_concavity_and_hole_limits_windows_and_detections(tmp_path, aoi_format):
    boxes = [(x, y, x + 70, y + 70) for x in range(10, 2900, 100) for y in range(10, 2900, 100)]
    path = write_raster(tmp_path / "a.tif", draw_boxes(boxes, 3000, 3000), tiled=True)
    pixel_aoi = shapely.box(240, 240, 460, 1150).union(shapely.box(240, 930, 1150, 1150))
    pixel_aoi = pixel_aoi.difference(shapely.box(320, 520, 380, 680))
    aoi = shapely.transform(pixel_aoi, lambda xy: xy * (0.1, -0.1) + (400_000, 3_280_000))
    if aoi_format != "geometry":
        aoi = gpd.GeoDataFrame(geometry=[aoi], crs=scenes.CRS).to_crs(4326)
    if aoi_format in ("gpkg", "geojson"):
        aoi.to_file(tmp_path / f"aoi.{aoi_format}")
        aoi = tmp_path / f"aoi.{aoi_format}"
    model = BatchRecorder()
    expected_boxes = [box for box in boxes if pixel_aoi.contains(shapely.box(*box).centroid)]
    assert_boxes(predict(path, model, aoi=aoi), expected_boxes, tolerance=0)
    assert model.window_count <= 16  # The full grid has 64.


def test_invalid_aoi_raises(tmp_path, ortho):
    for aoi, message in [
        (shapely.box(0, 0, 1, 1), "outside every raster"),
        (shapely.Point(400_010, 3_279_990), "no valid polygon"),
        (tmp_path / "none.gpkg", "no file"),
        (
            gpd.GeoSeries([shapely.box(400_000, 0, 400_100, 100)], crs=4326),
            "Check its coordinates and its CRS",
        ),
    ]:
        with pytest.raises(deepscan.DeepscanError, match=message):
            predict(ortho, aoi=aoi)


def test_distant_rasters_require_global_output_crs(tmp_path, ortho):
    gabon = write_raster(
        tmp_path / "b.tif",
        draw_boxes([BOX], 99, 99),
        Affine(0.1, 0, 5e5, 0, -0.1, 1e4),
        "EPSG:32632",
    )
    with pytest.raises(deepscan.DeepscanError, match=r"b\.tif cannot be reprojected.*output_crs"):
        predict([ortho, gabon])
    assert predict([ortho, gabon], output_crs=4326).total_bounds[2] == pytest.approx(9, abs=0.01)
