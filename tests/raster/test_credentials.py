"""Credentials in URLs: never stored or logged, and no obstacle to resuming or to later commands."""

import logging
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import escape
from zipfile import ZipFile

import pandas as pd
import pytest
import rasterio.shutil
from PIL import Image
from rasterio.crs import CRS

import deepscan
from deepscan.cli import main
from deepscan.urls import redact_secrets, redact_url
from tests.detectors import BlobDetector, FaultInjector
from tests.range_server import serve_file
from tests.scenes import SQUARES, draw_boxes, write_raster

SECRET = "hunter2"
BLOB_DETECTOR = "model._target_=tests.detectors.BlobDetector"
#: In each query, `{0}` is replaced by a value that changes when the URL is signed again.
SIGNED_QUERIES = {
    "s3": "X-Amz-Credential=A%2F{0}&X-Amz-Date={0}&X-Amz-Expires=60&X-Amz-Signature={0}",
    "s3 v2": "AWSAccessKeyId={0}&Expires={0}&Signature={0}&versionId=7",
    "gcs": "X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Signature={0}",
    "azure": "sp=r&st={0}&se={0}&skoid={0}&skt={0}&ske={0}&spr=https&sv=2024&sr=b&sig={0}",
    "cloudfront": "Policy={0}&Signature={0}&Key-Pair-Id={0}",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    path = Path(write_raster(directory / "a.tif", draw_boxes(SQUARES), driver="COG"))
    content = path.read_bytes()
    (directory / "cut.tif").write_bytes(content[:-200])
    (directory / "text.tif").write_text("not a raster")
    with ZipFile(directory / "a.zip", "w") as archive:
        archive.write(path, "a.tif")
    with serve_file(path) as server:
        server.path = path
        yield server


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.01")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("deepscan.urls._urls_by_name", {})


def list_files_with_secret(*inputs):
    files = [path for path in Path().rglob("*") if path.is_file() and path.name not in inputs]
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def test_no_secret_is_stored_or_logged(server, caplog):
    root = f"http://{server.host}"
    readable = [
        f"{server.url}?rlkey={SECRET}",
        f"{server.url}?{SECRET}",
        f"http://me:{SECRET}@{server.host}/a.tif?jwt={SECRET}",
        f"/vsicurl?use_head=no&url={quote(f'{server.url}?password={SECRET}', safe='')}",
        f"/vsizip/{{/vsicurl/{root}/a.zip?code={SECRET}}}/a.tif",
    ]
    unreadable = [f"{root}/{name}.tif?code={SECRET}" for name in ("gone", "text", "cut")]
    unreadable += [f"{root}/cut.tif?a=b/{SECRET}&c={SECRET}"]
    rasterio.shutil.copy(server.path, "a.vrt", driver="VRT")
    vrt_source = escape(f"/vsicurl/{root}/cut.tif?a=1&code={SECRET}")
    vrt_text = Path("a.vrt").read_text().replace(str(server.path), vrt_source)
    Path("a.vrt").write_text(vrt_text)
    Path("list.txt").write_text("\n".join([*readable, *unreadable, "a.vrt"]))
    with caplog.at_level(logging.DEBUG), pytest.raises(deepscan.PartialResultError) as exc_info:
        deepscan.predict_to_file("list.txt", "out.csv", model=BlobDetector(), join_tiles=False)
    assert len(exc_info.value.failures) == len(unreadable) + 1
    assert pd.read_csv("out.csv")["image_path"].nunique() == len(readable)
    text = f"{caplog.text}{exc_info.value}\n{exc_info.value.failures}"
    assert not [line for line in text.splitlines() if SECRET in line]
    assert not list_files_with_secret("list.txt", "a.vrt")


def test_frame_has_no_secret_and_can_be_plotted(server):
    frame = deepscan.predict_tile(f"{server.url}?password={SECRET}", model=BlobDetector())
    assert SECRET not in f"{frame.to_csv()}{frame.attrs}"
    deepscan.plot(frame, output="a.png")


def test_later_commands_take_the_url_as_image(server, monkeypatch):
    assert main(["predict", f"{server.url}?jwt={SECRET}", "-o", "a.csv", BLOB_DETECTOR]) == 0
    monkeypatch.setattr("deepscan.urls._urls_by_name", {})
    for index, token in enumerate([SECRET, f"renewed/{SECRET}"]):
        url = f"{server.url}?jwt={token}"
        table = deepscan.summarize("a.csv", image=url, output=f"counts-{index}.csv")
        assert table["count"].sum() == len(SQUARES)
        deepscan.plot("a.csv", image=url, output=f"{index}.png")
    assert not list_files_with_secret()


def test_labels_that_name_a_url_are_read_without_its_secret(server):
    url = f"{server.url}?jwt={SECRET}"
    labels = pd.DataFrame(SQUARES, columns=["xmin", "ymin", "xmax", "ymax"])
    labels.assign(image_path=url, label="Tree").to_csv("labels.csv", index=False)
    frame = deepscan.read_annotations("labels.csv")
    assert len(frame) == len(SQUARES) and SECRET not in f"{frame.to_csv()}{frame.attrs}"


@pytest.mark.parametrize("argument", ["--aoi={}", "--model={}", "--config={}", "gsd='{}'"])
def test_refused_argument_is_reported_without_secret(server, capsys, argument):
    url = f"http://me:{SECRET}@{server.host}/plots.gpkg?code={SECRET}"
    assert main(["predict", str(server.path), "-o", "a.csv", argument.format(url)]) == 1
    assert SECRET not in capsys.readouterr().err


@pytest.mark.parametrize("provider", SIGNED_QUERIES)
def test_url_that_is_signed_again_resumes(server, monkeypatch, provider):
    def predict(signature):
        url = f"{server.url}?{SIGNED_QUERIES[provider].format(signature)}"
        return deepscan.predict_to_file(url, "a.csv", model=FaultInjector(), batch_size=1)

    monkeypatch.setenv("WINDOW_COUNTER", "counter")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("FAIL_AFTER", "1")
        predict(f"{SECRET}a")
    assert not list_files_with_secret()
    summary = predict(f"{SECRET}b")
    assert summary.windows_run == summary.windows - 1


@pytest.mark.parametrize(
    "template",
    [
        "https://host/download?key={}",
        "https://me:p/ss@{0}@host/a.tif?token={0}",
        "/vsizip/vsicurl/https://host/a.zip?token={}",
        "zip+https://host/a.zip?token={}!a.tif",
        'NETCDF:"/vsicurl/https://host/a.nc?token={}":rgb',
        "/vsicurl?header.Authorization={}&url=https://host/a.tif",
        "/vsicurl?url=https%3A%2F%2Fme%3A{0}%40host%2Fa.tif%3Fid%3D{0}",
        "/vsicurl/host/a.tif?token={}",
    ],
)
def test_redaction_is_distinct_and_idempotent(template):
    url = template.format(SECRET)
    name = redact_url(url)
    assert SECRET not in name and name != redact_url(template.format("other"))
    assert redact_url(name) == name
    for message in ("Cannot read {}: gone.", "No file '{}'.", "{}, band 1"):
        assert redact_secrets(message.format(name)) == message.format(name)
        assert SECRET not in redact_secrets(message.format(url))


@pytest.mark.parametrize(
    "path", ["a?.tif", "C:/a@b/c.tif", "vrt://a.tif?bands=1", "https://host:8/a@2x.png", "s3://a/b"]
)
def test_path_without_credentials_is_unchanged(path):
    assert redact_url(path) == path


@pytest.mark.parametrize("template", ["{}", "/vsicurl/{}?a=1", "/vsicurl?use_head=no&url={}"])
def test_prj_is_read_with_gdal_http_headers(tmp_path, monkeypatch, template):
    Image.fromarray(draw_boxes(SQUARES[:1], 100, 100).transpose(1, 2, 0)).save("a.png")
    Path("a.pgw").write_text("0.1\n0\n0\n-0.1\n400000\n3280000\n")
    Path("a.prj").write_text(CRS.from_epsg(32617).to_wkt())
    monkeypatch.setenv("GDAL_HTTP_HEADERS", f"Authorization: {SECRET}")
    with serve_file(tmp_path / "a.png", authorization=SECRET) as server:
        frame = deepscan.predict_tile(template.format(server.url), model=BlobDetector())
    assert frame.crs == "EPSG:32617"
