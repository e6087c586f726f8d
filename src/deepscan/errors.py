"""Exception types, exit codes, and helpers that format error messages."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from deepscan.urls import redact_secrets

EXIT_FAILED = 1
#: Some rasters failed, and the result of the others was written.
EXIT_PARTIAL = 3
#: EX_TEMPFAIL: the run was interrupted, and the same command resumes it.
EXIT_INTERRUPTED = 75

_MAX_LISTED_IMAGES = 3


class DeepscanError(Exception):
    """Base class of every error that deepscan raises. Its message names the cause and a remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class SettingsError(DeepscanError, ValueError):
    """A setting is unknown, out of range, or in conflict with another."""


class InputError(DeepscanError):
    """An input is missing, ambiguous or malformed."""


class RasterError(InputError):
    """One raster cannot be read, or is incompatible with the model."""


class ModelError(DeepscanError):
    """A model cannot be found or loaded, or returned an invalid output."""


class OutputError(DeepscanError):
    """A result cannot be written to the requested path or format."""


class RunError(DeepscanError):
    """A run ended before completion. Its finished windows are saved."""


class RunInterrupted(RunError):
    """A signal stopped the run."""


class MissingExtraError(DeepscanError, ImportError):
    """An optional dependency is not installed."""


class PartialResultError(DeepscanError):
    """Some rasters failed, and the others succeeded.

    Attributes:
        result: The return value for the rasters that succeeded.
        failures: The error message of each failed raster, by path.
    """

    def __init__(
        self, message: str, result: Any = None, failures: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.result = result
        self.failures = failures or {}


def import_optional(package: str, purpose: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        package: The module name, which is also the name of the extra that installs it.
        purpose: The feature that needs it, as the subject of the error message.

    Raises:
        MissingExtraError: `package` is not installed.
    """
    try:
        return import_module(package)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the package {package}. "
            f'In your clone of deepscan, run: pip install ".[{package}]"'
        ) from error


def format_image_names(images: Sequence[str]) -> str:
    """Format `images` for a message, as "image a.tif" or "images a, b, c and 4 more"."""
    noun = "images" if len(images) > 1 else "image"
    text = f"{noun} {', '.join(images[:_MAX_LISTED_IMAGES])}"
    if len(images) > _MAX_LISTED_IMAGES:
        text += f" and {len(images) - _MAX_LISTED_IMAGES} more"
    return text


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`'s message, to quote a library's error in a message."""
    return str(error).strip().partition("\n")[0]
