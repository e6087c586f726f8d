"""End-to-end prediction with a YOLO detector that these tests train."""

import json
import shutil
import textwrap
from pathlib import Path

import geopandas as gpd
import pytest

import deepscan
from deepscan.cli import main
from deepscan.errors import DeepscanError
from tests import commands, scenes
from tests.models.adapters.yolo.helpers import YOLO, create_checkpoint, save_checkpoint, train_yolo

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)

NEST_BOXES = scenes.generate_boxes(1, 30, 300, 260, (16, 24))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory with the trained best.pt, and colony.tif."""
    directory = tmp_path_factory.mktemp("colony")
    save_checkpoint(train_yolo(directory), directory / "best.pt")
    scenes.write_raster(directory / "colony.tif", scenes.draw_boxes(NEST_BOXES, 300, 260))
    return directory


@pytest.fixture(params=["best.pt", "best.onnx"])
def model_filename(request, data_directory, monkeypatch):
    """A model file in `data_directory`, which becomes the working directory."""
    monkeypatch.chdir(data_directory)
    if not Path(request.param).exists():
        pytest.importorskip("onnx")
        pytest.importorskip("onnxruntime")
        YOLO("best.pt").export(format="onnx", simplify=False)
    return request.param


def test_predict_command_detects_each_object_once(model_filename, tmp_path):
    output = tmp_path / "nests.gpkg"
    assert main(["predict", "colony.tif", "-o", str(output), "--model", model_filename]) == 0
    detections = gpd.read_file(output)
    scenes.assert_boxes(detections, NEST_BOXES, tolerance=4)
    assert set(detections.label) == {"Nest"}

    sidecar = json.loads(Path(f"{output}.deepscan.json").read_bytes())
    assert sidecar["model"]["name"] == model_filename
    assert (sidecar["settings"]["score_thresh"], sidecar["settings"]["nms_thresh"]) == (0.25, 0.5)
    inspection = deepscan.inspect("colony.tif", model=model_filename)
    assert inspection.windows[0] == sidecar["summary"]["windows"]

    slurm_output = str(tmp_path / "a.gpkg")
    assert main(["slurm", "colony.tif", "-o", slurm_output, "--model", model_filename]) == 0
    assert f"--model={model_filename}" in (tmp_path / "a.gpkg.sbatch").read_text()


def test_model_fingerprint_depends_on_weights_and_not_on_path(model_filename, tmp_path):
    output = tmp_path / "nests.csv"
    deepscan.predict_to_file("colony.tif", output, model=model_filename)
    modification_time = output.stat().st_mtime_ns
    deepscan.predict_to_file("colony.tif", output, model=shutil.copy(model_filename, tmp_path))
    assert output.stat().st_mtime_ns == modification_time

    other_path = create_checkpoint("Detect", tmp_path)
    if model_filename == "best.onnx":
        other_path = YOLO(other_path).export(format="onnx", simplify=False)
    with pytest.raises(DeepscanError, match="another model"):
        deepscan.predict_to_file("colony.tif", output, model=other_path)


def test_two_ranks_match_one_without_network_access_or_import_side_effects(
    data_directory, tmp_path, monkeypatch
):
    output, network_log_path = tmp_path / "nests.gpkg", tmp_path / "network.log"
    # Every process imports this at startup. It records and blocks any network access.
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent(f"""
        import pathlib, sys
        def reject_network_access(event, arguments):
            if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
                pathlib.Path({str(network_log_path)!r}).write_text(repr(arguments))
                raise OSError(event)
        sys.addaudithook(reject_network_access)
        """)
    )
    script = textwrap.dedent(f"""
        import os, deepscan, PIL.Image, torch
        from deepscan import load_model
        def get_process_state():
            return dict(os.environ), PIL.Image.open, torch.save
        original_state = get_process_state()
        model = load_model("best.pt")
        assert get_process_state() == original_state
        output = {str(output)!r}
        deepscan.predict_to_file("colony.tif", output, model=model, accelerator="cpu", devices=2)
    """)
    monkeypatch.chdir(data_directory)
    environment = {"PYTHONPATH": tmp_path, "YOLO_OFFLINE": "", "YOLO_CONFIG_DIR": tmp_path}
    stdout, _ = commands.wait_for_exit(commands.start_python("-c", script, **environment))
    assert not stdout
    assert not network_log_path.exists()
    expected = deepscan.predict_tile("colony.tif", model="best.pt", accelerator="cpu")
    scenes.assert_boxes(gpd.read_file(output), expected[scenes.BOX_COLUMNS], tolerance=0.1)
    # This would raise for the existing output if the two processes had different fingerprints.
    deepscan.predict_to_file("colony.tif", output, model="best.pt", accelerator="cpu")


def test_train_rejects_yolo_model(data_directory, tmp_path):
    checkpoint_path = data_directory / "best.pt"
    detections = deepscan.predict_tile(data_directory / "colony.tif", model=checkpoint_path)
    with pytest.raises(DeepscanError, match="cannot be trained here"):
        deepscan.train(detections, tmp_path / "new", model=YOLO(checkpoint_path))
