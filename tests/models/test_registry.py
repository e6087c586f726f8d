"""The architecture registry, the `network` section of `config.json`, and `list_models`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import deepscan
from deepscan.errors import ModelError
from deepscan.models.config import ModelConfig, save_model
from deepscan.models.fingerprint import compute_fingerprint
from deepscan.models.registry import ARCHITECTURES, BUNDLED_DIRECTORY, Architecture
from tests.commands import start_python, wait_for_exit
from tests.training.helpers import write_plots

BUNDLED_NAMES = ["crowns-v1", "crowns-v2"]
IMAGES = torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(0))
CPU_FLOAT32 = {"accelerator": "cpu", "precision": "float32"}


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def load_with_options(name, directory, **options):
    """Load the weights of a bundled model, with `options` as the `network` section."""
    shutil.copyfile(BUNDLED_DIRECTORY / name / "model.safetensors", directory / "model.safetensors")
    config = read_config(BUNDLED_DIRECTORY / name) | {"network": options, "score_thresh": 0}
    (directory / "config.json").write_text(json.dumps(config))
    return deepscan.load_model(directory)


def compute_fingerprints(model):
    """Return the fingerprints that key training checkpoints and prediction checkpoints."""
    return compute_fingerprint(model), compute_fingerprint(model.get_fingerprint_state())


def test_registered_architecture_trains_saves_loads_and_predicts(tmp_path, monkeypatch):
    entry = Architecture(
        model="tests.models.tiny_architecture:TinyModel",
        learner="tests.models.tiny_architecture:TinyLearner",
    )
    monkeypatch.setitem(ARCHITECTURES, "tiny", entry)
    stem = torch.randn(8, 3, 5, 5, generator=torch.Generator().manual_seed(0)) / 5
    save_file({"tiny_stem": stem}, tmp_path / "stem.safetensors")
    labels = write_plots(tmp_path / "plots")

    settings = {"backbone": tmp_path / "stem.safetensors", "holdout": {"site": "B"}}
    result = deepscan.train(labels, tmp_path / "model", max_steps=60, **settings, **CPU_FLOAT32)
    config = read_config(result.path)
    assert (config["architecture"], config["patch_size"]) == ("tiny", 128)
    assert config["network"] == {"calibration": [1, 0], "width": 8}
    saved_stem = load_file(result.path / "model.safetensors")["stem.conv.weight"]
    assert torch.equal(saved_stem, stem.half())  # The first stage is frozen by default.

    model = deepscan.load_model(result.path)
    assert type(model).__name__ == "TinyModel"
    detections = deepscan.predict_tile(tmp_path / "plots/plot3.tif", model=model, **CPU_FLOAT32)
    assert deepscan.evaluate(detections, labels).f1 > 0.5

    fine_tuned = deepscan.train(labels, tmp_path / "tuned", model=model, max_steps=2, **CPU_FLOAT32)
    assert read_config(fine_tuned.path)["architecture"] == "tiny"

    monkeypatch.delitem(ARCHITECTURES, "tiny")
    with pytest.raises(ModelError, match="architecture tiny, which needs a newer deepscan"):
        deepscan.load_model(result.path)


@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_config_without_network_options_keeps_output_and_fingerprints(name, tmp_path):
    options = read_config(BUNDLED_DIRECTORY / name)["network"]
    assert {"calibration", "widths", "pyramid_widths"} <= options.keys()
    explicit = load_with_options(name, tmp_path, **options)
    implicit = load_with_options(name, tmp_path)
    assert len(explicit(IMAGES)[0]["scores"])
    torch.testing.assert_close(implicit(IMAGES), explicit(IMAGES), rtol=0, atol=0)
    assert compute_fingerprints(implicit) == compute_fingerprints(explicit)


@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_calibration_changes_scores_and_fingerprints(name, tmp_path):
    default = load_with_options(name, tmp_path)
    slope, intercept = default.options.calibration
    shifted = load_with_options(name, tmp_path, calibration=[slope, intercept + 1])
    expected = (default(IMAGES)[0]["scores"].max().logit() + 1).sigmoid()
    torch.testing.assert_close(shifted(IMAGES)[0]["scores"].max(), expected)
    assert not set(compute_fingerprints(shifted)) & set(compute_fingerprints(default))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("crowns-v1", {"widths": [16, 24, 32], "pyramid_widths": [8, 16, 24]}),
        ("crowns-v2", {"widths": [16, 24, 32], "depths": [1, 1, 2], "hidden_width": 16}),
    ],
)
def test_widths_and_calibration_are_loaded_and_kept_by_fine_tuning(name, options, tmp_path):
    directory, options = tmp_path / "narrow", options | {"calibration": [1.5, -0.5]}
    directory.mkdir()
    default = load_with_options(name, directory)
    network = default.network_class(3, 1, default.options_class.parse(options))
    config = ModelConfig.parse(read_config(directory) | {"network": options})
    save_model(directory, config, network.state_dict())

    model = deepscan.load_model(directory)
    assert model.network.lateral[2].conv.in_channels == 32
    assert len(model(IMAGES)[0]["scores"])
    assert not set(compute_fingerprints(model)) & set(compute_fingerprints(default))

    settings = {"model": directory, "max_steps": 1, "window_size": 64, "batch_size": 2}
    result = deepscan.train(write_plots(tmp_path), tmp_path / "tuned", **settings, **CPU_FLOAT32)
    assert deepscan.load_model(result).options == model.options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": [-1, 0]}, r"network section.*calibration=\[-1, 0\]"),
        ({"width": 40}, "network section.*Did you mean widths"),
        ({"widths": [16, 24, 32]}, "do not fit its network"),
    ],
)
def test_invalid_network_options_raise_model_error(options, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_with_options("crowns-v2", tmp_path, **options)


def test_list_models_describes_bundled_and_hub_models():
    models = deepscan.list_models().set_index("name")
    assert list(models.columns) == ["finds", "gsd", "needs_download"]
    assert list(models.index[~models["needs_download"]]) == ["crowns-v2", "crowns-v1"]
    for name in BUNDLED_NAMES:
        assert models.loc[name, "gsd"] == deepscan.load_model(name).spec.gsd
    assert models.loc["weecology/deepforest-tree"].tolist() == ["Tree", 0.1, True]
    assert models["gsd"].isna()["weecology/deepforest-bird"]


def test_list_models_does_not_import_torch():
    code = "import sys, deepscan; deepscan.list_models(); print('torch' in sys.modules)"
    stdout, _ = wait_for_exit(start_python("-c", code))
    assert stdout.strip() == "False"
