"""Detections across window seams, through `predict_tile`."""

import logging

import numpy as np
import pytest
import shapely
import torch
from pandas.testing import assert_frame_equal
from rasterio import features
from torch import nn

import deepscan
from deepscan.demo import draw_forest
from tests.detectors import (
    BlobDetector,
    OracleDetector,
    as_boxes,
    build_output,
    draw_coordinate_image,
)
from tests.scenes import assert_boxes, draw_boxes


def predict_boxes(boxes, width=1200, height=1200, **settings):
    return deepscan.predict_tile(
        image=draw_boxes(boxes, width, height), model=BlobDetector(), **settings
    )


def test_merge_prefers_complete_box_to_higher_scoring_fragment():
    assert_boxes(predict_boxes([(395, 170, 455, 230)]), [(395, 170, 455, 230)], tolerance=0)


@pytest.mark.parametrize("offset", range(0, 120, 7))
def test_neighbors_stay_separate_and_long_box_is_merged(offset):
    x = 320 + offset
    boxes = [
        (x, 100, x + 40, 140),
        (x, 142, x + 40, 182),
        (x - 10, 250, x + 30, 290),
        (x + 32, 250, x + 72, 290),
        (100 + offset, 330 + offset, 1000 + offset, 360 + offset),
    ]
    assert_boxes(predict_boxes(boxes), boxes, tolerance=0)


@pytest.mark.parametrize("overlap", [0, 0.003, 0.05, 0.5])
def test_object_on_corner_of_four_windows_is_merged(overlap):
    boxes = [(360, 350, 430, 440), (700, 20, 800, 60), (802, 20, 850, 60)]
    assert_boxes(predict_boxes(boxes, patch_overlap=overlap), boxes, tolerance=0)


@pytest.mark.parametrize("bounds", [(100, 100, 140, 140), (370, 370, 420, 420)])
def test_coincident_objects_of_two_classes_stay_separate(bounds):
    model = OracleDetector([shapely.box(*bounds)] * 2, labels=[0, 1])
    detections = deepscan.predict_tile(image=draw_coordinate_image(1200, 1200), model=model)
    assert_boxes(detections, [bounds, bounds])
    assert sorted(detections.label) == ["0", "1"]


class WidthLabelingDetector(BlobDetector):
    def find(self, bright):
        detections = super().find(bright)
        detections["labels"] = (detections["boxes"][:, 2] - detections["boxes"][:, 0] > 30).long()
        return detections


def test_merge_keeps_label_of_best_detection():
    detections = deepscan.predict_tile(
        image=draw_boxes([(385, 170, 455, 230)]),
        model=WidthLabelingDetector(),
        label_dict={"Bush": 0, "Tree": 1},
    )
    assert_boxes(detections, [(385, 170, 455, 230)])
    assert list(detections.label) == ["Tree"]


@pytest.mark.parametrize(
    ("width", "height", "box"),
    [
        (1200, 1200, (1160, 1160, 1200, 1200)),
        (100, 80, (30, 20, 60, 50)),
        (5000, 30, (2650, 5, 2690, 25)),
    ],
)
def test_raster_borders_and_extreme_shapes_are_covered(width, height, box):
    assert_boxes(predict_boxes([box], width, height), [box], tolerance=0)


def test_dense_window_is_complete_and_detection_limit_logs_warning(caplog):
    dots = [(x, y, x + 6, y + 6) for x in range(5, 400, 20) for y in range(5, 400, 20)]
    assert_boxes(predict_boxes(dots, 400, 400), dots)

    class CappedDetector(BlobDetector):
        detections_per_img = 100

        def find(self, bright):
            return {key: column[:100] for key, column in super().find(bright).items()}

    with caplog.at_level(logging.WARNING):
        deepscan.predict_tile(image=draw_boxes(dots, 400, 400), model=CappedDetector())
    assert "limit of 100" in caplog.text and "detections_per_img" in caplog.text


def test_unmatched_detection_at_window_edge_is_dropped():
    class EdgeArtifactDetector(nn.Module):
        def forward(self, images):
            return [build_output("boxes", as_boxes([(392, 100, 400, 130)])) for _ in images]

    detections = deepscan.predict_tile(
        image=draw_boxes(width=780, height=400), model=EdgeArtifactDetector()
    )
    assert_boxes(detections, [(772, 100, 780, 130)])  # No other window covers the raster's border.


def generate_overlapping_boxes(seed, count=300, side=1500):
    """Return boxes that overlap each other freely, as crowns do."""
    rng = np.random.default_rng(seed)
    minima = rng.integers(0, side - 90, (count, 2))
    return np.hstack([minima, minima + rng.integers(12, 90, (count, 2))])


