"""An output that another program has locked is reported before any work, and is not modified."""

from contextlib import ExitStack
from pathlib import Path

import pytest

import deepscan
from deepscan.cli import main
from deepscan.errors import OutputError
from tests import scenes
from tests.commands import FAULT_INJECTOR, IS_WINDOWS
from tests.detectors import BlobDetector
from tests.training.helpers import train, write_plots

pytestmark = pytest.mark.skipif(not IS_WINDOWS, reason="only Windows locks open files")

PREDICT = f"predict ortho.tif {FAULT_INJECTOR}"
CLASSES = f"{FAULT_INJECTOR} model.inner._target_=tests.detectors.BrightestBandSegmenter"
OPEN_FILES = ExitStack()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, ortho):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WINDOW_COUNTER", "window-counter")
    deepscan.predict_to_file("ortho.tif", "found.gpkg", model=BlobDetector())


@pytest.mark.parametrize(
    ("command", "locked_name"),
    [
        (f"{PREDICT} -o out.csv", "out.csv"),
        (f"{PREDICT} -o out.shp", "out.dbf"),
        (f"{PREDICT} -o out.gpkg", "out.gpkg-wal"),
        (f"{PREDICT} -o out.gpkg --plot", "out.plot.png"),
        (f"predict ortho.tif {CLASSES} -o out.tif probabilities=true", "out.probabilities.tif"),
        ("inspect ortho.tif -o out.csv --plot first.png", "out.csv"),
        ("evaluate found.gpkg found.gpkg -o first.json --plot out.png", "out.png"),
        ("summarize found.gpkg -o out.csv", "out.csv"),
        ("sample found.gpkg -o out.gpkg", "out.gpkg"),
        ("plot found.gpkg -o out.pdf", "out.pdf"),
        (f"slurm ortho.tif {FAULT_INJECTOR} -o out.gpkg", "out.gpkg.sbatch"),
        ("train found.gpkg -o .", "training.json"),
        ("demo -o .", "crowns.gpkg"),
        ("demo -o .", "synthetic-forest.tif"),
    ],
)
def test_command_rejects_locked_output(capsys, command, locked_name):
    Path(locked_name).write_text("mine")
    before = sorted(Path().iterdir())
    with Path(locked_name).open() as file:
        assert main([*command.split(), "--overwrite"]) == 1
        assert file.read() == "mine"
    captured = capsys.readouterr()
    assert f"{locked_name} is open in another program" in captured.err and not captured.out
    assert sorted(Path().iterdir()) == before


def test_finished_job_ignores_locked_output():
    with Path("found.gpkg").open():
        assert deepscan.predict_to_file(
            "ortho.tif", "found.gpkg", model=BlobDetector()
        ).already_done


class LockingDetector(BlobDetector):
    """Opens out.csv during inference, and leaves it open in `OPEN_FILES`."""

    def forward(self, images):
        OPEN_FILES.enter_context(Path("out.csv").open())  # noqa: SIM115
        return super().forward(images)


def test_output_locked_during_run_preserves_checkpoints():
    Path("out.csv").write_text("mine")
    with OPEN_FILES, pytest.raises(OutputError, match="is open in another program"):
        deepscan.predict_to_file("ortho.tif", "out.csv", model=LockingDetector(), overwrite=True)
    summary = deepscan.predict_to_file(
        "ortho.tif", "out.csv", model=LockingDetector(), overwrite=True
    )
    assert (summary.windows_run, summary.detections) == (0, len(scenes.SQUARES))


def test_loaded_model_does_not_lock_its_directory(tmp_path):
    labels = write_plots(tmp_path)
    loaded = deepscan.load_model(train(labels, "model"))
    detection_count = len(deepscan.predict_tile("plot0.tif", model=loaded))
    train(labels, "model", model="model", overwrite=True)
    assert len(deepscan.predict_tile("plot0.tif", model=loaded)) == detection_count
