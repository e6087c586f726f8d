"""Coordinate conversion and image pairing of predictions and labels."""

from pathlib import Path

import geopandas as gpd
import pandas as pd
import pytest
import shapely

import deepscan
from deepscan.errors import InputError
from tests import scenes
from tests.annotations.fixtures import create_map_features, write_tile
from tests.detectors import BlobDetector
from tests.evaluation.helpers import create_box_row, create_box_table, get_counts

SQUARES = [(10, 20, 30, 40), (60, 50, 90, 80)]


@pytest.fixture
def raster(tmp_path):
    return scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes(SQUARES, 100, 100))


@pytest.mark.parametrize("kind", ["boxes", "points", "masks"])
@pytest.mark.parametrize("suffix", [".gpkg", ".csv", ".geojson", ".parquet", ".shp"])
def test_saved_result_matches_labels_in_pixel_and_map_coordinates(tmp_path, raster, kind, suffix):
    result = tmp_path / f"out{suffix}"
    deepscan.predict_to_file(raster, result, model=BlobDetector(kind), progress=False)
    labels = [*SQUARES, (0, 90, 10, 100)]
    for truth in (
        create_box_table(labels),
        create_map_features([*labels, (500, 0, 520, 20)]).to_crs(4326),
    ):
        assert get_counts(deepscan.evaluate(result, truth, 0.99, distance=0.01)) == (2, 0, 1)


def test_predictions_with_only_map_coordinates_are_evaluated(raster):
    predictions = create_map_features(SQUARES).to_crs(3857)
    assert get_counts(deepscan.evaluate(predictions, create_box_table(SQUARES[:1], raster))) == (
        1,
        1,
        0,
    )
    assert get_counts(
        deepscan.evaluate(predictions, create_map_features(SQUARES[:1]), image=raster)
    ) == (1, 1, 0)


def test_georeferenced_inputs_are_evaluated_without_rasters(caplog):
    predictions, truth = (
        create_map_features(SQUARES, image_path=["gone.tif"] * 2),
        create_map_features(SQUARES[:1]).to_crs(4326),
    )
    assert get_counts(deepscan.evaluate(predictions, truth, 0.99)) == (1, 1, 0)
    assert "rasters were not found" in caplog.text
    points = (
        create_map_features([shapely.Point(0, 0)]).to_crs(4326),
        create_map_features([shapely.Point(50, 0)]),
    )
    assert [deepscan.evaluate(*points, distance=meters).tp for meters in (4.9, 5.1)] == [0, 1]


def test_distance_is_in_meters_on_georeferenced_raster(raster):
    predictions, truth = (pd.DataFrame({"x": [x], "y": 9, "image_path": raster}) for x in (10, 60))
    assert deepscan.evaluate(predictions, truth).rule == "points within 3.4 metres"
    assert [deepscan.evaluate(predictions, truth, distance=meters).tp for meters in (4.9, 5.1)] == [
        0,
        1,
    ]
    assert deepscan.evaluate(predictions, truth, distance_unit="pixels").tp == 0


def test_images_pair_by_path_then_by_unique_name(tmp_path):
    raster_2019, raster_2020 = (
        write_tile(tmp_path / "2019" / "a.tif"),
        write_tile(tmp_path / "2020" / "a.tif"),
    )
    predictions = pd.concat(
        [
            create_box_table(create_box_row(1), raster_2019),
            create_box_table(create_box_row(3), raster_2020),
        ]
    )
    evaluation = deepscan.evaluate(predictions, create_box_table(create_box_row(3), raster_2020))
    assert (get_counts(evaluation), evaluation.unlabelled_images) == ((3, 0, 0), [raster_2019])
    assert (
        deepscan.evaluate(
            create_box_table(create_box_row(3), raster_2020),
            create_box_table(create_box_row(3), "a.tif"),
        ).f1
        == 1
    )
    with pytest.raises(InputError, match="ambiguous"):
        deepscan.evaluate(predictions, create_box_table(create_box_row(3), "a.tif"))
    with pytest.raises(InputError, match="No image is on both sides"):
        deepscan.evaluate(predictions, create_box_table(create_box_row(3), "b.tif"))
    with pytest.raises(InputError, match="labels name no image"):
        deepscan.evaluate(predictions, create_box_table(create_box_row(3), ""))


def test_image_without_detections_counts_and_unpredicted_image_is_excluded(tmp_path, raster):
    empty_raster = write_tile(tmp_path / "empty.tif", 500)
    predictions = deepscan.predict_tile(
        [raster, empty_raster], model=BlobDetector(), progress=False
    )
    truth = pd.concat(
        [create_box_table(SQUARES, name) for name in ("a.tif", "empty.tif", "other.tif")]
    )
    evaluation = deepscan.evaluate(predictions, truth)
    assert (get_counts(evaluation), evaluation.unpredicted_images) == ((2, 0, 2), ["other.tif"])


