"""The models that `deepscan slurm` writes into its script."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from deepscan.cli import main
from deepscan.models.registry import BUNDLED_DIRECTORY
from tests.scenes import draw_boxes, write_raster
from tests.stored.test_resume import write_classifier

COMMIT = "ab" * 20


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An offline hub cache with the models `lab/trees` and `lab/species`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write_raster(tmp_path / "a.tif", draw_boxes([], 32, 32))
    write_classifier(tmp_path / "local")
    for name, source in {"trees": BUNDLED_DIRECTORY / "crowns-v2", "species": "local"}.items():
        repository = tmp_path / f"hub/models--lab--{name}"
        shutil.copytree(source, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], []),
        (["--model=crowns-v1"], ["--model=crowns-v1"]),
        (["--model=lab/trees"], [f"--model=lab/trees@{COMMIT}"]),
        (["model=lab/trees@main"], [f"--model=lab/trees@{COMMIT}"]),
        (
            ["crop_model=[local,lab/species]"],
            ["--crop-model=local", f"--crop-model=lab/species@{COMMIT}"],
        ),
    ],
)
def test_hub_models_are_pinned_to_their_commit(arguments, expected):
    assert main(["slurm", "a.tif", "-o", "a.gpkg", *arguments]) == 0
    words = Path("a.gpkg.sbatch").read_text().split()
    assert [word for word in words if word.startswith(("--model", "--crop-model"))] == expected
