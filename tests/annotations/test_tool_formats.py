"""Labelme, CVAT and Label Studio, split directories, and unsupported formats."""

import base64
import io
import math

import numpy as np
import pytest
import shapely
from PIL import Image

import deepscan
from deepscan.annotations.annotation_set import list_labeled_images
from deepscan.annotations.reader import read_splits
from deepscan.errors import InputError
from tests import scenes
from tests.annotations.fixtures import (
    BOX,
    STORED_BOX,
    build_cvat,
    build_labelme,
    build_studio_result,
    build_studio_task,
    write_exif_photo,
    write_files,
)

RECTANGLE = ("rectangle", [[60, 40], [20, 10]])
CVAT_BOX = '<box label="Oak" xtl="20" ytl="10" xbr="60" ybr="40"'
PERCENT = {"x": 10, "y": 10, "width": 20, "height": 30}
OAK = build_studio_result(**PERCENT, rectanglelabels=["Oak"])


def read_content(root, content, name="a.json"):
    write_files(root, {"a.png": None, name: content})
    return deepscan.read_annotations(root / name)


def get_bounds(frame):
    return frame[scenes.BOX_COLUMNS].to_numpy().round(3).tolist()


def test_labelme_parses_each_shape_type(tmp_path, caplog):
    png = io.BytesIO()
    Image.fromarray(np.array([[1, 1, 1], [1, 0, 0]], np.uint8)).save(png, "png")
    document = build_labelme(
        (*RECTANGLE, {"flags": {"dead": True}, "description": "leans", "group_id": 2}),
        ("point", [[30, 20]], {"group_id": 2}),
        ("circle", [[100, 50], [103, 54]]),
        ("mask", [[7, 8], [9, 9]], {"mask": base64.b64encode(png.getvalue()).decode()}),
        ("polygon", [[0, 0], [4, 0], [0, 4]], {"group_id": 0}),
        ("polygon", [[10, 0], [14, 0], [10, 4]], {"group_id": 0}),
        ("linestrip", [[0, 0], [5, 5], [9, 0]]),
    )
    frame = read_content(tmp_path, document)
    assert get_bounds(frame) == [[*BOX], [95, 45, 105, 55], [7, 8, 10, 10], [0, 0, 14, 4]]
    assert frame.area.tolist() == pytest.approx([1200, 25 * math.pi, 4, 16], rel=0.002)
    assert frame.loc[0, ["dead", "description", "group_id"]].tolist() == [True, "leans", 2]
    for message in ("left out 1 points", "1 groups of outlines", "left out 1 lines"):
        assert message in caplog.text


def test_labelme_directory_matches_images_by_stem(tmp_path):
    files = {
        "labels/a.json": build_labelme(("point", [[3, 4]]), image="..\\images\\a.png"),
        "labels/b.json": build_labelme(("point", [[5, 6]]), image="b.jpg"),
        "labels/c.json": build_labelme(image="c.png"),
    }
    images = [f"images/{name}.png" for name in "abc"]
    frame = deepscan.read_annotations(write_files(tmp_path, files | dict.fromkeys(images)))
    assert frame[["x", "y"]].to_numpy().tolist() == [[3, 4], [5, 6]]
    assert list_labeled_images(frame) == [str(tmp_path / name) for name in images]


def test_cvat_parses_each_shape_type(tmp_path, caplog):
    shapes = (
        f'{CVAT_BOX} occluded="1" rotation="30"><attribute name="height">7.5</attribute></box>'
        '<ellipse label="Oak" cx="100" cy="50" rx="20" ry="5" rotation="90"/>'
        '<polygon label="Ash" points="0,0;4,0;0,4"/>'
        '<mask label="Oak" rle="0, 4, 2" left="7" top="8" width="3" height="2"/>'
        f'{CVAT_BOX} outside="1"/><tag label="cloudy"/>'
    )
    frame = read_content(
        tmp_path, build_cvat(('name="a.png"', shapes), ('name="b.png"', "")), "a.xml"
    )
    assert get_bounds(frame)[1:] == [[95, 30, 105, 70], [0, 0, 4, 4], [7, 8, 10, 10]]
    # After a clockwise rotation, the top-left corner has the smallest y.
    top = min(frame.geometry[0].exterior.coords, key=lambda xy: xy[1])
    assert top == pytest.approx((30.1795, 2.0096), abs=1e-3)
    assert frame.geometry[3].intersects(shapely.Point(9.5, 8.5))  # Runs are row-major.
    assert frame.area[3] == 4 and frame.loc[0, ["occluded", "height"]].tolist() == [1, 7.5]
    assert frame.attrs["empty_images"] == ["b.png"] and "1 of <tag>" in caplog.text
    points = read_content(
        tmp_path, build_cvat(('name="a.png"', '<points points="1,2;3,4"/>')), "a.xml"
    )
    assert points[["x", "y"]].to_numpy().tolist() == [[1, 2], [3, 4]]


