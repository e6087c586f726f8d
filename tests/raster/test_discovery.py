"""Discovery of rasters in directories, zip archives and list files, and unusual formats."""

import io
import json
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

import pytest
import rasterio.shutil
from PIL import Image

import deepscan
from tests.detectors import BlobDetector
from tests.scenes import assert_boxes, create_symlink, draw_boxes, shift_transform, write_raster

BOX = (10, 20, 30, 40)
TILE = draw_boxes([BOX], 120, 100)


def predict_file_names(source):
    return [
        Path(name).name for name in deepscan.predict_tile(source, model=BlobDetector()).image_path
    ]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_directory_scan_reads_gdal_formats_and_reports_skipped_files(tmp_path, caplog):
    formats = {"a.bil": "EHdr", "b.dat": "ENVI", "c.gpkg": "GPKG", "d.ntf": "NITF", "e": "GTiff"}
    Path("in").mkdir()
    for index, (name, driver) in enumerate(formats.items()):
        tile = write_raster(tmp_path / "tile.tif", TILE, shift_transform(1000 * index, 0))
        options = {"ICORDS": "N"} if driver == "NITF" else {}
        rasterio.shutil.copy(tile, f"in/{name}", driver=driver, **options)
    for name in ("f.ecw", "g.zip", "notes", "flight.mp4", "labels.gpkg"):
        Path("in", name).write_text("no raster")
    deepscan.predict_to_file("in", "out.csv", model=BlobDetector())
    record = json.loads(Path("out.csv.deepscan.json").read_text())
    assert [Path(name).name for name in record["images"]] == list(formats)
    assert record["summary"]["detections"] == 5
    assert [Path(name).name for name in record["left_out"]] == ["f.ecw", "g.zip"]
    assert "f.ecw: left out" in caplog.text and "g.zip: left out" in caplog.text


def test_zip_archive_is_scanned_like_a_directory(tmp_path):
    with zipfile.ZipFile("my survey.zip", "w") as archive:
        for index, name in enumerate(("north/a.tif", "south/b.tif", "__MACOSX/._a.tif")):
            archive.write(
                write_raster(tmp_path / "tile.tif", TILE, shift_transform(500 * index, 0)), name
            )
    assert predict_file_names("my survey.zip") == ["a.tif", "b.tif"]
    assert (
        predict_file_names("my survey.zip/south")
        == predict_file_names("my survey.zip/south/b.tif")
        == ["b.tif"]
    )
    deepscan.predict_to_file("my survey.zip", "out/found.gpkg", model=BlobDetector())
    assert deepscan.summarize("out/found.gpkg")["imaged_ha"][0] == pytest.approx(0.024, rel=0.002)


@pytest.mark.parametrize("name", ["a.gpkg", "my tiles.gpkg"])
def test_subdataset_name_in_error_message_is_valid_shell_input(tmp_path, name):
    for table in ("first", "second"):
        options = {"RASTER_TABLE": table, "APPEND_SUBDATASET": table == "second"}
        rasterio.shutil.copy(
            write_raster(tmp_path / "tile.tif", TILE), name, driver="GPKG", **options
        )
    with pytest.raises(deepscan.DeepscanError, match="2 subdatasets") as exc_info:
        predict_file_names(name)
    for subdataset in shlex.split(str(exc_info.value).split("subdatasets: ")[1])[::2]:
        detections = deepscan.predict_tile(subdataset, model=BlobDetector())
        assert_boxes(detections, [BOX])
        assert deepscan.summarize(detections)["count"].tolist() == [1]


def test_multipage_tiff_warns_and_names_its_other_pages(caplog):
    page = Image.fromarray(TILE.transpose(1, 2, 0))
    page.save("a.tif", save_all=True, append_images=[page])
    assert predict_file_names("a.tif") == ["a.tif"] and "only the first" in caplog.text
    (second_page,) = re.findall(r"also holds (\S+)", deepscan.inspect("a.tif")["bands_reason"][0])
    assert len(predict_file_names(second_page)) == 1


@pytest.mark.parametrize("defect", ["scan", "padding", "version"])
def test_jpeg_with_malformed_header_is_read_unless_truncated(defect):
    buffer = io.BytesIO()
    image = Image.fromarray(draw_boxes([BOX], 600, 400).transpose(1, 2, 0))
    image.save(buffer, "JPEG", quality=98)
    data = bytearray(buffer.getvalue())
    scan_offset = data.index(b"\xff\xda")
    if defect == "scan":
        data[scan_offset + int.from_bytes(data[scan_offset + 2 : scan_offset + 4], "big")] = 0
    elif defect == "padding":
        data[scan_offset:scan_offset] = b"\0\0\0"
    else:
        data[data.index(b"JFIF") + 5] = 2
    Path("a.jpg").write_bytes(data)
    assert_boxes(deepscan.predict_tile("a.jpg", model=BlobDetector()), [BOX])
    Path("a.jpg").write_bytes(data[: len(data) // 2])
    with pytest.raises(deepscan.DeepscanError, match="Cannot read"):
        predict_file_names("a.jpg")


def test_list_entry_starting_with_hash_is_read_if_file_exists(tmp_path):
    write_raster(tmp_path / "#10.tif", TILE)
    Path("list.csv").write_text("image_path\n# the north block\n#10.tif\n")
    assert predict_file_names("list.csv") == ["#10.tif"]


def test_symlink_cycle_terminates(tmp_path):
    write_raster(tmp_path / "in/day/a.tif", TILE)
    for name in ("back", "again"):
        create_symlink(Path("in/day", name), tmp_path / "in")
    assert predict_file_names("in") == predict_file_names("in/**/*.tif") == ["a.tif"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a name cannot be any bytes")
def test_non_utf8_file_name_fails_only_that_raster(tmp_path):
    write_raster(tmp_path / "in/a.tif", TILE)
    Path(write_raster(tmp_path / "in/b.tif", TILE)).rename(os.fsdecode(b"in/for\xeat.tif"))
    with pytest.raises(
        deepscan.PartialResultError, match=r"for.xeat\.tif is not UTF-8"
    ) as exc_info:
        deepscan.predict_to_file("in", "out.gpkg", model=BlobDetector())
    assert exc_info.value.result.detections == 1
