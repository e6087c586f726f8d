from pathlib import Path

import pytest

import deepscan
from tests import scenes
from tests.detectors import BlobDetector


class PredictionJob:
    """Seven windows in two rasters under `in/`, with the expected result in `expected.csv`."""

    def __init__(self, directory):
        self.inputs = [str(Path("in", name)) for name in ("long.tif", "small.tif")]
        self.output = directory / "out.csv"
        self.expected_output = directory / "expected.csv"
        self.run_directory = directory / "out.csv.deepscan-run"
        self.counter_path = directory / "window_counter"
        self.command = ["-m", "deepscan", "predict", "in", "-o", "out.csv", "batch_size=1"]

    def count_windows(self):
        """Count the windows that `FaultInjector` has predicted, in any process."""
        return self.counter_path.stat().st_size

    def has_expected_output(self):
        return self.output.read_text() == self.expected_output.read_text()


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = PredictionJob(tmp_path)
    job.counter_path.touch()
    monkeypatch.setenv("WINDOW_COUNTER", str(job.counter_path))
    multi_window_box = (300, 360, 2000, 380)
    boxes = [*scenes.generate_boxes(0, 60, 2300, 350), multi_window_box]
    scenes.write_raster(tmp_path / job.inputs[0], scenes.draw_boxes(boxes, 2300, 400))
    small_image = scenes.draw_boxes([(10, 20, 30, 40)], 100, 100)
    scenes.write_raster(tmp_path / job.inputs[1], small_image, scenes.shift_transform(0, 1000))
    deepscan.predict_to_file(job.inputs, job.expected_output, model=BlobDetector())
    return job
