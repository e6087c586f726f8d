"""The package's metadata and public names. `lint-imports` checks its layers."""

import ast
import inspect
import pkgutil
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

import deepscan
from tests.commands import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def iter_imported_packages(path):
    """Yield the top-level package of each import statement in the file `path`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)


def parse_distribution_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def list_declared_distributions(include_dev):
    requirements = list(PYPROJECT["project"]["dependencies"])
    for extra, extra_requirements in PYPROJECT["project"]["optional-dependencies"].items():
        if include_dev or extra != "dev":
            requirements += extra_requirements
    return set(map(parse_distribution_name, requirements))


@pytest.mark.parametrize("directory", ["src", "tests"])
def test_every_imported_library_is_declared(directory):
    declared = list_declared_distributions(include_dev=directory == "tests")
    distributions = packages_distributions()
    exempt = {*sys.stdlib_module_names, "deepscan", "tests", "docs"}
    for path in (ROOT / directory).rglob("*.py"):
        for package in set(iter_imported_packages(path)) - exempt:
            providers = set(map(parse_distribution_name, distributions.get(package, [package])))
            assert declared & providers, f"{path} imports {package}"


def test_every_declared_library_is_pinned():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pinned = {parse_distribution_name(line) for line in lines if re.match(r"[\w.-]+==", line)}
    assert list_declared_distributions(include_dev=True) <= pinned


def test_every_package_is_in_the_wheel():
    source = ROOT / "src"
    packages = {".".join(p.parent.relative_to(source).parts) for p in source.rglob("__init__.py")}
    assert set(PYPROJECT["tool"]["setuptools"]["packages"]) == packages | {"deepscan.conf"}


@pytest.mark.parametrize("name", deepscan.__all__[2:])
def test_every_public_name_has_a_signature(name):
    # This evaluates the annotations, which fails on a name that only type checkers import.
    signature = inspect.signature(getattr(deepscan, name))
    assert bool(signature.parameters) == (name != "list_models")


@pytest.mark.parametrize(
    "name",
    [
        "deepscan.counting.SampleSettings",
        "deepscan.counting.SummarizeSettings",
        "deepscan.evaluation.EvaluateSettings",
        "deepscan.plotting.PlotSettings",
        "deepscan.settings.PredictSettings",
        "deepscan.training.TrainSettings",
    ],
)
def test_documented_settings_class_is_importable(name):
    assert pkgutil.resolve_name(name).model_fields