def test_cvat_subsets_become_splits(tmp_path):
    images = [(subset, "a.png", CVAT_BOX + "/>") for subset in ("Train", "Validation", "Test")]
    images.append(("Validation", "b.png", ""))
    names = [f"images/{subset}/{name}" for subset, name, _ in images]
    text = build_cvat(
        *((f'name="{name}" subset="{subset}"', shapes) for subset, name, shapes in images)
    )
    write_files(tmp_path, {"annotations.xml": text} | dict.fromkeys(names))
    assert deepscan.read_annotations(tmp_path)["split"].tolist() == ["train", "valid", "test"]
    train, valid, _, empty = (str(tmp_path / name) for name in names)
    assert list(map(list_labeled_images, read_splits(tmp_path))) == [[train], [valid, empty]]


@pytest.mark.parametrize("is_full_json", [True, False], ids=["JSON", "JSON-MIN"])
def test_label_studio_parses_each_shape_type(tmp_path, is_full_json):
    results = [
        build_studio_result("a", **PERCENT, rotation=90, rectanglelabels=["Oak"]),
        build_studio_result(
            "b", x=50, y=50, radiusX=10, radiusY=5, rotation=90, ellipselabels=["Ash"]
        ),
        build_studio_result("c", "outline", points=[[0, 0], [2, 0], [0, 4]]),
        build_studio_result("c", points=[[0, 0], [2, 0], [0, 4]], labels=["Elm"]),
    ]
    results[0]["value"]["x"] = 50
    row = {"image": "a.png", "annotation_id": 1}
    for result in results:
        region_fields = result["value"] | {"original_width": 200, "original_height": 100}
        row.setdefault(result["from_name"], []).append(region_fields)
    frame = read_content(tmp_path, [build_studio_task(*results) if is_full_json else row])
    assert get_bounds(frame) == [[70, 10, 100, 50], [95, 30, 105, 70], [0, 0, 4, 4]]
    assert frame["label"].tolist() == ["Oak", "Ash", "Elm"]


def test_label_studio_answers_become_columns(tmp_path):
    keypoint = {"x": 10, "y": 10, "width": 0.3}
    weather = {"id": "w", "from_name": "weather", "value": {"choices": ["sun"]}}
    results = (
        build_studio_result(**keypoint, keypointlabels=["Tern"]),
        build_studio_result(name="age", **keypoint, choices=["chick"]),
    )
    frame = read_content(tmp_path, [build_studio_task(*results, weather)])
    columns = ["x", "y", "label", "age", "weather"]
    assert frame[columns].to_numpy().tolist() == [[20, 10, "Tern", "chick", "sun"]]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("/data/upload/3/12345678-plot_7.png", "plot 7.png"),
        ("/data/upload/3/1f2e3d4c-plot.png", "images/1f2e3d4c-plot.png"),
        ("/data/local-files/?d=survey/day%201/a%2Bb.png", "day 1/a+b.png"),
        ("s3://bucket/survey/plot.png", "plot.png"),
    ],
)
def test_label_studio_url_resolves_to_local_image(tmp_path, url, name):
    frame = read_content(write_files(tmp_path, {name: None}), [build_studio_task(OAK, image=url)])
    assert frame["image_path"].tolist() == [str(tmp_path / name)]


def test_label_studio_selects_one_submitted_annotation(tmp_path, caplog):
    def build_annotation(label, day, **extra_keys):
        result = build_studio_result(**PERCENT, rectanglelabels=[label])
        return {"result": [result], "updated_at": f"2024-05-0{day}T10:00:00Z", **extra_keys}

    tasks = {
        "latest": [
            build_annotation("Oak", 2),
            build_annotation("Ash", 1),
            build_annotation("Elm", 3, was_cancelled=True),
        ],
        "truth": [build_annotation("Yew", 1, ground_truth=True), build_annotation("Ash", 2)],
        "empty": [{"result": []}],
        "skipped": [{"result": [], "was_cancelled": True}],
        "untouched": [],
    }
    rows = [
        {"data": {"img": f"{name}.png"}, "annotations": annotations}
        for name, annotations in tasks.items()
    ]
    frame = read_content(tmp_path, rows)
    assert (frame["label"].tolist(), frame.attrs["empty_images"]) == (["Oak", "Yew"], ["empty.png"])
    assert "left out 2 images" in caplog.text and "2 images have several" in caplog.text


