"""Joining adjacent tiles into one surface."""

from pathlib import Path

import numpy as np
import pytest

import deepscan
from tests.detectors import BatchRecorder, BlobDetector
from tests.scenes import assert_boxes, draw_boxes, shift_transform, write_raster

#: Mostly in the second tile; on the corner of all four, mostly in the first; inside the fourth.
BOXES = [(480, 100, 560, 160), (450, 460, 520, 510), (700, 700, 740, 740)]
TILE_ORIGINS = [(0, 0), (500, 0), (0, 500), (500, 500)]


def write_tiles(directory, origins=TILE_ORIGINS, image=None, **options):
    image = draw_boxes(BOXES, 1000, 1000) if image is None else image
    return [
        write_raster(
            directory / f"{x}_{y}.tif",
            image[:, y : y + 500, x : x + 500],
            shift_transform(x, y),
            **options,
        )
        for x, y in origins
    ]


@pytest.mark.parametrize(
    "options", [{}, {"nodata": 255, "tiled": True}, {"mask": np.ones((500, 500), bool)}]
)
def test_object_on_tile_boundary_is_detected_once(tmp_path, options):
    paths = write_tiles(tmp_path, **options)
    detections = deepscan.predict_tile(paths[::-1], model=BlobDetector()).sort_values("ymax")
    detections = detections.set_index("image_path")
    assert_boxes(detections.loc[[paths[1]]], [(-20, 100, 60, 160)], tolerance=0)
    assert_boxes(detections.loc[[paths[0]]], [BOXES[1]], tolerance=0)
    assert_boxes(detections.loc[[paths[3]]], [(200, 200, 240, 240)], tolerance=0)
    assert detections.geometry[paths[1]].bounds == pytest.approx(
        (400_048, 3_279_984, 400_056, 3_279_990), abs=1e-6
    )
    assert len(detections) == 3
    assert len(deepscan.predict_tile(paths, model=BlobDetector(), join_tiles=False)) == 7


def test_overlapping_surveys_are_joined_per_directory(tmp_path):
    write_tiles(tmp_path / "2018")
    write_tiles(tmp_path / "2019", image=draw_boxes(BOXES, 1000, 1000, seed=1))
    detections = deepscan.predict_tile(tmp_path, model=BlobDetector())
    assert [Path(path).parent.name for path in detections.image_path] == ["2018"] * 3 + ["2019"] * 3


@pytest.mark.parametrize("x", [490, 500.5, 503], ids=["other flight", "off the grid", "gap"])
def test_different_or_separated_tiles_are_not_joined(tmp_path, x):
    left = write_raster(tmp_path / "a.tif", draw_boxes([(480, 100, 500, 160)], 500, 500))
    right = write_raster(
        tmp_path / "b.tif", draw_boxes([(0, 100, 30, 160)], 500, 500), shift_transform(x, 0)
    )
    assert len(deepscan.predict_tile([left, right], model=BlobDetector())) == 2


def test_windows_in_gap_between_tiles_are_skipped(tmp_path):
    origins = [(0, 0), (500, 0), (1000, 0), (0, 500), (0, 1000)]
    model = BatchRecorder()
    deepscan.predict_tile(
        write_tiles(tmp_path, origins, draw_boxes(width=1500, height=1500)), model=model
    )
    assert model.window_count == 12


def test_truncated_tile_loses_only_its_detections(tmp_path):
    paths = write_tiles(tmp_path)
    Path(paths[3]).write_bytes(Path(paths[3]).read_bytes()[:400_000])
    with pytest.raises(
        deepscan.PartialResultError, match=r"Cannot read \S+500_500\.tif"
    ) as exc_info:
        deepscan.predict_tile(paths, model=BlobDetector())
    assert list(exc_info.value.failures) == [paths[3]]
    assert sorted(exc_info.value.result.image_path) == paths[:2]


def test_repaired_tile_reruns_only_overlapping_windows(tmp_path):
    image = draw_boxes(BOXES, 3000, 500)
    paths = write_tiles(tmp_path, [(x, 0) for x in range(0, 3000, 500)], image)
    content = Path(paths[5]).read_bytes()
    Path(paths[5]).write_bytes(content[:400_000])
    with pytest.raises(deepscan.PartialResultError):
        deepscan.predict_to_file(paths, tmp_path / "out.csv", model=BlobDetector())
    Path(paths[5]).write_bytes(content)
    summary = deepscan.predict_to_file(paths, tmp_path / "out.csv", model=BlobDetector())
    assert (summary.windows, summary.windows_run, summary.detections) == (16, 4, 2)


def test_downsampled_tiles_of_odd_sizes_have_no_seam(tmp_path):
    boxes = [(1900, 300, 2100, 500), (100, 900, 400, 1100)]
    image = draw_boxes(boxes, 3001, 2003)
    for x0, x1 in ((0, 1999), (1999, 3001)):
        for y0, y1 in ((0, 1001), (1001, 2003)):
            write_raster(
                tmp_path / f"{x0}_{y0}.tif", image[:, y0:y1, x0:x1], shift_transform(x0, y0)
            )
    detections = deepscan.predict_tile(tmp_path, model=BlobDetector(), gsd=0.8)
    np.testing.assert_allclose(detections[["size_x_m", "size_y_m"]], [[20, 20], [30, 20]], atol=0.9)
