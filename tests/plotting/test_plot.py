import matplotlib.text
import numpy as np
import pandas as pd
import pytest
from affine import Affine
from PIL import Image

import deepscan
from deepscan.errors import InputError, OutputError, SettingsError
from tests import scenes
from tests.annotations.fixtures import create_map_features, write_tile
from tests.detectors import BlobDetector, BrightestBandSegmenter
from tests.evaluation.helpers import create_box_table

YELLOW, BLUE, PINK = (255, 225, 25), (25, 211, 255), (255, 79, 216)
SQUARES = [(10, 20, 30, 40), (60, 50, 90, 80)]


def get_texts(figure):
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


def get_colors_at(figure, *points, panel=0):
    """Return the rendered RGB color at each x, y in raster pixels."""
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3].astype(int)
    x, y = figure.axes[panel].transData.transform(points).astype(int).T
    return pixels[y, x]


def assert_colors(figure, expected, panel=0):
    assert (
        np.abs(get_colors_at(figure, *expected, panel=panel) - list(expected.values())).max() < 45
    )


@pytest.fixture
def raster(tmp_path):
    return scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes(SQUARES, 100, 100))


@pytest.mark.parametrize("kind", ["boxes", "points", "masks"])
def test_saved_result_is_drawn_over_its_image(tmp_path, raster, kind):
    result, figure_path = tmp_path / "out.geojson", tmp_path / "out.png"
    deepscan.predict_to_file(raster, result, model=BlobDetector(kind), label_dict={"$a^$": 0})
    figure = deepscan.plot(result, output=figure_path)
    marker_position = (20, 30) if kind == "points" else (10, 30)
    assert_colors(figure, {marker_position: YELLOW, (15, 25): scenes.RED, (50, 10): (25, 25, 25)})
    assert {"$a^$ (2)", "2 m"} <= set(get_texts(figure))
    assert min(Image.open(figure_path).size) > 1000
    with pytest.raises(OutputError, match="overwrite"):
        deepscan.plot(result, output=figure_path)


def test_truth_colors_objects_as_true_false_and_missed(raster):
    figure = deepscan.plot(
        create_box_table(SQUARES, raster), truth=create_map_features([SQUARES[0], (50, 5, 70, 25)])
    )
    assert_colors(figure, {(10, 30): BLUE, (60, 65): PINK, (50, 15): YELLOW})
    assert {"true (1)", "false (1)", "missed (1)"} <= set(get_texts(figure))


def test_color_by_score_over_array():
    predictions = create_box_table(SQUARES, "", score=[0.2, 0.8])
    figure = deepscan.plot(
        predictions, scenes.draw_boxes(SQUARES, 100, 100).astype("uint16") * 16, color_by="score"
    )
    # The uniform ground sets the exposure, at 0.22 of white, which brightens `RED` 2.2 times.
    red = (255, 132, 88)
    assert_colors(figure, {(10, 30): (0, 255, 255), (60, 65): (255, 0, 255), (15, 25): red})
    assert {"score", "20 px"} <= set(get_texts(figure))


def test_panels_disambiguate_equal_names_and_join_adjacent_tiles(tmp_path):
    left_tile, right_tile = (
        write_tile(tmp_path / "x" / "a.tif"),
        write_tile(tmp_path / "x" / "b.tif", 100),
    )
    distant_tile = write_tile(tmp_path / "y" / "a.tif", 900)
    predictions = pd.concat(
        [
            create_box_table(SQUARES[:1], left_tile),
            create_box_table(SQUARES[:1], right_tile),
            create_box_table(SQUARES[1:], distant_tile),
        ]
    )
    figure = deepscan.plot(predictions)
    titles = [axes.get_title() for axes in figure.axes]
    assert titles == ["x/a.tif and 1 more\n2 objects", "y/a.tif\n1 object"]
    assert_colors(figure, {(110, 30): YELLOW})
    assert deepscan.plot(predictions, distant_tile).axes[0].get_title() == "a.tif\n1 object"
    assert "The first 1 of 2 images" in get_texts(deepscan.plot(predictions, max_images=1))


