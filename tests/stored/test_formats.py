"""Files that an earlier release stored. They are never regenerated."""

import shutil
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

import deepscan
from tests import scenes

HERE = Path(__file__).parent
ROWS, COLUMNS = np.mgrid[:96, :384]
IMAGE = np.uint8([40 + (ROWS % 48 * (COLUMNS % 48) * band // 17) % 160 for band in (2, 3, 1)])
SETTINGS = {
    "model": "crowns-v1",
    "patch_size": 96,
    "patch_overlap": 0,
    "precision": "float32",
    "score_thresh": 0.02,
}


def test_run_directory_of_format_1_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(deepscan, "__version__", "99.0", raising=False)
    shutil.copytree(HERE / "run-1", tmp_path / "out.csv.deepscan-run")
    summary = deepscan.predict_to_file(IMAGE, tmp_path / "out.csv", **SETTINGS)
    assert (summary.windows, summary.windows_run) == (4, 2)
    whole = deepscan.predict_tile(IMAGE, **SETTINGS)
    assert (whole.xmax < 192).any()
    scenes.assert_boxes(pd.read_csv(tmp_path / "out.csv"), whole[scenes.BOX_COLUMNS], tolerance=0.1)


def test_csv_gets_crs_from_sidecar_of_format_1():
    result = HERE / "output-1" / "out.csv"
    corners = shapely.box(5e5, 4e6 - 20, 5e5 + 50, 4e6)
    plot = gpd.GeoSeries([corners], crs="EPSG:32617").to_crs("EPSG:4326")
    assert deepscan.summarize(result, plot, assume_imaged=True)["count"].tolist() == [61]