@pytest.mark.parametrize(
    ("seed", "size", "overlap"), [(0, 400, 0.05), (1, 256, 0.1), (2, 500, 0.25), (3, 80, 0.2)]
)
def test_oracle_boxes_are_recovered_exactly(seed, size, overlap):
    boxes = generate_overlapping_boxes(seed)
    detections = deepscan.predict_tile(
        image=draw_coordinate_image(1500, 1500),
        model=OracleDetector(shapely.box(*boxes.T)),
        patch_size=size,
        patch_overlap=overlap,
    )
    assert_boxes(detections, boxes, tolerance=0)


@pytest.mark.parametrize(("size", "overlap"), [(200, 0), (256, 0.1), (400, 0.05)])
def test_oracle_points_are_returned_once(size, overlap):
    xy = np.unique(np.random.default_rng(size).integers(0, 166, (900, 2)) * 6 + 0.5, axis=0)
    detections = deepscan.predict_tile(
        image=draw_coordinate_image(1000, 1000),
        model=OracleDetector(shapely.points(xy), "points"),
        patch_size=size,
        patch_overlap=overlap,
    )
    assert sorted(detections[["x", "y"]].to_numpy().tolist()) == xy.tolist()
    assert set(detections.geom_type) == {"Point"}


@pytest.mark.parametrize("kind", ["polygons", "masks"])
@pytest.mark.parametrize("overlap", [0, 0.05])
def test_polygons_keep_holes_and_match_by_outline(kind, overlap):
    ring = shapely.Point(390, 390).buffer(90).difference(shapely.Point(390, 390).buffer(50))
    shapes = [
        ring,
        shapely.Point(390, 390).buffer(35),
        shapely.Polygon([(330, 600), (470, 600), (330, 700)]),
        shapely.Polygon([(474, 604), (474, 704), (334, 704)]),
    ]
    detections = deepscan.predict_tile(
        image=draw_coordinate_image(900, 900),
        model=OracleDetector(shapes, kind),
        patch_overlap=overlap,
    )
    assert len(detections) == 4 and detections.is_valid.all()
    for shape in shapes:
        assert detections.symmetric_difference(shape).area.min() < 0.04 * shape.area
    assert sorted(len(polygon.interiors) for polygon in detections.geometry) == [0, 0, 0, 1]


def test_oriented_boxes_are_accepted_as_corners():
    class OrientedBoxDetector(nn.Module):
        def forward(self, images):
            corners = torch.tensor([[[50.0, 10], [90, 50], [50, 90], [10, 50]]])
            return [build_output("polygons", corners) for _ in images]

    detections = deepscan.predict_tile(
        image=draw_boxes(width=300, height=300), model=OrientedBoxDetector()
    )
    assert list(detections.area) == [3200]
    assert_boxes(detections, [(10, 10, 90, 90)], tolerance=0)


@pytest.mark.parametrize(("size", "overlap"), [(400, 0.05), (300, 0.1), (512, 0.25), (800, 0.05)])
def test_oracle_boxes_of_real_crowns_are_recovered_exactly(shared, size, overlap):
    labels = deepscan.read_annotations(next((shared / "data/neon/test").glob("*YELL*.xml")))
    detections = deepscan.predict_tile(
        image=draw_coordinate_image(2299, 2472),
        model=OracleDetector(labels.geometry.to_numpy()),
        patch_size=size,
        patch_overlap=overlap,
    )
    assert_boxes(detections, labels.geometry.bounds.to_numpy(), tolerance=0)


def test_filtering_by_score_equals_predicting_with_higher_threshold(tmp_path):
    draw_forest(path := tmp_path / "forest.tif", side=600)
    settings = {"model": deepscan.load_model("crowns-v1"), "patch_size": 128, "patch_overlap": 0.2}
    all_rows = deepscan.predict_tile(path, score_thresh=0.02, **settings)
    row_counts = set()
    for threshold in (0.05, 0.2, 0.39, 0.5):
        detections = deepscan.predict_tile(path, score_thresh=threshold, **settings)
        assert_frame_equal(detections, all_rows[all_rows.score >= threshold].reset_index(drop=True))
        row_counts.add(len(detections))
    assert len(row_counts) == 4


class FixedMaskDetector(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.masks = torch.from_numpy(masks)

    def forward(self, images):
        count = len(self.masks)
        return [{"masks": self.masks, "scores": torch.ones(count), "labels": torch.arange(count)}]


@pytest.mark.parametrize("width", [22, 23, 24])
def test_mask_outlines_equal_gdal_polygonization(width):
    rng = np.random.default_rng(width)
    masks = rng.random((40, 20, width)) < np.linspace(0, 1, 40)[:, None, None] ** 2
    image = np.full((3, 20, width), 90, "u1") + masks[20]
    detections = deepscan.predict_tile(image, model=FixedMaskDetector(masks))
    assert len(detections) == masks.any(axis=(1, 2)).sum() and detections.is_valid.all()
    for label, outline in zip(detections["label"], detections.geometry, strict=True):
        mask = masks[int(label)]
        parts = [
            shapely.geometry.shape(part) for part, _ in features.shapes(mask.astype("u1"), mask)
        ]
        assert outline.equals(shapely.MultiPolygon(parts))