def test_large_raster_is_downsampled_and_gets_inset(tmp_path):
    dense_boxes = [(4000 + 40 * i, 100, 4020 + 40 * i, 120) for i in range(3)]
    raster = scenes.write_raster(tmp_path / "wide.tif", scenes.draw_boxes(dense_boxes, 6000, 300))
    overview, inset = deepscan.plot(create_box_table([(10, 10, 30, 30), *dense_boxes], raster)).axes
    assert overview.images[0].get_array().shape[:2] == (60, 1200)
    assert inset.images[0].get_array().shape[:2] == (300, 600)
    assert inset.get_xlim() == (3750, 4350)


def test_result_is_drawn_over_another_raster_of_same_area(tmp_path, raster):
    coarse = write_tile(tmp_path / "coarse.tif", transform=scenes.TRANSFORM @ Affine.scale(2))
    figure = deepscan.plot(deepscan.predict_tile(raster, model=BlobDetector()), coarse)
    assert_colors(figure, {(5, 15): YELLOW})


def test_empty_result_shows_its_image(tmp_path):
    predictions = deepscan.predict_tile(write_tile(tmp_path / "empty.tif"), model=BlobDetector())
    assert (
        deepscan.plot(predictions, color_by="score").axes[0].get_title() == "empty.tif\n0 objects"
    )


def test_class_map_is_overlaid_on_its_image(tmp_path):
    image = np.full((3, 100, 100), 60, np.uint8)
    image[1], image[0, :, 75:] = 100, 200
    raster, classes = scenes.write_raster(tmp_path / "a.tif", image), tmp_path / "classes.tif"
    deepscan.predict_to_file(
        raster, classes, model=BrightestBandSegmenter(), label_dict={"soil": 0, "leaf": 1}
    )
    figure = deepscan.plot(classes)
    assert {"soil (25.0%)", "leaf (75.0%)"} <= set(get_texts(figure))
    assert_colors(figure, {(90, 50): (225, 156, 44), (40, 50): (44, 150, 148)})
    wider = write_tile(tmp_path / "wider.tif", transform=scenes.TRANSFORM @ Affine.scale(2))
    expected = {(45, 25): (128, 115, 25), (20, 25): (25, 109, 128), (80, 25): (25, 25, 25)}
    assert_colors(deepscan.plot(classes, wider), expected)


def test_invalid_arguments_raise_specific_errors(raster):
    for error, message, predictions, options in (
        (InputError, "names no image", create_box_table(SQUARES, ""), {}),
        (
            InputError,
            "Cannot find the raster 'gone.tif'",
            create_box_table(SQUARES, "gone.tif"),
            {},
        ),
        (InputError, "not a class map", raster, {}),
        (
            SettingsError,
            "color_by='score'",
            create_box_table(SQUARES, raster),
            {"color_by": "score"},
        ),
        (
            OutputError,
            r"End it in \.png",
            create_box_table(SQUARES, raster),
            {"output": "out.gpkg"},
        ),
    ):
        with pytest.raises(error, match=message):
            deepscan.plot(predictions, **options)


def test_plots_are_outlined_instead_of_aoi(raster):
    predictions = deepscan.predict_tile(
        raster, model=BlobDetector(), aoi=create_map_features([(5, 5, 45, 45)])
    )
    edges = [(x, y / 4) for x in (45, 70) for y in range(40, 60)]
    for plots, outlined_index in (
        (None, 0),
        (create_map_features([(70, 5, 95, 30)]).to_crs(4326), 1),
    ):
        is_white = get_colors_at(deepscan.plot(predictions, plots=plots), *edges).min(axis=1) > 200
        assert is_white.reshape(2, -1).any(axis=1).tolist() == [
            outlined_index == 0,
            outlined_index == 1,
        ]
    with pytest.raises(SettingsError, match="Give the result first"):
        deepscan.plot(raster, predictions)
