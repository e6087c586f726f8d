import geopandas as gpd
import numpy as np
import pytest
import shapely
from affine import Affine
from PIL import Image

import deepscan
from deepscan.cli import main
from tests import scenes
from tests.detectors import OracleDetector, draw_coordinate_image


def test_predict_writes_tiles_of_several_crs_to_one_geopackage(shared, tmp_path):
    assert main(["predict", str(shared / "data/neon/train"), "-o", str(tmp_path / "all.gpkg")]) == 0
    crowns = gpd.read_file(tmp_path / "all.gpkg")
    # Of the 167 tiles, OSBS_35 has exactly the pixels of OSBS_16.
    assert (
        crowns.image_path.nunique() == 166 and not crowns.image_path.str.contains("OSBS_35").any()
    )
    assert deepscan.evaluate(crowns, shared / "data/neon/train/annotations.csv").f1 > 0.5
    coordinates = crowns.centroid.to_crs(4326).get_coordinates()
    for site, site_coordinates in {
        "HARV": (-72.2, 42.5),
        "OSBS": (-82.0, 29.7),
        "TEAK": (-119.0, 37.0),
    }.items():
        assert (
            np.abs(
                coordinates[crowns.image_path.str.contains(site)].to_numpy() - site_coordinates
            ).max()
            < 0.2
        )


def test_count_and_size_are_stable_at_three_resolutions(shared, tmp_path):
    scene = (
        Image.open(next((shared / "data/neon/test").glob("*YELL*.png")))
        .convert("RGB")
        .crop((0, 0, 2000, 2000))
    )
    results = []
    for factor in (1, 2, 4):
        pixels = np.array(scene.resize((2000 * factor,) * 2, Image.Resampling.BICUBIC)).transpose(
            2, 0, 1
        )
        transform = Affine(0.1 / factor, 0, 400_000, 0, -0.1 / factor, 3_280_000)
        results.append(
            deepscan.predict_tile(
                scenes.write_raster(tmp_path / f"{factor}.tif", pixels, transform)
            )
        )
    for finer in results[1:]:  # Enlarging blurs a little, which costs 5 to 7% of the crowns.
        assert len(finer) == pytest.approx(len(results[0]), rel=0.1)
        assert finer.size_x_m.mean() == pytest.approx(results[0].size_x_m.mean(), rel=0.05)


def pack_shapes(shapes, side):
    """Return `shapes` translated into rows, two pixels apart."""
    x, y, row_height, translated = 0, 0, 0, []
    for shape in sorted(shapes, key=lambda shape: shape.bounds[3] - shape.bounds[1]):
        x0, y0, x1, y1 = shape.bounds
        if x + x1 - x0 > side:
            x, y, row_height = 0, y + row_height + 2, 0
        translated.append(shapely.affinity.translate(shape, x - x0, y - y0))
        x, row_height = x + x1 - x0 + 2, max(row_height, y1 - y0)
    return np.array(translated)


@pytest.mark.parametrize(
    ("kind", "size", "overlap"),
    [
        ("polygons", 128, 0.1),
        ("polygons", 400, 0.05),
        ("masks", 256, 0.05),
        ("masks", 600, 0.25),
        ("points", 128, 0.1),
        ("points", 400, 0.05),
    ],
)
def test_field_crowns_are_merged_whole(shared, kind, size, overlap):
    crowns = (
        gpd.read_file(shared / "data/neon/gis/field_crowns.shp").geometry.force_2d().make_valid()
    )
    shapes = pack_shapes(crowns.scale(10, 10), 2400)
    truth = shapely.centroid(shapes) if kind == "points" else shapes
    results = deepscan.predict_tile(
        image=draw_coordinate_image(2400, int(shapely.total_bounds(shapes)[3]) + 1),
        model=OracleDetector(truth, kind),
        patch_size=size,
        patch_overlap=overlap,
    )
    nearest = shapely.STRtree(shapely.centroid(shapes)).nearest(results.centroid)
    assert sorted(nearest) == list(range(564))
    if kind != "points":
        assert results.is_valid.all()
        np.testing.assert_allclose(results.area, shapely.area(shapes[nearest]), rtol=0.02)