@pytest.mark.parametrize("orientation", [3, 6, 7])
@pytest.mark.parametrize("name", ["a.txt", "a.json", "cvat.xml", "studio.json"])
def test_each_format_follows_exif_orientation(tmp_path, name, orientation):
    size, (left, top, right, bottom) = write_exif_photo(tmp_path / "a.jpg", orientation)
    x, y, w, h = np.array([left, top, right - left, bottom - top]) / np.tile(size, 2)
    box = f'<box xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>'
    result = build_studio_result(size=size, x=100 * x, y=100 * y, width=100 * w, height=100 * h)
    files = {
        "a.txt": f"0 {x + w / 2} {y + h / 2} {w} {h}",
        "a.json": build_labelme(
            ("rectangle", [[left, top], [right, bottom]]), image="a.jpg", size=size
        ),
        "cvat.xml": build_cvat(('name="a.jpg"', box), size=size),
        "studio.json": [build_studio_task(result, image="a.jpg")],
    }
    frame = deepscan.read_annotations(write_files(tmp_path, {name: files[name]}))
    scenes.assert_boxes(frame, [STORED_BOX], 1e-6)


def test_split_directories_accept_any_format(tmp_path):
    table = "image_path,xmin,ymin,xmax,ymax\na.png,20,10,60,40\nb.png,,,,\n"
    files = {
        "Train/a.json": build_labelme(RECTANGLE),
        "val/x.csv": table,
        "test/x.json": [build_studio_task(OAK)],
    }
    names = ["Train/a.png", "val/a.png", "val/b.png", "test/a.png"]
    train, valid = read_splits(write_files(tmp_path, files | dict.fromkeys(names)))
    paths = [str(tmp_path / name) for name in names]
    assert (list_labeled_images(train), list_labeled_images(valid)) == (paths[:1], paths[1:3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", "<annotations><track/></annotations>", "video tracks.*CVAT for images"),
        ("a.zip", "PK", "Unzip it"),
        ("mask.png", None, "Mask images.*COCO"),
        (
            "a.json",
            [build_studio_task(build_studio_result(rle=[0], brushlabels=["Oak"]))],
            "brush masks as COCO",
        ),
        (
            "a.json",
            build_labelme(("rectangle", [[1, None], [2, 3]])),
            "shape 1: None is not a number",
        ),
        (
            "a.xml",
            build_cvat(('name="a.png"', '<box xtl="1"/>')),
            "shape 1 of a.png: 'ytl' is missing",
        ),
    ],
)
def test_unsupported_or_malformed_content_is_rejected(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content, name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        pytest.param("a.json", {"a.png1": {"regions": [{"shape_attributes": {}}]}}, id="VIA JSON"),
        pytest.param("a.csv", "filename,region_shape_attributes\na.png,{}", id="VIA CSV"),
        pytest.param("a.json", {"objects": [{"geometryType": "rectangle"}]}, id="Supervisely"),
        pytest.param("a.ndjson", {"data_row": {}, "projects": {}}, id="Labelbox"),
        pytest.param(
            "a.json",
            [{"image": "a", "annotations": [{"label": "b", "coordinates": {}}]}],
            id="CreateML",
        ),
        pytest.param("a.txt", "10 10 30 10 30 30 10 30 ship 0", id="DOTA"),
        pytest.param("a.json", {"boxes": []}, id="unknown JSON"),
    ],
)
def test_unsupported_format_error_lists_supported_formats(tmp_path, name, content):
    with pytest.raises(InputError, match=rf"{name}.*Export COCO, YOLO, Pascal VOC, Labelme"):
        read_content(tmp_path, content, name)


def test_invalid_row_error_omits_supported_formats(tmp_path):
    with pytest.raises(InputError, match=r"which is not a number\.$"):
        read_content(tmp_path, "x,y\n1,two", "a.csv")


def test_splits_are_read_from_file_names_or_column(tmp_path):
    write_files(
        tmp_path, {f"{name}.csv": f"image_path,x,y\n{name}.png,1,2" for name in ("train", "val")}
    )
    assert list(map(list_labeled_images, read_splits(tmp_path))) == [["train.png"], ["val.png"]]
    write_files(tmp_path, {"all.csv": "image_path,x,y,split\na,1,2,\nb,1,2,Val\nc,1,2,test"})
    assert list(map(list_labeled_images, read_splits(tmp_path / "all.csv"))) == [["a"], ["b"]]


def test_declared_size_of_one_does_not_imply_normalized(tmp_path):
    assert get_bounds(read_content(tmp_path, build_labelme(RECTANGLE, size=(1, 1)))) == [[*BOX]]
