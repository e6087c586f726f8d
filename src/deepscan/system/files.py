"""Output path checks, atomic writes, and a cache of values that processes share."""

import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from deepscan.errors import OutputError
from deepscan.system.locks import acquire_lock

#: The components of a Shapefile, including the spatial indexes that a GIS may add.
_SHAPEFILE_SUFFIXES = (".shp", ".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn", ".sbx")
#: Files that a GIS creates beside a dataset. It would apply stale ones to a replacement.
_AUXILIARY_SUFFIXES = ("-wal", "-shm", ".aux.xml", ".ovr")
#: Names that are part of the run directory's format.
_CACHE_LOCK_NAME, _CACHE_MEMBER_NAME = "remembered.lock", "value"
#: Between a vector file and its layer. The second form is a layer's source as QGIS shows it.
_LAYER_SEPARATOR_PATTERN = re.compile(r"(?<=\w)(?::|\|layername=)")


def split_layer(path: Path) -> tuple[Path, str | None]:
    """Split `FILE:LAYER` into an existing file and a layer name, or else return `(path, None)`."""
    text = str(path)
    for separator in _LAYER_SEPARATOR_PATTERN.finditer(text):
        file = Path(text[: separator.start()])
        if file.suffix and file.exists() and not path.exists():
            return file, text[separator.end() :]
    return path, None


def check_output_path(path: Path, overwrite: bool, inputs: Iterable[object] = ()) -> None:
    """Check that `path` may be written. Call this before any expensive work.

    Args:
        path: The output file.
        overwrite: Whether an existing file may be replaced.
        inputs: The command's inputs, which are never replaced. Only paths are compared.

    Raises:
        OutputError: `path` is an input, a directory, locked, or exists without `overwrite`.
    """
    check_output_name(path, inputs)
    if not overwrite and any(file.exists() for file in _list_components(path)):
        raise OutputError(
            f"{path} already exists. Pass --overwrite (in Python, overwrite=True) to replace it."
        )
    check_file_unlocked(path)


def check_output_name(path: Path, inputs: Iterable[object]) -> None:
    """Raise `OutputError` if `path` is a directory, or resolves to one of the paths in `inputs`."""
    resolved_inputs = (
        os.path.realpath(split_layer(Path(os.path.expanduser(item)))[0])  # noqa: PTH111
        for item in inputs
        if isinstance(item, str | os.PathLike)
    )
    if path.exists() and os.path.realpath(path) in resolved_inputs:
        raise OutputError(f"{path} is one of the inputs. Choose another name for the output.")
    if path.is_dir():
        raise OutputError(f"{path} is a directory. Pass the path of the file to write.")


def check_file_unlocked(path: Path) -> None:
    """Raise `OutputError` if `path` cannot be replaced, as on Windows while it is open."""
    for file in _list_components(path) + _list_auxiliary_files(path):
        try:
            file.rename(file)  # A no-op that needs the same permission as replacing the file.
        except FileNotFoundError:
            continue
        except PermissionError as error:
            raise OutputError(
                f"{file} is open in another program, such as QGIS or Excel, or is protected. "
                "Close it there and run this again, or choose another name for the output."
            ) from error


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Create a hidden directory in `parent`, and delete it on exit.

    `tempfile` is unsuitable: on Windows its files stay private to their owner after a move.
    """
    directory = parent / f".writing-{token_hex(4)}"
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and move the file to `path` if the block succeeds.

    The temporary file has the same name, because a GeoPackage names its layer after the file.
    """
    with create_scratch_directory(path.parent) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        commit_file(temporary_path, path)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Flush `temporary_path` to disk and rename it to `path`, deleting stale auxiliary files.

    A Shapefile's old `.shp` is deleted first and its new one is moved last, so that a reader never
    opens a mixture of old and new components.
    """
    components = [file for file in _list_components(temporary_path) if file.exists()]
    for file in components:
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
    check_file_unlocked(path)
    stale_files = _list_auxiliary_files(path)
    if len(components) > 1:
        stale_files += _list_components(path)
    for file in stale_files:
        file.unlink(missing_ok=True)
    for file in reversed(components):
        file.replace(path if file == temporary_path else path.with_suffix(file.suffix))


def load_or_compute(cache_path: Path, compute: Callable[[], bytes]) -> bytes:
    """Return the value cached at `cache_path`, calling `compute` if it is missing or corrupt.

    A lock on the directory ensures that concurrent processes all get the first one's value.
    """
    with acquire_lock(cache_path.with_name(_CACHE_LOCK_NAME)):
        # The zip format provides a checksum. A corrupt archive can raise almost any exception.
        with suppress(Exception), zipfile.ZipFile(cache_path) as archive:
            return archive.read(_CACHE_MEMBER_NAME)
        value = compute()
        with (
            write_atomically(cache_path) as temporary_path,
            zipfile.ZipFile(temporary_path, "w") as archive,
        ):
            archive.writestr(_CACHE_MEMBER_NAME, value)
        return value


def _list_auxiliary_files(path: Path) -> list[Path]:
    return [Path(f"{path}{suffix}") for suffix in _AUXILIARY_SUFFIXES]


def _list_components(path: Path) -> list[Path]:
    """List the files that can make up the dataset at `path`, with the main file first."""
    if path.suffix.lower() != ".shp":
        return [path]
    return [path.with_suffix(suffix) for suffix in _SHAPEFILE_SUFFIXES]
