import re
import shlex
import shutil

import geopandas as gpd
import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

import deepscan
from deepscan.cli import COMMANDS, main
from deepscan.demo import draw_forest
from docs.generate_reference import SETTINGS_SECTIONS, render_pages
from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def run_shell_example(line):
    program, *arguments = shlex.split(line, comments=True)
    if arguments[0] == "train":
        arguments += ["max_steps=2", "window_size=64"]
    assert program == "deepscan" and main(arguments) == 0, line


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """The files that the examples refer to."""
    directory = tmp_path_factory.mktemp("survey")
    crowns = draw_forest(directory / "forest.tif", side=480)
    crowns.to_file(directory / "labels.gpkg")
    in_pixels = deepscan.read_annotations(directory / "labels.gpkg", image=directory / "forest.tif")
    in_pixels.drop(columns="geometry").assign(image_path="forest.tif").to_csv(
        directory / "labels.csv", index=False
    )
    plots = crowns.centroid[:2].buffer(9)
    gpd.GeoDataFrame({"plot": ["A", "B"]}, geometry=plots).to_file(directory / "plots.gpkg")
    pd.DataFrame({"plot": ["A", "B"]}).join(
        plots.centroid.to_crs(4326).get_coordinates().set_axis(["longitude", "latitude"], axis=1)
    ).to_csv(directory / "centres.csv", index=False)
    (directory / "survey.yaml").write_text("score_thresh: 0.3\n")
    (directory / "flights").mkdir()
    shutil.copy(directory / "forest.tif", directory / "flights")
    return directory


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_python_examples_run(page, survey, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(survey, tmp_path / "survey"))
    names = {"__name__": "__example__"}
    for example in extract_examples(page):
        exec(compile(example, page.name, "exec"), names)
    assert names["deepscan"] is deepscan


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page, "bash")], ids=lambda page: page.name
)
def test_shell_examples_run(page, survey, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(survey, tmp_path / "survey"))
    for line in "".join(extract_examples(page, "bash")).replace("\\\n", "").splitlines():
        if not line.startswith("python3"):  # The README's installation, which `.ci/run` runs.
            run_shell_example(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_generated_reference_is_current():
    for path, expected in render_pages().items():
        assert path.read_text(encoding="utf-8") == expected, "Run docs/generate_reference.py."


@pytest.mark.parametrize("section", SETTINGS_SECTIONS, ids=lambda section: section[0])
def test_every_setting_has_a_description(section):
    _, schema, _ = section
    assert [name for name in schema.model_fields if not schema.describe_setting(name)] == []


def test_examples_in_help_run(survey, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(survey, tmp_path / "survey"))
    for name, command in COMMANDS.items():
        if name not in ("demo", "doctor"):  # They take no arguments, and have their own tests.
            for example in command.examples:
                run_shell_example(example)


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(
        r"^python3 .*pytest$", (ROOT / "README.md").read_text(encoding="utf-8"), re.M
    )
    assert command in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebook_has_no_stored_outputs_and_runs(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
