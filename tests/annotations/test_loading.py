"""COCO and Pascal VOC, the lookup of their images, and invalid files."""

import json

import pytest

import deepscan
from deepscan.errors import InputError
from tests import scenes

VOC_OBJECT = (
    "<object><name>Dead</name><part><name>top</name><bndbox><xmin>0</xmin></bndbox></part>"
    "<bndbox><ymin>20</ymin><xmin>10</xmin><xmax>30.5</xmax><ymax>40</ymax></bndbox></object>"
)


def write_image(path):
    return scenes.write_raster(path, scenes.draw_boxes(width=60, height=60))


def write_voc(path, name, objects=VOC_OBJECT):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"<annotation><filename>{name}</filename>{objects}</annotation>")
    return path


def read_coco(directory, **annotation):
    document = {
        "images": [{"id": 7, "file_name": "a.tif"}, {"id": 8, "file_name": "b.tif"}],
        "categories": [{"id": 3, "name": "Bird"}],
        "annotations": [{"image_id": 7, "category_id": 3, **annotation}],
    }
    (directory / "coco.json").write_text(json.dumps(document))
    return deepscan.read_annotations(directory / "coco.json")


@pytest.mark.parametrize("extra", [{}, {"segmentation": []}, {"segmentation": [[]]}])
def test_coco_bbox_is_converted_to_corners(tmp_path, extra):
    frame = read_coco(tmp_path, bbox=[10, 20, 30, 40], **extra)
    assert frame.drop(columns="geometry").to_numpy().tolist() == [["a.tif", 10, 20, 40, 60, "Bird"]]
    assert frame.attrs["empty_images"] == ["b.tif"]


def test_coco_parses_polygons_masks_and_keypoints(tmp_path):
    assert (
        read_coco(tmp_path, segmentation=[[0, 0, 10, 0, 0, 10], [20, 0, 22, 0, 22, 2]]).area[0]
        == 52
    )
    # Columns 2 to 4 of a 20 px square: rows 3 to 9, 3 to 7 and 3 to 9.
    for counts in ([43, 6, 14, 4, 16, 6, 311], "[16>N22W9"):
        mask = read_coco(tmp_path, segmentation={"size": [20, 20], "counts": counts}).geometry[0]
        assert (mask.bounds, mask.area) == ((2, 3, 5, 9), 16)
    assert read_coco(tmp_path, keypoints=[4, 5, 2])[["x", "y"]].to_numpy().tolist() == [[4, 5]]
    assert read_coco(tmp_path, bbox=[1, 2, 3, 4], iscrowd=1).empty


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({}, "'bbox' is missing"),
        ({"bbox": [1, 2, None, 4]}, r"should be \[x, y, width, height\]"),
        ({"bbox": [1, 2, 3, 4], "image_id": 9}, "image_id 9 is not among"),
        ({"bbox": [1, 2, 3, 4], "category_id": 0}, "category_id '0' is not among"),
    ],
)
def test_invalid_coco_annotation_is_rejected(tmp_path, annotation, message):
    with pytest.raises(InputError, match=f"annotation 1: .*{message}"):
        read_coco(tmp_path, **annotation)


def test_voc_without_objects_marks_image_empty(tmp_path):
    without_objects = deepscan.read_annotations(write_voc(tmp_path / "a.xml", "a.tif", ""))
    assert len(without_objects) == 0 and without_objects.attrs["empty_images"] == ["a.tif"]
    with_object = deepscan.read_annotations(write_voc(tmp_path / "b.xml", "b.tif"))
    assert with_object.drop(columns="geometry").to_numpy().tolist() == [
        ["b.tif", 10, 20, 30.5, 40, "Dead"]
    ]
    assert list(without_objects.columns) == list(with_object.columns)


def test_voc_directory_resolves_image_paths(tmp_path):
    a, b, c = (write_image(tmp_path / "JPEGImages" / name) for name in ("a.tif", "b.tif", "c.tif"))
    write_voc(tmp_path / "Annotations" / "a.xml", r"C:\Users\me\A.TIF")
    write_voc(tmp_path / "Annotations" / "b.xml", "b.tif", "")
    (tmp_path / "Annotations" / "a.tif.aux.xml").write_text("<PAMDataset/>")
    frame = deepscan.read_annotations(tmp_path / "Annotations")
    assert (frame["image_path"].tolist(), frame.attrs["empty_images"]) == ([a], [b])
    renamed = write_voc(tmp_path / "JPEGImages" / "c.xml", "old name.tif")
    assert deepscan.read_annotations(renamed)["image_path"].tolist() == [c]


def test_image_argument_locates_and_filters_rasters(tmp_path, caplog):
    a, b = (
        write_image(tmp_path / "rgb" / "2019" / "a.tif"),
        write_image(tmp_path / "rgb" / "2020" / "a.tif"),
    )
    labels = tmp_path / "labels.csv"
    labels.write_text("image_path,x,y\n2020/a.tif,1,1\n2019/a.tif,2,2\n")
    assert deepscan.read_annotations(labels)["image_path"][0] == "2020/a.tif"
    assert "Cannot find the labelled images" in caplog.text
    assert deepscan.read_annotations(labels, tmp_path / "rgb")["image_path"].tolist() == [b, a]
    assert deepscan.read_annotations(labels, a)["x"].tolist() == [2]
    labels.write_text("image_path,x,y\na.tif,1,1\n")
    with pytest.raises(InputError, match="ambiguous"):
        deepscan.read_annotations(labels, tmp_path / "rgb")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", "<annotation>", "not valid XML"),
        ("a.xml", "<annotations/>", "not Pascal VOC"),
        ("a.xml", "<annotation><object/></annotation>", "object 1: <bndbox> needs 4 numbers"),
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[]", "neither COCO"),
        ("a.gpkg", "text", "as a GIS file"),
        ("a.xlsx", "", "workbook"),
        ("a.tif", "", "is an image"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        deepscan.read_annotations(tmp_path / name)


def test_neon_csv_matches_neon_shapefile(shared):
    neon = shared / "data" / "neon"
    counts = deepscan.read_annotations(neon / "test").groupby("image_path").size()
    assert sorted(counts) == [33, 37, 574]
    table = deepscan.read_annotations(neon / "train" / "annotations.csv")
    scores = deepscan.evaluate(table[table["site"] == "MLBS"], neon / "gis" / "train_MLBS.shp")
    assert (scores.tp, scores.fp, scores.fn) == (732, 0, 0)
