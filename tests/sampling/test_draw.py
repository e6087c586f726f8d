"""The default plot size of `sample`, and its handling of concurrent and stopped runs."""

import signal

import numpy as np
import pytest
from affine import Affine

import deepscan
from deepscan.errors import OutputError, RunInterrupted
from deepscan.sampling import draw
from tests import scenes
from tests.annotations.fixtures import create_map_features
from tests.checking import build_survey


@pytest.mark.parametrize("density_per_ha", [17, 400, 3000])
def test_default_plot_size_follows_density(tmp_path, density_per_ha):
    side = 600 if density_per_ha < 100 else 200
    transform = Affine(1, 0, 400_000, 0, -1, 3_280_000)
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([], side, side), transform)
    corners = np.random.default_rng(0).uniform(
        0, side * 10 - 5, (density_per_ha * side**2 // 10**4, 2)
    )
    detections = create_map_features(map(tuple, np.c_[corners, corners + 5]))
    plots = deepscan.sample(detections.assign(image_path=raster), tmp_path / "check.gpkg")
    assert len(plots) == 20 and 7 < plots["detected"].mean() < 35


def test_second_run_on_same_output_is_refused(tmp_path, monkeypatch):
    detections, _ = build_survey(tmp_path)
    write_check_file = draw.write_check_file

    def run_again_and_write(path, *arguments):
        with pytest.raises(OutputError, match="already writing"):
            deepscan.sample(detections, path, seed=1, overwrite=True)
        write_check_file(path, *arguments)

    monkeypatch.setattr(draw, "write_check_file", run_again_and_write)
    deepscan.sample(detections, tmp_path / "check.gpkg")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "check.gpkg"]


def test_sigterm_while_writing_leaves_nothing(tmp_path, monkeypatch):
    detections, _ = build_survey(tmp_path)
    monkeypatch.setattr("sqlite3.connect", lambda _: signal.raise_signal(signal.SIGTERM))
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.raises(RunInterrupted):
            deepscan.sample(detections, tmp_path / "check.gpkg")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]
