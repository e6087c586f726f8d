"""Composition of a command's settings with Hydra: defaults, `conf/`, a user's YAML, overrides."""

from __future__ import annotations

import io
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from deepscan.errors import DeepscanError, InputError, SettingsError, get_first_line
from deepscan.settings.base import Settings

if TYPE_CHECKING:
    from omegaconf import DictConfig

#: Settings as Hydra composed them, before validation.
RawSettings = dict[str, Any]

#: Hydra's `key=`, `+key=`, `++key=`, `~key=` and `~key`. After its first dot or `@`, a key may be
#: any name from the user's data, as in `source_weights.São Paulo=2`. A slash indicates a path,
#: and so does a bar, as in `site.gpkg|layername=plots`.
_OVERRIDE_PATTERN = re.compile(r"(?:\+{0,2}|~)[A-Za-z_$][\w$-]*(?:[.@][^=/\\|]+)?=|~[\w.$-]+$")
#: Interpolations that refer to each other multiply, as YAML aliases do.
_MAX_INTERPOLATIONS = 24


def split_overrides(positionals: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split positional arguments into paths and `key=value` overrides.

    An existing file is a path even if it matches the override syntax, as `year=2020/a.tif` does.
    """
    paths, overrides = [], []
    for argument in positionals:
        if _OVERRIDE_PATTERN.match(argument) and not _matches_file(argument):
            overrides.append(argument)
        else:
            paths.append(argument)
    return paths, overrides


def _matches_file(pattern: str) -> bool:
    return Path(pattern).exists() or ("*" in pattern and any(Path().glob(pattern)))


def compose_settings(
    config_name: str,
    schema: type[Settings],
    user_config: str | None,
    overrides: Sequence[str],
    options: Mapping[str, object],
) -> RawSettings:
    """Compose the settings of a command. Each argument takes precedence over those before it.

    Args:
        config_name: The file in `conf/`, without its suffix. It is applied over `schema`.
        schema: The source of the defaults and of the valid names. Values are not validated.
        user_config: The path of the user's YAML file.
        overrides: `key=value` arguments in Hydra's override grammar.
        options: Values from command-line options. `None` means that one was not given.

    Raises:
        SettingsError: A source cannot be parsed, or names an unknown setting.
    """
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.global_hydra import GlobalHydra
    from hydra.errors import HydraException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    ConfigStore.instance().store(f"{config_name}_defaults", schema.get_defaults())
    try:
        with hydra.initialize_config_module("deepscan.conf", version_base="1.3"):
            loader = GlobalHydra.instance().config_loader()
            group_overrides = [
                override
                for override in overrides
                if loader.get_group_options(override.lstrip("+").split("=")[0])
            ]
            composed = hydra.compose(config_name, [text.lstrip("+") for text in group_overrides])
        OmegaConf.set_struct(composed, False)
        if user_config:
            composed.merge_with(_load_yaml(user_config))
        for override in overrides:
            if override not in group_overrides:
                _apply_override(composed, override, schema)
        values = cast(RawSettings, OmegaConf.to_container(composed, resolve=True))
    except SettingsError:
        raise
    except (HydraException, OmegaConfBaseException, RecursionError, ValueError) as error:
        reason = " ".join(str(error).split("\nSee https")[0].split())
        source = " ".join(filter(None, [user_config, *overrides]))
        raise SettingsError(f"Cannot read the settings {source}: {reason}") from error
    if unknown_names := [name for name in values if name not in schema.model_fields]:
        raise schema.build_unknown_setting_error(str(unknown_names[0]))
    return values | {name: value for name, value in options.items() if value is not None}


def _apply_override(composed: DictConfig, text: str, schema: type[Settings]) -> None:
    """Apply one override. `~key` removes an entry, or restores a setting's default."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from omegaconf import DictConfig, OmegaConf

    key, _, value = text.lstrip("+~").partition("=")
    if text.startswith("~"):
        parent_key, _, entry = key.rpartition(".")
        if not parent_key:  # An unknown name is added, and reported with the others.
            composed[key] = schema.get_defaults().get(key)
        elif isinstance(parent := OmegaConf.select(composed, parent_key), DictConfig):
            parent.pop(entry, None)
        return
    # Only the value is parsed by Hydra, whose keys are ASCII and have no spaces.
    override = OverridesParser.create().parse_override(f"value={value}")
    if override.is_sweep_override():
        raise SettingsError(
            f"{text} has a comma. Decimals take a point, a list is {key}=[{value}], and text is "
            f"\"{key}='{value}'\"."
        )
    OmegaConf.update(composed, key, override.value())


def _load_yaml(path: str) -> DictConfig:
    from omegaconf import DictConfig, OmegaConf

    from deepscan.system.parsing import read_yaml

    try:
        # From bytes, so that the YAML parser handles a byte-order mark.
        content = read_yaml(Path(path).expanduser(), lambda data: OmegaConf.load(io.BytesIO(data)))
    except InputError as error:
        raise SettingsError(f"Cannot read the settings: {error}") from None
    except OSError as error:  # OmegaConf also raises it for a file that holds one number.
        raise SettingsError(f"Cannot read the settings {path}: {error}") from None
    if not isinstance(content, DictConfig):
        raise SettingsError(f"{path} should hold `name: value` lines.")
    if str(content).count("${") > _MAX_INTERPOLATIONS:
        raise SettingsError(
            f"{path} is over the limit of {_MAX_INTERPOLATIONS} interpolations (${{...}}). Write "
            "the values themselves."
        )
    return content


def print_settings(values: Mapping[str, object]) -> None:
    """Print `values` as UTF-8 YAML that `--config` reads."""
    from omegaconf import OmegaConf

    sys.stdout.buffer.write(OmegaConf.to_yaml(dict(values)).encode())


def format_value(value: object) -> str:
    """Format a setting's value as it is typed in an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def drop_targets(values: Mapping[str, object]) -> RawSettings:
    """Return `values` without the `{_target_: ...}` entries, to validate the rest without torch."""
    return {name: value for name, value in values.items() if not _is_target(value)}


def instantiate_targets(values: Mapping[str, object]) -> RawSettings:
    """Return `values` with each `{_target_: ...}` replaced by the object that it describes."""
    if "" not in sys.path:  # Finds modules in the working directory, as `python` does.
        sys.path.append("")
    return {name: _instantiate_value(name, value) for name, value in values.items()}


def _is_target(value: object) -> bool:
    return isinstance(value, dict) and "_target_" in value


def _instantiate_value(name: str, value: Any) -> object:
    import hydra
    from hydra.errors import InstantiationException

    if isinstance(value, list):
        return [_instantiate_value(name, item) for item in value]
    if not _is_target(value):
        return value
    try:
        return hydra.utils.instantiate(value, _convert_="all")
    except InstantiationException as error:
        if isinstance(error.__cause__, DeepscanError):
            raise error.__cause__ from None
        cause = get_first_line(error.__cause__ or error)
        raise SettingsError(f"Cannot build {name}={value['_target_']}: {cause}") from error
