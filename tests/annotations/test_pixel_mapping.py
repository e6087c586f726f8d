"""Annotations drawn on a rotated or resized view of their raster."""

import json

import numpy as np
import pandas as pd
import pytest

import deepscan
from deepscan.errors import SettingsError
from tests import scenes
from tests.annotations.fixtures import STORED_BOX, write_exif_photo
from tests.detectors import BlobDetector


def write_coco(path, name, size, box):
    image = {"id": 1, "file_name": name, "width": size[0], "height": size[1]}
    item = {"image_id": 1, "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]]}
    path.write_text(json.dumps({"images": [image], "annotations": [item]}))


def write_voc(path, name, size, box):
    corners = "".join(f"<{k}>{v}</{k}>" for k, v in zip(scenes.BOX_COLUMNS, box, strict=True))
    path.write_text(
        f"<annotation><filename>{name}</filename><size><width>{size[0]}</width><height>{size[1]}"
        f"</height></size><object><name>Tree</name><bndbox>{corners}</bndbox></object></annotation>"
    )


def write_csv(path, name, size, box):
    row = ",".join(map(str, [name, *size, "Tree", *box]))
    path.write_text(f"filename,width,height,class,xmin,ymin,xmax,ymax\n{row}\n")


@pytest.fixture(
    params=[(write_coco, ".json"), (write_voc, ".xml"), (write_csv, ".csv")],
    ids=lambda param: param[1],
)
def write_labels(request, tmp_path):
    def write_file(name, size, box, stem="labels"):
        path = tmp_path / f"{stem}{request.param[1]}"
        path.parent.mkdir(exist_ok=True)
        request.param[0](path, name, size, box)
        return path

    return write_file


@pytest.mark.parametrize("orientation", range(1, 9))
def test_upright_annotations_map_to_stored_pixels(tmp_path, write_labels, orientation, caplog):
    path = write_labels("a.jpg", *write_exif_photo(tmp_path / "a.jpg", orientation))
    labels = deepscan.read_annotations(path)
    scenes.assert_boxes(labels, [STORED_BOX], 0)
    # Only a transposing orientation can be inferred from the declared size.
    assert ("drawn_on=raster" in caplog.text) == (orientation in (2, 3, 4))
    caplog.clear()
    scenes.assert_boxes(deepscan.read_annotations(labels), [STORED_BOX], 0)
    scenes.assert_boxes(deepscan.read_annotations(path, drawn_on="upright"), [STORED_BOX], 0)
    assert not caplog.text


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "A.JPG"])
def test_orientation_is_read_from_each_image_format(tmp_path, name):
    write_coco(tmp_path / "a.json", name, *write_exif_photo(tmp_path / name, 8))
    scenes.assert_boxes(deepscan.read_annotations(tmp_path / "a.json"), [STORED_BOX], 0)


def test_annotations_in_stored_pixels_are_unchanged(tmp_path, write_labels, caplog):
    write_exif_photo(tmp_path / "a.jpg", 6)
    write_exif_photo(tmp_path / "b.jpg", 3)
    scenes.assert_boxes(
        deepscan.read_annotations(write_labels("a.jpg", (120, 80), STORED_BOX)), [STORED_BOX], 0
    )
    as_stored = deepscan.read_annotations(
        write_labels("b.jpg", (120, 80), STORED_BOX), drawn_on="raster"
    )
    scenes.assert_boxes(as_stored, [STORED_BOX], 0)
    assert not caplog.text
    with pytest.raises(SettingsError, match="auto, upright or raster"):
        deepscan.read_annotations(as_stored, drawn_on="stored")


