"""`inspect` and its command."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import deepscan
from deepscan.cli import main
from tests.detectors import BatchRecorder, BlobDetector
from tests.scenes import draw_boxes, shift_transform, write_raster


@pytest.fixture
def input_directory(tmp_path):
    for name, x in (("a", 0), ("b", 500)):
        write_raster(tmp_path / f"in/{name}.tif", draw_boxes([], 500, 500), shift_transform(x, 0))
    write_raster(
        tmp_path / "in/c.tif",
        np.uint16(draw_boxes([], 300, 300)),
        shift_transform(5000, 0),
        nodata=0,
    )
    write_raster(tmp_path / "in/dsm.tif", np.float32(draw_boxes([], 50, 50)[:1]))
    (tmp_path / "in/e.tif").write_text("no raster")
    return tmp_path / "in"


def test_inspect_matches_decisions_recorded_by_run(tmp_path, input_directory):
    model = BatchRecorder()
    table = deepscan.inspect(input_directory, model=model).set_index("image_path")
    assert model.window_count == 0
    assert table["hectares"][:3].tolist() == pytest.approx([0.25, 0.25, 0.09], rel=0.002)
    assert table["joined"][:3].tolist() == [True, True, False]
    assert [text[:8] for text in table["problem"]] == ["", "", "", "left out", "Cannot r"]
    with pytest.raises(deepscan.PartialResultError) as error_info:
        deepscan.predict_to_file(input_directory, tmp_path / "out.gpkg", model=BlobDetector())
    assert error_info.value.result.windows == table["windows"].sum() == 7
    sidecar = json.loads((tmp_path / "out.gpkg.deepscan.json").read_text())
    for name, record in sidecar["rasters"].items():
        for decision in ("bands", "white", "fill", "crs", "resolution"):
            reported = [table.at[name, decision + suffix] for suffix in ("", "_basis", "_reason")]
            assert reported == list(record[decision].values())


def test_inspect_command_prints_saves_and_plots(tmp_path, input_directory, capsys):
    files = ["-o", str(tmp_path / "table.csv"), "--plot", str(input_directory / "windows.png")]
    assert main(["inspect", str(input_directory), *files, "value_scale=50"]) == 0
    stdout = capsys.readouterr().out
    assert "3 raster(s)" in stdout and "white of 3 (setting)" in stdout and "dsm.tif" in stdout
    assert pd.read_csv(tmp_path / "table.csv")["white"][:3].tolist() == [50] * 3
    pixels = np.asarray(Image.open(input_directory / "windows.png").convert("L"))
    assert np.median(pixels[pixels < 250]) == pytest.approx(255 * 25 / 50, abs=15)
    assert len(deepscan.inspect(input_directory)) == 5
