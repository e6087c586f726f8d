"""Everything that a file declares about an object is either read or reported in a warning."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import shapely
from affine import Affine

import deepscan
from deepscan.errors import InputError
from tests import scenes
from tests.detectors import BlobDetector

VOC_BOX = "<bndbox><xmin>10</xmin><ymin>40</ymin><xmax>90</xmax><ymax>60</ymax></bndbox>"


@pytest.fixture(autouse=True)
def rasters(tmp_path):
    return [
        scenes.write_raster(tmp_path / f"{name}.tif", scenes.draw_boxes([], 100, 100))
        for name in "ab"
    ]


@pytest.fixture
def write_coco(tmp_path):
    def write_file(*items, images="a", **category):
        document = {
            "images": [{"id": name, "file_name": f"{name}.tif"} for name in images],
            "categories": [{"id": 1, "name": "Seal", **category}],
            "annotations": [{"image_id": "a", "category_id": 1, **item} for item in items],
        }
        (tmp_path / "a.json").write_text(json.dumps(document))
        return tmp_path / "a.json"

    return write_file


@pytest.fixture
def write_voc(tmp_path):
    def write_file(*items):
        objects = "".join(f"<object><name>Seal</name>{item}</object>" for item in items)
        (tmp_path / "a.xml").write_text(f"<annotation>{objects}</annotation>")
        return tmp_path / "a.xml"

    return write_file


def build_tags(**values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def build_cvat_attributes(**values):
    return build_tags(
        attributes="".join(
            build_tags(attribute=build_tags(name=k, value=v)) for k, v in values.items()
        )
    )


def build_crowd_mask(box):
    pixels = (scenes.draw_boxes([box], 100, 100)[0] > 128).T.ravel()
    runs = np.diff([0, *np.flatnonzero(np.diff(pixels, prepend=False)), pixels.size])
    return {"segmentation": {"size": [100, 100], "counts": runs.tolist()}, "iscrowd": 1}


def test_rotated_box_is_equal_in_each_format(write_coco, write_voc):
    # A clockwise rotation by atan(3 / 4) moves the right end of the box down.
    expected = shapely.Polygon([(24, 18), (88, 66), (76, 82), (12, 34)])
    radians = np.arctan2(3, 4)
    degrees = np.degrees(radians)
    vertex_tags = {
        f"{'xy'[i % 2]}{i // 2}": v for i, v in enumerate([24, 18, 88, 66, 76, 82, 12, 34])
    }
    for write_file, item in [
        (write_coco, {"bbox": [10, 40, 80, 20], "attributes": {"rotation": degrees}}),
        (write_coco, {"bbox": [10, 40, 80, 20], "rotation": degrees}),
        (
            write_coco,
            {"segmentation": [list(vertex_tags.values())], "attributes": {"rotation": degrees}},
        ),
        (write_voc, VOC_BOX + build_cvat_attributes(rotation=degrees)),
        (write_voc, VOC_BOX.replace("<xmin>", build_tags(rotation=degrees) + "<xmin>")),
        (write_voc, build_tags(robndbox=build_tags(cx=50, cy=50, w=80, h=20, angle=radians))),
        (write_voc, build_tags(robndbox=build_tags(cx=50, cy=50, w=80, h=20, angle=degrees))),
        (write_voc, build_tags(bndbox=build_tags(**vertex_tags))),
        (write_voc, VOC_BOX + build_tags(polygon=build_tags(**vertex_tags))),
        (
            write_voc,
            build_tags(
                polygon="".join(
                    build_tags(pt=build_tags(x=x, y=y)) for x, y in expected.exterior.coords
                )
            ),
        ),
    ]:
        labels = deepscan.read_annotations(write_file(item))
        for frame in (labels, deepscan.read_annotations(labels)):
            assert frame.geometry[0].hausdorff_distance(expected) < 1e-5, item


def test_angle_column_is_ignored_with_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("xmin,ymin,xmax,ymax,angle\n1,2,3,4,0\n5,6,7,8,1.2\n")
    assert deepscan.read_annotations(tmp_path / "a.csv")["angle"].tolist() == [0, 1.2]
    assert "1 boxes have a value for angle, and are not rotated" in caplog.text


def test_voc_attributes_become_columns(write_voc, caplog):
    first = (
        VOC_BOX
        + build_tags(difficult=1, pose="Left", confidence=0.5)
        + build_cvat_attributes(tag="007", label="x")
    )
    second = build_tags(
        difficult=0, bndbox=build_tags(xmin=1, ymin=1, xmax=5, ymax=5), part=VOC_BOX
    )
    labels = deepscan.read_annotations(write_voc(first, second, VOC_BOX + build_tags(deleted=1)))
    assert labels["difficult"].tolist() == [1, 0]
    columns = ["label", "pose", "score", "tag", "attribute_label"]
    assert labels.loc[0, columns].tolist() == ["Seal", "Left", 0.5, "007", "x"]
    assert "left out the <part> of 1 objects" in caplog.text


def test_coco_scores_and_attributes_become_columns(write_coco):
    true_positive = {
        "bbox": [1, 1, 9, 9],
        "score": 0.9,
        "attributes": {"occluded": True, "age": "pup"},
    }
    path = write_coco(true_positive, {"bbox": [50, 50, 9, 9], "score": 0.2})
    labels = deepscan.read_annotations(path)
    assert labels.loc[0, ["score", "occluded", "age"]].tolist() == [0.9, True, "pup"]
    scores = deepscan.evaluate(path, labels[:1])
    assert (scores.best_score_thresh, scores.best_f1) == (0.9, 1)


@pytest.mark.parametrize("extra", [{}, {"attributes": {"occluded": False}}])
def test_masks_are_objects_if_all_are_marked_as_crowds(write_coco, extra):
    boxes = [(0, 0, 10, 20), (30, 40, 50, 45), (90, 70, 100, 100)]
    labels = deepscan.read_annotations(
        write_coco(*(build_crowd_mask(box) | extra for box in boxes))
    )
    scenes.assert_boxes(labels, boxes, 0)
    assert labels.area.tolist() == [200, 100, 300]


def test_image_with_only_crowd_is_skipped(write_coco, rasters, caplog):
    crowd, single = build_crowd_mask((0, 0, 50, 50)), {"bbox": [1, 1, 5, 5], "image_id": "b"}
    detections = pd.DataFrame({"x": 3, "y": 3, "image_path": rasters})
    scores = deepscan.evaluate(detections, write_coco(crowd, single, images="ab"))
    assert (scores.tp, scores.fp, scores.unlabelled_images) == (1, 0, rasters[:1])
    assert "left out 1 crowd regions" in caplog.text
    for images in ("a", "ab"):
        with pytest.raises(InputError, match="only crowds"):
            deepscan.read_annotations(write_coco(crowd, images=images), rasters[0])


def test_coco_keypoints_depend_on_skeleton_and_box(write_coco, caplog):
    item = {"keypoints": [0, 0, 0, 10, 20, 2, 30, 40, 1]}
    points = deepscan.read_annotations(write_coco(item))
    assert points[["x", "y"]].to_numpy().tolist() == [[10, 20], [30, 40]]
    skeleton_center = deepscan.read_annotations(write_coco(item, skeleton=[[1, 2], [2, 3]]))
    assert skeleton_center[["x", "y"]].to_numpy().tolist() == [[20, 30]]
    with_box = deepscan.read_annotations(write_coco(item | {"bbox": [5, 5, 40, 40]}))
    scenes.assert_boxes(with_box, [(5, 5, 45, 45)])
    assert "several keypoints" in caplog.messages[0]
    assert "skeletons" in caplog.messages[1]
    assert "left out the keypoints of 1 objects" in caplog.messages[2]


@pytest.mark.parametrize("header", ["species", "Species Name", "taxonID", "class_id", "SPP"])
def test_label_column_is_inferred_from_header(rasters, header, caplog):
    table = pd.DataFrame({"x": [1, 2], "y": 1, "site": "A", header: ["ACRU", "QUAL"]})
    labels = deepscan.read_annotations(table, rasters[0])
    assert labels["label"].tolist() == labels[header].tolist() == ["ACRU", "QUAL"]
    assert f"the classes come from {header}" in caplog.text
    assert set(deepscan.read_annotations(table, label_column="label")["label"]) == {"Tree"}


def test_candidate_label_column_is_suggested(rasters, caplog):
    table = pd.DataFrame({"x": [1, 2], "y": 1, "site": "A", "Art": ["Eiche", "Buche"]})
    assert set(deepscan.read_annotations(table, rasters[0])["label"]) == {"Tree"}
    assert "If the classes are in Art, name it as label_column" in caplog.text
    with_label_column = deepscan.read_annotations(
        table.rename(columns={"Art": "Class"}), label_column="class"
    )
    assert with_label_column["label"].tolist() == ["Eiche", "Buche"]


def test_long_wkt_restores_csv_field_size_limit(tmp_path):
    outline = shapely.Point(50, 50).buffer(40, quad_segs=2000)
    pd.DataFrame({"geometry": [outline.wkt]}).to_csv(tmp_path / "a.csv")
    code = (
        "import csv, deepscan; before = csv.field_size_limit(); "
        "print(round(deepscan.read_annotations('a.csv').area[0]), csv.field_size_limit() - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split() == [
        b"5027",
        b"0",
    ]


@pytest.mark.parametrize("decimal_mark", ".,")
def test_plot_csv_in_degrees_skips_totals_row(tmp_path, decimal_mark, caplog):
    georeference = {"crs": "EPSG:4326", "transform": Affine(1e-6, 0, -82.03105, 0, -1e-6, 29.64505)}
    raster = scenes.write_raster(
        tmp_path / "c.tif", scenes.draw_boxes([(40, 40, 60, 60)], 100, 100), **georeference
    )
    text = "plot;longitude;latitude\nA;-82.031;29.645\nTotal;-82.031;29.645\n"
    (tmp_path / "plots.csv").write_text(text.replace(".", decimal_mark))
    detections = deepscan.predict_tile(raster, model=BlobDetector(), progress=False)
    table = deepscan.summarize(detections, plots=tmp_path / "plots.csv", plot_radius=3)
    assert table[["plot", "count"]].to_numpy().tolist() == [["A", 1]]
    assert "left out 1 rows of totals" in caplog.text
