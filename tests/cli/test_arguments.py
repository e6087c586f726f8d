"""The grammar of overrides, and the limits of a settings file."""

from pathlib import Path

import pytest
import yaml

from deepscan.cli import main


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compose_settings(capsys, *arguments):
    assert main([*arguments, "--print-config"]) == 0
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("prefix", "name"), [("+", "a-b"), ("++", "a$b"), ("", "2019"), ("+", "São Paulo")]
)
def test_override_key_may_be_any_source_name(capsys, prefix, name):
    override = f"{prefix}source_weights.{name}=6"
    settings = compose_settings(capsys, "train", "source_column=site", override)
    assert settings["source_weights"] == {name: 6}


def test_delete_override_removes_entry_or_restores_default(capsys):
    Path("a.yaml").write_text("source_column: site\nsource_weights: {a-b: 1, c: 2}\nseed: 7\n")
    settings = compose_settings(capsys, "train", "-c", "a.yaml", "~source_weights.a-b", "~seed=7")
    assert (settings["source_weights"], settings["seed"]) == ({"c": 2}, 0)


def test_group_override_accepts_prefix(capsys):
    expected = compose_settings(capsys, "slurm", "slurm=cpu")
    assert compose_settings(capsys, "slurm", "+slurm=cpu") == expected


def test_hyphenated_setting_is_reported_as_setting(capsys):
    assert main(["predict", "score-thresh=0.3"]) == 1
    assert "Did you mean score_thresh?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label_dict: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("slurm: &a {b: *a}", "nested too deeply"),
        ("a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "nested"),
        (
            "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25)),
            "aliases expanded",
        ),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "aliases expanded"),
        ("a0: x\n" + "".join(f"a{i + 1}: ${{a{i}}}${{a{i}}}\n" for i in range(40)), "interpol"),
        ("#" * 2_000_000, "over the limit of 1 MB"),
        ("gsd: !!float x", "not valid YAML"),
        ("gsd: !!timestamp x", "not valid YAML"),
        ("7", "Cannot read the settings"),
    ],
    ids=lambda value: value[:20],
)
def test_settings_file_over_a_limit_is_rejected(capsys, text, message):
    Path("a.yaml").write_text(text)
    assert main(["predict", "-c", "a.yaml", "--print-config"]) == 1
    assert message in capsys.readouterr().err


def test_settings_file_may_use_aliases_and_interpolations(capsys):
    Path("a.yaml").write_text("gsd: &gsd 0.2\nimage_gsd: *gsd\nscore_thresh: ${gsd}\n")
    settings = compose_settings(capsys, "predict", "-c", "a.yaml")
    assert settings["image_gsd"] == settings["score_thresh"] == 0.2


def test_deeply_nested_override_is_rejected(capsys):
    assert main(["predict", "bands=" + "[" * 2000 + "]" * 2000]) == 1
    assert "Cannot read the settings" in capsys.readouterr().err
