"""The definition of a command, from which its parser and its `--help` are generated."""

import argparse
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from deepscan.cli import config
from deepscan.settings.base import Settings
from deepscan.settings.slurm import SlurmSettings

_HELP_WIDTH = 79


@dataclass(frozen=True)
class Command:
    """One subcommand of `deepscan`."""

    name: str
    #: One line, in lower case, for the list of commands.
    summary: str
    #: Complete command lines.
    examples: Sequence[str]
    #: Called with the parsed arguments. If there is a `schema`, they include `paths`, the
    #: positional arguments that are no overrides, and `settings`, the composed values.
    run: Callable[[argparse.Namespace], None]
    #: Adds the options that are not settings.
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None
    schema: type[Settings] | None = None
    #: The YAML file in `conf/`, without its suffix, if that differs from `name`.
    config_name: str | None = None
    #: The placeholder and the description of the positional paths.
    paths: tuple[str, str] = ("", "")
    #: Settings that also have an option, each with its placeholder. Hydra's override grammar
    #: cannot express every path or title.
    setting_options: Mapping[str, str] = field(default_factory=dict)
    #: The settings that `--help` describes. `--help-settings` describes all.
    common_settings: Sequence[str] = ()

    def parse_arguments(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse the arguments after the command's name. Exit on `--help` or a usage error."""
        parser = self.build_parser()
        args, unknown = parser.parse_known_intermixed_args(arguments)
        if unknown:
            parser.error(self._describe_unknown_option(unknown[0].split("=")[0], parser))
        if self.schema:
            self._move_overrides_to_options(args, parser, self.schema)
        if args.quiet:
            args.log_level = "WARNING"
        else:
            args.log_level = "DEBUG" if args.verbose else "INFO"
        return args

    def execute(self, args: argparse.Namespace) -> None:
        """Compose the settings, and then print them or run the command, as `args` request."""
        if self.schema is None:
            self.run(args)
            return
        if args.help_settings:
            print(_format_settings(self.schema, self.schema.model_fields))
            return
        args.paths, overrides = config.split_overrides(args.positionals)
        options = {name: getattr(args, name) for name in self.setting_options}
        args.settings = config.compose_settings(
            self.config_name or self.name, self.schema, args.config, overrides, options
        )
        if args.print_config:
            self.schema.parse(config.drop_targets(args.settings))
            config.print_settings(args.settings)
        else:
            self.run(args)

    def build_parser(self) -> argparse.ArgumentParser:
        """Build the parser of the arguments after the command's name."""
        parser = argparse.ArgumentParser(
            prog=f"deepscan {self.name}",
            usage=f"%(prog)s {self.paths[0]} [options] [name=value ...]" if self.schema else None,
            description=f"{self.summary[0].upper()}{self.summary[1:]}.",
            epilog=self._format_epilog().replace("%", "%%"),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if self.add_arguments:
            self.add_arguments(parser)
        if self.schema:
            self._add_setting_arguments(parser, self.schema)
        verbosity = parser.add_mutually_exclusive_group()
        verbosity.add_argument("-q", "--quiet", action="store_true", help="Log only problems.")
        verbosity.add_argument("-v", "--verbose", action="store_true", help="Log details too.")
        return parser

    def _describe_unknown_option(self, option: str, parser: argparse.ArgumentParser) -> str:
        """Return a usage error that suggests only an option or a setting of this command."""
        forms = {name: f"--{name.replace('_', '-')}" for name in _get_options(parser)}
        if self.schema:
            names = _list_setting_names(self.schema, self.schema.model_fields)
            forms = {name.removeprefix("slurm."): f"{name}=VALUE" for name in names} | forms
        name = option.lstrip("-").removeprefix("slurm.").replace("-", "_")
        if matches := get_close_matches(name, forms, n=1, cutoff=0.8):
            return f"there is no option {option}. Did you mean {forms[matches[0]]}?"
        return f"there is no option {option}. `deepscan {self.name} --help` lists them."

    def _move_overrides_to_options(
        self, args: argparse.Namespace, parser: argparse.ArgumentParser, schema: type[Settings]
    ) -> None:
        """Apply each `name=VALUE` in `args.positionals` that names an option and not a setting.

        Messages from the library name Python arguments, such as `image` and `overwrite=True`. On
        the command line those are options, so both spellings are accepted.
        """
        options = _get_options(parser)
        for override in config.split_overrides(args.positionals)[1]:
            name, _, value = override.partition("=")
            if name in schema.model_fields or name not in options:
                continue
            args.positionals.remove(override)
            action = options[name]
            if action.nargs != 0:
                action(parser, args, value)
            elif value.lower() == "true":
                action(parser, args, [])
            elif value.lower() != "false":
                parser.error(f"{name} must be true or false, not {value!r}.")

    def _add_setting_arguments(
        self, parser: argparse.ArgumentParser, schema: type[Settings]
    ) -> None:
        parser.add_argument("positionals", nargs="*", metavar=self.paths[0], help=self.paths[1])
        for name, metavar in self.setting_options.items():
            parser.add_argument(
                f"--{name.replace('_', '-')}",
                metavar=metavar,
                action="append" if name == "crop_model" else "store",
                help=_describe_with_default(schema, name).replace("%", "%%"),
            )
        parser.add_argument("-c", "--config", metavar="YAML", help="A file of settings.")
        parser.add_argument(
            "--print-config", action="store_true", help="Print the composed settings, and exit."
        )
        parser.add_argument(
            "--help-settings", action="store_true", help="Describe every setting, and exit."
        )

    def _format_epilog(self) -> str:
        sections = ["examples:\n" + textwrap.indent("\n".join(self.examples), "  ")]
        if self.schema:
            heading = "most used settings, written name=value (--help-settings lists all):"
            sections.append(f"{heading}\n{_format_settings(self.schema, self.common_settings)}")
        return "\n\n".join(sections)


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--overwrite`."""
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing output.")


def _get_options(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Return the options of `parser` by destination name. argparse has no public accessor."""
    return {action.dest: action for action in parser._actions if action.option_strings}


def _list_setting_names(schema: type[Settings], names: Iterable[str]) -> list[str]:
    """Return `names`, with `slurm` expanded to `slurm.NAME` if `schema` requests resources."""
    names = list(names)
    if isinstance(schema.get_defaults().get("slurm"), dict) and "slurm" in names:
        names.remove("slurm")
        names += [f"slurm.{name}" for name in SlurmSettings.model_fields]
    return names


def _describe_with_default(schema: type[Settings], name: str) -> str:
    """Describe the setting `name` in plain text. `slurm.NAME` is a field of `SlurmSettings`."""
    if name.startswith("slurm."):
        return _describe_with_default(SlurmSettings, name.removeprefix("slurm."))
    description = schema.describe_setting(name).replace("`None`", "null").replace("`", "")
    default = schema.get_defaults()[name]
    if default is None or default == [] or isinstance(default, dict):
        return description
    return f"{description} Default: {config.format_value(default)}."


def _format_settings(schema: type[Settings], names: Iterable[str]) -> str:
    """Format the settings in `names` as two columns: the name, and its wrapped description."""
    names = _list_setting_names(schema, names)
    indent = max(map(len, names)) + 4
    return "\n".join(
        textwrap.fill(
            _describe_with_default(schema, name),
            _HELP_WIDTH,
            initial_indent=f"  {name}".ljust(indent),
            subsequent_indent=" " * indent,
        )
        for name in names
    )
