"""YOLO text files and dataset layouts."""

from pathlib import Path

import pytest

import deepscan
from deepscan.annotations.annotation_set import list_labeled_images
from deepscan.annotations.reader import read_splits
from deepscan.errors import InputError
from tests import scenes
from tests.annotations.fixtures import BOX, YOLO_LINE, write_files
from tests.detectors import BlobDetector

#: For each layout: a split's image directory, its label directory, and the dataset's other files.
LAYOUTS = {
    "ultralytics": (
        "images/{}",
        "labels/{}",
        {"data.yaml": "path: ../gone\ntrain: images/train\nval: [images/valid]\nnames:\n  0: Oak"},
    ),
    "moved": (
        "images/{}",
        "labels/{}",
        {"oaks.yml": "train: /old/images/train\nval: D:\\old\\images\\valid\ntest:\nnames: [Oak]"},
    ),
    "roboflow": (
        "{}/images",
        "{}/labels",
        {"data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['Oak']"},
    ),
    "lists": (
        "images/{}",
        "labels/{}",
        {
            "data.yaml": "path: .\nTrain: train.txt\nValidation: val.txt\nnames: {0: Oak}",
            "train.txt": "./images/train/a.png\ndata/images/train/b.png\nimages/train/c.png\n",
            "val.txt": "./images/valid/a.png\n",
        },
    ),
    "darknet": (
        "obj_{}_data",
        "obj_{}_data",
        {
            "obj.data": "train = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names",
            "obj.names": "Oak\n",
            "train.txt": "".join(f"data/obj_train_data/{name}.png\n" for name in "abc"),
            "valid.txt": "data/obj_valid_data/a.png\n",
        },
    ),
    "no yaml": ("images/{}", "labels/{}", {"classes.txt": "Oak\n", "notes.json": {}}),
    "side by side": ("{}", "{}", {"classes.txt": "Oak\n", "README.txt": "About oaks"}),
}


def write_dataset(root, layout="ultralytics"):
    images, labels, files = LAYOUTS[layout]
    photos = [f"{images.format('train')}/{name}.png" for name in "abc"]
    photos.append(f"{images.format('valid')}/a.png")
    train, valid = labels.format("train"), labels.format("valid")
    texts = {f"{train}/a.txt": YOLO_LINE, f"{train}/b.txt": "", f"{valid}/a.txt": YOLO_LINE}
    write_files(root, files | texts | dict.fromkeys(photos))
    return [str(root / name) for name in photos]


def read_single_file(root, text, yaml="names: [Oak, no]"):
    write_files(root, {"images/a.png": None, "labels/a.txt": text, "data.yaml": yaml})
    return deepscan.read_annotations(root)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_same_rows_and_splits(tmp_path, layout, caplog):
    a, b, c, validation_image = write_dataset(tmp_path, layout)
    frame = deepscan.read_annotations(tmp_path)
    rows = [[a, *BOX, "Oak", "train"], [validation_image, *BOX, "Oak", "valid"]]
    assert frame.drop(columns="geometry").to_numpy().tolist() == rows
    (message,) = caplog.messages
    assert "1 images have no text file" in message
    for source in (tmp_path, frame):
        assert list(map(list_labeled_images, read_splits(source))) == [
            [a, b, c],
            [validation_image],
        ]


@pytest.mark.parametrize("name", ["val.txt", "labels/valid", "images/valid", "labels/valid/a.txt"])
def test_single_split_is_read_without_validation(tmp_path, name):
    validation_image = write_dataset(tmp_path, "lists")[-1]
    frame, validation = read_splits(tmp_path / name)
    assert frame.drop(columns="geometry").to_numpy().tolist() == [[validation_image, *BOX, "Oak"]]
    assert validation is None


