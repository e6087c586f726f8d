import pytest

import deepscan
from deepscan.cli import COMMANDS, main
from deepscan.settings.slurm import SlurmSettings


def normalize_text(text):
    return "".join(text.replace("`None`", "null").replace("`", "").split())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_describes_common_settings(name, capsys):
    command = COMMANDS[name]
    with pytest.raises(SystemExit):
        main([name, "--help"])
    text = capsys.readouterr().out
    assert f"examples:\n  deepscan {name}" in text
    assert bool(command.common_settings) == bool(command.schema)
    for setting in command.common_settings:
        schema = SlurmSettings if setting.startswith("slurm.") else command.schema
        description = schema.describe_setting(setting.removeprefix("slurm."))
        assert normalize_text(setting + description) in normalize_text(text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("predict", "point_distance"), ("slurm", "slurm.max_requeues"), ("train", "frozen_stages")],
)
def test_help_settings_lists_uncommon_settings(name, expected, capsys):
    assert main([name, "--help-settings"]) == 0
    assert f"\n  {expected} " in capsys.readouterr().out


def test_models_prints_every_listed_model(capsys):
    assert main(["models"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line]
    assert "crowns-v2" in names and set(deepscan.list_models()["name"]) <= set(names)