def test_array_result_pairs_with_sole_labeled_image():
    predictions = deepscan.predict_tile(
        image=scenes.draw_boxes(SQUARES, 100, 100), model=BlobDetector()
    )
    assert get_counts(deepscan.evaluate(predictions, create_box_table(SQUARES))) == (2, 0, 0)


def test_label_spanning_adjacent_tiles_is_one_object(tmp_path):
    squares = [(10, 10, 30, 30), (85, 40, 113, 60), (150, 10, 170, 30)]
    mosaic = scenes.draw_boxes(squares, 200, 100)
    for x in (0, 100):
        scenes.write_raster(
            tmp_path / f"{x}.tif", mosaic[:, :, x : x + 100], scenes.shift_transform(x, 0)
        )
    predictions = deepscan.predict_tile(tmp_path, model=BlobDetector(), progress=False)
    squares[1] = (87, 40, 115, 60)  # Its center is on the other tile.
    assert get_counts(deepscan.evaluate(predictions, create_map_features(squares), 0.8)) == (
        3,
        0,
        0,
    )


def test_labels_outside_prediction_aoi_are_excluded(raster):
    aoi = create_map_features([(0, 0, 50, 100)]).to_crs(4326)
    predictions = deepscan.predict_tile(raster, model=BlobDetector(), aoi=aoi, progress=False)
    assert get_counts(deepscan.evaluate(predictions, create_box_table(SQUARES))) == (1, 0, 0)
    array, aoi = scenes.draw_boxes(SQUARES, 100, 100), shapely.box(0, 0, 50, 100)
    predictions = deepscan.predict_tile(image=array, model=BlobDetector(), aoi=aoi)
    assert get_counts(deepscan.evaluate(predictions, create_box_table(SQUARES))) == (1, 0, 0)


def test_result_with_two_crs_and_ungeoreferenced_image_is_evaluated(tmp_path, raster):
    pixels = scenes.draw_boxes(SQUARES, 100, 100)
    scenes.write_raster(tmp_path / "b.tif", pixels, crs="EPSG:32618")
    scenes.write_raster(tmp_path / "c.png", pixels, None, None, driver="PNG")
    deepscan.predict_to_file(tmp_path, tmp_path / "out.gpkg", model=BlobDetector(), progress=False)
    truth = pd.concat([create_box_table(SQUARES, name) for name in ("a.tif", "b.tif", "c.png")])
    evaluation = deepscan.evaluate(tmp_path / "out.gpkg", truth, 0.99)
    assert (get_counts(evaluation), evaluation.rule) == ((6, 0, 0), "boxes with IoU above 0.99")
    assert deepscan.read_annotations(tmp_path / "out.gpkg").attrs["empty_images"] == []


def test_predicted_polygons_keep_their_outline_in_csv(tmp_path):
    raster = scenes.write_raster(
        tmp_path / "a.tif", scenes.draw_boxes([(10, 10, 50, 20), (10, 10, 20, 50)], 99, 99)
    )
    deepscan.predict_to_file(
        raster, tmp_path / "out.csv", model=BlobDetector("masks"), progress=False
    )
    labels = deepscan.read_annotations(tmp_path / "out.csv")
    assert labels.area.tolist() == pytest.approx([700], rel=0.02)
    Path(raster).rename(tmp_path / "moved.tif")
    truth = gpd.GeoDataFrame(geometry=labels.geometry)
    assert (
        deepscan.evaluate(tmp_path / "out.csv", truth, 0.99, image=tmp_path / "moved.tif").f1 == 1
    )


@pytest.mark.parametrize("labels", ["unnamed", "named", "in aoi", "two layers"])
def test_counts_are_equal_after_rasters_are_deleted(tmp_path, raster, labels):
    pixels = scenes.draw_boxes(SQUARES, 100, 100)
    rasters = [
        raster,
        scenes.write_raster(tmp_path / "b.tif", pixels, scenes.shift_transform(500, 0)),
    ]
    result = deepscan.predict_tile(rasters, model=BlobDetector("masks"), progress=False)
    truth = create_map_features([SQUARES[0], (0, 90, 10, 100), (510, 20, 530, 40)]).to_crs(4326)
    aoi = create_map_features([(0, 0, 50, 100)]) if labels == "in aoi" else None
    if labels == "named":
        truth = truth[:2].assign(image_path="a.tif")
    elif labels == "two layers":
        truth = [truth[:1], truth[1:].to_crs(3857)]
    expected = deepscan.evaluate(result, truth, aoi=aoi)
    for path in rasters:
        Path(path).unlink()
    evaluation = deepscan.evaluate(result, truth, aoi=aoi)
    assert get_counts(evaluation) == get_counts(expected) and evaluation.rasters is None
    scored = evaluation.predictions
    assert scored.geom_equals_exact(result.geometry[scored.index], 1e-6).all()
