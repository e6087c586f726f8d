"""Counts, densities and sizes from `summarize`."""

from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from affine import Affine

import deepscan
from deepscan.errors import InputError, OutputError, SettingsError
from tests import scenes
from tests.annotations.fixtures import create_map_features, write_tile
from tests.detectors import BlobDetector

#: The UTM scale error at this location is under 0.04%.
TOLERANCE = {"rel": 1e-3}
SQUARES = [(10, 10, 30, 30), (40, 40, 80, 60), (90, 70, 110, 90)]


def build_result(raster, shapes=SQUARES, **columns):
    return create_map_features(shapes, **{"image_path": [raster] * len(shapes), **columns})


@pytest.fixture
def raster(tmp_path):
    return scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes(SQUARES, 200, 100))


def test_plots_get_counts_densities_and_sizes_by_label(raster, caplog):
    plot_bounds = [(0, 0, 95, 100), (95, 0, 305, 100), (900, 0, 1000, 100)]
    plots = create_map_features(plot_bounds, plot=list("ABC"), Label=list("xyz")).to_crs(4326)
    table = deepscan.summarize(build_result(raster, label=["Oak", "Oak", "Ash"]), plots)
    assert table[["plot", "plot_Label", "label", "count"]][:4].to_numpy().tolist() == [
        ["A", "x", "Ash", 0], ["A", "x", "Oak", 2],
        ["B", "y", "Ash", 1], ["B", "y", "Oak", 0],
    ]  # fmt: skip
    oaks = table.iloc[1][["count_per_ha", "mean_diameter_m", "mean_area_m2", "total_area_m2"]]
    assert oaks.tolist() == pytest.approx([2 / 0.0095, 2.5, 6, 12], **TOLERANCE)
    assert table.iloc[2][["imaged_ha", "zone_ha"]].tolist() == pytest.approx(
        [0.0105, 0.021], **TOLERANCE
    )
    for column in ("count", "count_per_ha", "total_area_m2"):  # Unimaged gives NaN, not 0.
        assert table["plot"][table[column].isna()].tolist() == ["C", "C"]
    assert "1 of 3 plots were not imaged" in caplog.text
    assert set(table["edge_rule"]) == {"centre inside"} and table.crs == plots.crs


@pytest.mark.parametrize("seed", range(3))
def test_grid_counts_each_object_and_area_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    transform = scenes.TRANSFORM @ Affine.rotation(30 * seed)
    raster = write_tile(tmp_path / "a.tif", transform=transform)
    # Without rotation, many of these points lie on cell edges and corners.
    points = shapely.points(rng.integers(1, 10, (200, 2)) * 10)
    table = deepscan.summarize(
        create_map_features(points, transform), image=raster, cell_size=2 + seed
    )
    assert table["count"].sum() == 200 and table["mean_area_m2"].isna().all()
    assert table["imaged_ha"].sum() == pytest.approx(0.01, **TOLERANCE)
    assert not (table[["cell_x", "cell_y"]] % (2 + seed)).to_numpy().any()


@pytest.mark.parametrize("fill", ["black", "white", "nodata", "mask"])
def test_imaged_area_excludes_fill(tmp_path, fill):
    image = scenes.draw_boxes(width=1500, height=400)
    y, x = np.mgrid[:400, :1500]
    collar = x / 1500 + y / 400 < 0.8
    image[:, collar] = {"black": 0, "white": 255, "nodata": 7, "mask": 99}[fill]
    options = {"nodata": {"nodata": 7}, "mask": {"mask": ~collar}}.get(fill, {})
    raster = scenes.write_raster(tmp_path / "a.tif", image, **options)
    table = deepscan.summarize(build_result(raster, [(1400, 300, 1420, 320)]))
    assert table["imaged_ha"].tolist() == pytest.approx([(~collar).sum() / 1e6], **TOLERANCE)