def test_lines_parse_as_boxes_polygons_and_scores(tmp_path):
    diamond, triangle = "0.5 0.1 0.6 0.3 0.5 0.5 0.4 0.3", "0 0 0.1 0 0 0.2"
    frame = read_single_file(
        tmp_path, f"1 .2 .25 .2 .3 0.9\n\n0 {diamond}\n0 {triangle} 0.4\n0 {triangle}"
    )
    assert frame.area.tolist() == [1200, 800, 200, 200]
    assert frame["label"].tolist() == ["no", "Oak", "Oak", "Oak"]
    assert frame["score"].fillna(-1).tolist() == [0.9, -1, 0.4, -1]


def test_keypoints_are_not_parsed_as_polygon(tmp_path, caplog):
    frame = read_single_file(
        tmp_path, "0 .2 .25 .2 .3 .1 .1 .2 .3", "names: [Oak]\nkpt_shape: [2, 2]"
    )
    scenes.assert_boxes(frame, [BOX], 0)
    assert "left out the keypoints of 1" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 .5 .5 .1 .1", "line 1: class 2 is not among the 2"),
        (YOLO_LINE + "0 40 25 40 30", "line 2: 40 is not a fraction"),
        ("0 .5 .5 .1", "a YOLO line is"),
        ("0 .5 .5 nan .1", "'nan' is not a number"),
        ("0 .5 .5 -.1 .1", "negative"),
    ],
)
def test_invalid_line_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_single_file(tmp_path, text)


def test_yaml_download_script_is_not_executed(tmp_path, caplog):
    yaml = f"train: images\nval: images\ntest: gone\nnc: 1\ndownload: touch {tmp_path}/ran"
    frame = read_single_file(tmp_path, YOLO_LINE, yaml)
    assert frame[["label", "split"]].to_numpy().tolist() == [["0", "train"]]
    assert not (tmp_path / "ran").exists()
    for message in ("1 images of valid are in train too", "left out test", "so they are numbers"):
        assert message in caplog.text


def test_image_argument_locates_separate_images(tmp_path, caplog):
    names = ["out/labels/a.b.txt", "out/labels/1f2e3d4c-plot_7.txt", "out/labels/gone.txt"]
    write_files(
        tmp_path, dict.fromkeys(names, YOLO_LINE) | {"rgb/a.b.png": None, "rgb/plot 7.jpg": None}
    )
    with pytest.raises(InputError, match="fractions of their images"):
        deepscan.read_annotations(tmp_path / "out")
    frame = deepscan.read_annotations(tmp_path / "out", tmp_path / "rgb")
    assert [Path(name).name for name in frame["image_path"]] == ["plot 7.jpg", "a.b.png"]
    scenes.assert_boxes(frame, [BOX] * 2, 0)
    assert "left out the labels of 1 images" in caplog.text


def test_yolo_files_serve_as_labels_or_predictions(tmp_path):
    write_files(tmp_path, {"rgb/a.png": None, "labels/a.txt": YOLO_LINE})
    detections = deepscan.predict_tile(tmp_path / "rgb", model=BlobDetector())
    assert deepscan.evaluate(detections, tmp_path / "labels").f1 == 1
    assert deepscan.evaluate(tmp_path / "labels", detections, image=tmp_path / "rgb").f1 == 1
    figure = deepscan.plot(tmp_path / "labels", image=tmp_path / "rgb")
    (plotted_path,) = (
        path for group in figure.axes[0].collections[-1:] for path in group.get_paths()
    )
    assert tuple(plotted_path.get_extents().extents) == pytest.approx(BOX)


def test_uppercase_suffixes_and_upload_prefixes_are_matched(tmp_path):
    stems = ["1f2e3d4c-plot", "9a8b7c6d-plot"]
    write_files(tmp_path, {f"labels/{stem}.TXT": YOLO_LINE for stem in stems})
    write_files(tmp_path, {f"rgb/{stem}.JPG": None for stem in stems})
    frame = deepscan.read_annotations(tmp_path / "labels", tmp_path / "rgb")
    assert [Path(name).stem for name in frame["image_path"]] == stems
