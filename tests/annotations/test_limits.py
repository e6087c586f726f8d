"""Limits of label files, malformed values, and unrelated files among the labels."""

import json
import os
import random
from contextlib import suppress

import numpy as np
import pytest

import deepscan
from deepscan.annotations.formats.shapes import polygonize_mask, polygonize_run_lengths
from deepscan.errors import DeepscanError, InputError
from deepscan.system.parsing import MAX_FILE_BYTES
from tests.annotations.fixtures import build_cvat, build_labelme, write_files
from tests.annotations.mutations import (
    SAMPLES,
    SUPPORT_FILES,
    build_coco,
    encode_mask,
    mutate_sample,
    read_sample,
)

BBOX = {"bbox": [1, 2, 3, 4]}
ALIASES = "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))
ENTITIES = "".join(f'<!ENTITY a{i + 1} "&a{i};&a{i};">' for i in range(40))


def build_mask(side, counts):
    return {"segmentation": {"size": [side, side], "counts": counts}}


REJECTED_FILES = {
    "deep.json": ("[" * 200_000 + "]" * 200_000, "nested too deeply"),
    "attribute.json": (build_coco(BBOX | {"a": json.loads("[" * 40 + "]" * 40)}), "nested"),
    "deep.geojson": ('{"type": "Feature", "properties": ' + '{"a":' * 200_000, "Cannot read"),
    "member.geojson": (
        '{"type": "FeatureCollection", "features": [], "a": ' + "[" * 10**5 + "]" * 10**5 + "}",
        "Cannot read|recursion|overflow",
    ),
    "deep.xml": ("<annotation>" * 5000 + "</annotation>" * 5000, "nested too deeply"),
    "deep.yaml": ("names: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    "deep.csv": ("geometry\n" + "GEOMETRYCOLLECTION(" * 100_000, "not valid WKT"),
    "aliases.yaml": (ALIASES + "names: *a25", "aliases expanded"),
    "entities.xml": (f'<!DOCTYPE a [<!ENTITY a0 "{"x" * 999}">{ENTITIES}]><a>&a40;</a>', "limit"),
    "coco-mask.json": (build_coco(build_mask(10**5, [0, 10**10])), "mask is too large"),
    "diagonal.json": (
        build_coco(build_mask(10**5, [10**5, 1] * 99_999 + [1]), width=10**5, height=10**5),
        "mask is too large",
    ),
    "counts.json": (build_coco(build_mask(20, "o" * 10**6)), "compressed format"),
    "cvat-mask.xml": (
        build_cvat(
            ('name="a"', '<mask rle="0,10000000000" left="0" top="0" width="1e5" height="1e5"/>')
        ),
        "mask is too large",
    ),
    "null-name.json": (build_coco(BBOX, file_name=None), "null or blank file_name"),
    "list-name.json": (build_coco(BBOX, file_name=["a.png"]), "should be text"),
    "long-name.json": (build_coco(BBOX, file_name="a/" * 100_000), "is not a path"),
    "attributes.json": (build_coco(*(BBOX | {f"a{i}": 1} for i in range(2001))), "2,000"),
    "columns.csv": ("x,y," + ",".join(f"a{i}" for i in range(50_000)), "limit of 2,000"),
}


@pytest.mark.parametrize("name", REJECTED_FILES)
def test_file_over_a_limit_is_rejected(tmp_path, name):
    content, message = REJECTED_FILES[name]
    with pytest.raises(InputError, match=message):
        deepscan.read_annotations(write_files(tmp_path, {name: content}) / name)


@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
@pytest.mark.parametrize("name", ["a.json", "a.xml", "a.csv", "a.txt", "a.geojson", "list.txt"])
def test_oversized_file_is_rejected_unread(tmp_path, name):
    path = write_files(tmp_path, {name: ""}) / name
    os.truncate(path, 3 * MAX_FILE_BYTES)
    with pytest.raises(InputError, match="over the limit of 1,000 MB"):
        read_sample(path)
    path.unlink()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_oversized_labelme_mask_is_rejected(tmp_path):
    content = build_labelme(("mask", [[0, 0], [9, 9]], {"mask": encode_mask((10_001, 10_000))}))
    with pytest.raises(InputError, match="mask is too large"):
        deepscan.read_annotations(write_files(tmp_path, {"a.json": content}) / "a.json")


def test_mask_of_large_image_is_read_without_decoding_every_pixel(tmp_path):
    content = build_coco(build_mask(10**5, [0, 10**10]), width=10**5, height=10**5)
    frame = deepscan.read_annotations(write_files(tmp_path, {"a.json": content}) / "a.json")
    assert frame.area.tolist() == [10**10]


@pytest.mark.parametrize("order", ["C", "F"])
def test_run_lengths_give_the_outline_of_the_dense_mask(order):
    rng = np.random.default_rng(0)
    for _ in range(50):
        mask = (rng.random((5, 4)) < rng.random()).repeat(rng.integers(1, 4, 5), axis=0)
        mask = mask.repeat(rng.integers(1, 4, 4), axis=1)
        edges = np.flatnonzero(np.diff(mask.ravel(order), prepend=False))
        run_lengths = np.diff([0, *edges, mask.size]).tolist()
        outline = polygonize_run_lengths(run_lengths, *mask.shape[::-1], column_major=order == "F")
        assert outline.wkt == polygonize_mask(mask, 0, 0).wkt


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_file_gives_result_or_deepscan_error(tmp_path, name):
    path = write_files(tmp_path, SUPPORT_FILES | {name: SAMPLES[name]}) / name
    read_sample(path)
    for seed in range(12):
        path.write_bytes(mutate_sample(name, random.Random(seed)))
        with suppress(DeepscanError):
            read_sample(path)


@pytest.mark.parametrize("directory", [".", "labels"])
def test_metadata_files_of_an_export_are_ignored(tmp_path, directory):
    metadata = {
        "map.txt": "images\\a.png  labels\\a.xml\n",
        "statistics.json": {"images": 1, "type": "chips", "Classes": [{"ClassName": "Oak"}]},
        "classes.csv": "id,name\n1,Oak\n",
        "project.xml": "<project/>",
    }
    write_files(tmp_path, {"images/a.png": None, "labels/a.xml": SAMPLES["voc.xml"]})
    write_files(tmp_path / directory, metadata)
    assert len(deepscan.read_annotations(tmp_path)) == 3


def test_unrelated_file_keeps_splits_and_damaged_file_is_reported(tmp_path, caplog):
    files = {f"{split}.json": build_coco(BBOX, file_name=split) for split in ("train", "valid")}
    write_files(tmp_path, files | {"statistics.json": {"count": 2}})
    assert deepscan.read_annotations(tmp_path)["split"].tolist() == ["train", "valid"]
    assert "statistics.json: left out 1 files" in caplog.text
    write_files(tmp_path, {"test.json": '{"images": ['})
    with pytest.raises(InputError, match="not valid JSON"):
        deepscan.read_annotations(tmp_path)