@pytest.mark.parametrize("suffix", [".gpkg", ".csv", ".geojson"])
def test_saved_result_preserves_empty_images_and_aoi(tmp_path, raster, suffix):
    empty_raster, output = write_tile(tmp_path / "empty.tif", 500), tmp_path / f"out{suffix}"
    aoi = create_map_features([(35, 0, 550, 100)])
    deepscan.predict_to_file(
        [raster, empty_raster], output, model=BlobDetector(), aoi=aoi, progress=False
    )
    table = deepscan.summarize(output)
    assert table[["count", "imaged_ha", "total_area_m2"]].to_numpy().tolist() == [
        pytest.approx([2, 0.0165 + 0.005, 12], **TOLERANCE)
    ]


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:3857", Affine(0.2, 0, 1e6, 0, -0.2, 8_399_738)),
        ("EPSG:4326", Affine(1.7921e-6, 0, 9, 0, -8.9757e-7, 60)),
        ("EPSG:2236", Affine(0.328083, 0, 650_000, 0, -0.328083, 1_500_000)),
    ],
)
def test_areas_are_true_in_any_crs(tmp_path, crs, transform):
    raster = write_tile(tmp_path / "a.tif", crs=crs, transform=transform)
    pixel_boxes = pd.DataFrame(SQUARES[:1], columns=scenes.BOX_COLUMNS).assign(image_path=raster)
    table = deepscan.summarize(pixel_boxes, cell_size=5)
    assert table[["imaged_ha", "total_area_m2"]].sum().tolist() == pytest.approx(
        [0.01, 4], rel=0.01
    )
    assert table["zone_ha"].to_numpy() == pytest.approx(0.0025, rel=0.01)


def test_raster_overlap_is_counted_once(tmp_path, caplog):
    a, b = write_tile(tmp_path / "a.tif"), write_tile(tmp_path / "b.tif", 50)
    detections = build_result(
        a, [(60, 10, 80, 30), (60, 10, 80, 30), (120, 10, 140, 30)], image_path=[a, b, b]
    )
    table = deepscan.summarize(detections)
    assert (table["count"][0], table["imaged_ha"][0]) == (2, pytest.approx(0.015, **TOLERANCE))
    assert "Rasters overlap" in caplog.text
    by_image = deepscan.summarize(detections, by=["image_path", "label"])
    assert by_image["count_per_ha"].tolist() == pytest.approx([100, 200], **TOLERANCE)


def test_totals_score_threshold_and_empty_result(raster):
    detections = build_result(raster, label=["Oak", "Oak", "Ash"], score=[0.9, 0.7, 0.1])
    assert deepscan.summarize(detections, by=None)["count"].tolist() == [3]
    assert deepscan.summarize(detections, score_thresh=0.7)["count"].tolist() == [0, 2]
    table = deepscan.summarize(detections[:0], image=raster, cell_size=10)
    assert table["count_per_ha"].tolist() == [0, 0]


def test_assume_imaged_counts_circular_plots_without_rasters(raster):
    Path(raster).unlink()
    centers = create_map_features([shapely.Point(40, 40)])
    with pytest.raises(InputError, match="assume_imaged"):
        deepscan.summarize(build_result(raster), centers, plot_radius=4)
    table = deepscan.summarize(build_result(raster), centers, plot_radius=4, assume_imaged=True)
    assert (table["plot"][0], table["count"][0]) == (1, 2)
    assert table["imaged_ha"][0] == pytest.approx(np.pi * 16 / 1e4, **TOLERANCE)


