"""The search order of `ImageResolver.resolve_paths`."""

import pytest

from deepscan.io.image_resolver import ImageResolver


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


def write_file(path, size=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    return str(path)


def resolve_path(name, *args):
    return ImageResolver().resolve_paths([name], *args)[name]


def test_recorded_path_is_tried_in_current_then_original_directory(tmp_path):
    arguments = tmp_path / "new/check.gpkg", {"a.tif": {"path": "in/a.tif"}}, tmp_path / "old"
    by_name = write_file(tmp_path / "new/a.tif")
    assert resolve_path("a.tif", *arguments) == by_name
    unmoved = write_file(tmp_path / "old/in/a.tif")
    assert resolve_path("a.tif", *arguments) == unmoved
    moved = write_file(tmp_path / "new/in/a.tif")
    assert resolve_path("a.tif", *arguments) == moved


def test_ancestors_are_searched_only_for_predictions(tmp_path):
    in_parent = write_file(tmp_path / "a.tif")
    in_image_directory = write_file(tmp_path / "out/images/a.tif")
    assert resolve_path("a.tif", tmp_path / "out/result.gpkg", {}) == in_parent
    assert resolve_path("a.tif", tmp_path / "out/labels.csv") == in_image_directory


def test_file_of_another_size_is_skipped(tmp_path):
    recorded_path = str(tmp_path / "deleted/a.tif")
    arguments = tmp_path / "out/result.gpkg", {"a.tif": {"path": recorded_path, "bytes": 2}}
    write_file(tmp_path / "cwd/a.tif", size=1)
    assert resolve_path("a.tif", *arguments) == recorded_path
    expected = write_file(tmp_path / "out/images/a.tif", size=2)
    assert resolve_path("a.tif", *arguments) == expected