def test_table_without_image_size_infers_orientation(tmp_path, caplog):
    def read_box(box, **options):
        table = pd.DataFrame([box], columns=scenes.BOX_COLUMNS).assign(
            image_path=tmp_path / "a.jpg"
        )
        return deepscan.read_annotations(table, **options)

    right_box = (90, 20, 110, 50)  # Its upright y exceeds the stored height.
    scenes.assert_boxes(
        read_box(write_exif_photo(tmp_path / "a.jpg", 6, box=right_box)[1]), [right_box], 0
    )
    scenes.assert_boxes(
        read_box(write_exif_photo(tmp_path / "a.jpg", 6)[1], drawn_on="upright"), [STORED_BOX], 0
    )
    assert not caplog.text
    scenes.assert_boxes(read_box(STORED_BOX), [STORED_BOX], 0)
    assert "EXIF orientation" in caplog.text and "drawn_on=upright" in caplog.text


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("scale", [(0.5, 0.5), (20, 20), (0.5, 0.6)])
def test_annotations_on_resized_copy_are_rescaled(
    tmp_path, write_labels, orientation, scale, caplog
):
    size, box = write_exif_photo(tmp_path / "a.jpg", orientation)
    path = write_labels(
        "a.jpg", np.multiply(size, scale).tolist(), np.multiply(box, scale * 2).tolist()
    )
    labels = deepscan.read_annotations(path)
    scenes.assert_boxes(labels, [STORED_BOX], 1e-6)
    assert "scaled to fit" in caplog.text and not {"width", "image_width"} & set(labels)


@pytest.mark.parametrize(
    ("size", "message"), [((10, 10), "is ignored"), ((80, 120), "are swapped")]
)
def test_inconsistent_declared_size_is_ignored(tmp_path, size, message, caplog):
    write_exif_photo(tmp_path / "a.jpg")
    write_voc(tmp_path / "a.xml", "a.jpg", size, STORED_BOX)
    scenes.assert_boxes(deepscan.read_annotations(tmp_path / "a.xml"), [STORED_BOX], 0)
    assert message in caplog.text


@pytest.mark.parametrize("size", [(20, 30), (4, 17), (40.5, 60)])
def test_object_size_columns_are_not_image_size(tmp_path, size, caplog):
    write_exif_photo(tmp_path / "a.jpg")
    write_csv(tmp_path / "a.csv", "a.jpg", size, STORED_BOX)
    labels = deepscan.read_annotations(tmp_path / "a.csv")
    scenes.assert_boxes(labels, [STORED_BOX], 0)
    assert labels["height"].tolist() == [size[1]] and not caplog.text


def test_evaluate_uses_predicted_raster_for_orientation(tmp_path, write_labels):
    size, box = write_exif_photo(tmp_path / "a.jpg", 6)
    path = write_labels(
        "a.jpg", [side * 2 for side in size], [value * 2 for value in box], "export/labels"
    )
    detections = deepscan.predict_tile(tmp_path / "a.jpg", model=BlobDetector(), progress=False)
    assert deepscan.evaluate(detections, path, 0.9).f1 == 1
    assert deepscan.evaluate(detections, deepscan.read_annotations(path), 0.9).f1 == 1
    assert deepscan.evaluate(detections, path, 0.9, drawn_on="raster").f1 == 0


def test_predictions_on_resized_copy_are_rescaled(tmp_path):
    write_exif_photo(tmp_path / "a.jpg")
    write_coco(tmp_path / "found.json", "a.jpg", (60, 40), [value / 2 for value in STORED_BOX])
    write_voc(tmp_path / "a.xml", "a.jpg", (120, 80), STORED_BOX)
    assert deepscan.evaluate(tmp_path / "found.json", tmp_path / "a.xml", 0.9).f1 == 1


def test_directory_logs_one_grouped_warning(tmp_path, write_labels, caplog):
    for name in "abc":
        write_labels(f"{name}.jpg", *write_exif_photo(tmp_path / f"{name}.jpg", 3), name)
    scenes.assert_boxes(deepscan.read_annotations(tmp_path), [STORED_BOX] * 3, 0)
    (message,) = caplog.messages
    assert "and 2 other files: 3 photos have an EXIF orientation" in message


@pytest.mark.parametrize(
    "row",
    [
        'a.jpg,"1,200",800,100,200,300,500',
        "a.jpg;1.200;800;100,0;200;300;500",
        "a.jpg;1.200;800;100;200;300;500",
    ],
)
def test_declared_size_accepts_thousands_separator(tmp_path, row):
    write_exif_photo(tmp_path / "a.jpg")
    header = row[5].join(["image_path", "width", "height", *scenes.BOX_COLUMNS])
    (tmp_path / "a.csv").write_text(f"{header}\n{row}\n")
    scenes.assert_boxes(deepscan.read_annotations(tmp_path / "a.csv"), [STORED_BOX], 1e-6)