@pytest.mark.parametrize(
    ("text", "crs"),
    [
        ("Plot,Lat,Long\n1.10,{lat},{lon}\n", None),
        (
            "\ufeffSurvey 2024;;\r\nPlot;Longitude;Latitude\r\n1.10;{lon:.7f};{lat:.7f}\r\n;;\r\n",
            None,
        ),
        ('Plot,Easting,Northing\n1.10,"400,004.0","3,279,996.0"\n', "EPSG:32617"),
        ("Plot\tWKT\n1.10\tPOINT (400004 3279996)\n", 32617),
    ],
)
def test_plots_are_read_from_spreadsheet_exports(tmp_path, raster, text, crs):
    lon, lat = create_map_features([shapely.Point(40, 40)]).to_crs(4326).get_coordinates().iloc[0]
    text = text.format(lon=lon, lat=lat)
    if ";" in text:
        text = text.replace(f"{lon:.7f};{lat:.7f}", f"{lon:.7f};{lat:.7f}".replace(".", ","))
    (path := tmp_path / "plots.csv").write_bytes(text.encode())
    table = deepscan.summarize(build_result(raster), path, plot_radius=4, plot_crs=crs)
    assert table[["Plot", "count"]].to_numpy().tolist() == [["1.10", 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plot,x,y\nA,400004,3279996\n", "plot_crs="),
        ("plot,lon,lat\nA,-82,29.6\nB,,\n", "line 3: the plot has no coordinates"),
        ("plot,lon,lat\nA,82°2'W,29.6\n", "line 2: lon"),
        ("plot,where\nA,here\n", "longitude, latitude; easting"),
    ],
)
def test_invalid_plot_table_is_rejected(tmp_path, raster, text, message):
    (path := tmp_path / "plots.csv").write_text(text, "utf-8")
    with pytest.raises(InputError, match=message):
        deepscan.summarize(build_result(raster), path, plot_radius=4)


def test_malformed_geojson_feature_is_rejected(tmp_path, raster):
    text = create_map_features([(0, 0, 50, 50), (50, 0, 99, 50)]).to_json(to_wgs84=True)
    (path := tmp_path / "plots.geojson").write_text(text.replace('"Feature"', '"Featur"', 1))
    with pytest.raises(InputError, match="1 of its features"):
        deepscan.summarize(build_result(raster), path)


def test_table_is_saved_as_csv_and_geopackage(tmp_path, raster):
    plots = create_map_features([(0, 0, 200, 100)], **{"=plot": ["=1+1"], "fid": [1]})
    detections, csv_path = build_result(raster, label=["Oak", "Oak", "Ash"]), tmp_path / "table.csv"
    deepscan.summarize(detections, plots, output=csv_path)
    assert pd.read_csv(csv_path)[["'=plot", "count"]].to_numpy().tolist() == [
        ["'=1+1", 1],
        ["'=1+1", 2],
    ]
    with pytest.raises(OutputError, match="overwrite"):
        deepscan.summarize(detections, plots, output=csv_path)
    deepscan.summarize(detections, plots, output=tmp_path / "table.gpkg")
    assert gpd.read_file(tmp_path / "table.gpkg")["count"].tolist() == [1, 2]


def test_invalid_arguments_raise_specific_errors(tmp_path, raster):
    plots, detections = create_map_features([(0, 0, 50, 50)]), build_result(raster)
    for error, message, arguments in (
        (SettingsError, "not both", {"plots": plots, "cell_size": 5}),
        (SettingsError, "limit", {"cell_size": 0.001}),
        (SettingsError, "by=species", {"by": "species"}),
        (InputError, "plot_radius", {"plots": plots.centroid}),
        (InputError, "no CRS", {"plots": plots.set_crs(None, allow_override=True)}),
        (InputError, "No plot lies on", {"plots": plots.set_crs(32618, allow_override=True)}),
        (InputError, "swapped", {"plots": gpd.GeoSeries.from_xy([37], [-119], crs=4326)}),
        (OutputError, "Use .csv", {"output": tmp_path / "table.xlsx"}),
    ):
        with pytest.raises(error, match=message):
            deepscan.summarize(detections, **arguments)
    photo = write_tile(tmp_path / "a.png", driver="PNG", crs=None, transform=None)
    with pytest.raises(InputError, match="need a CRS"):
        deepscan.summarize(pd.DataFrame({"x": [1], "y": [1], "image_path": photo}), cell_size=5)
