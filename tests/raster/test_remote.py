"""Reading rasters over HTTP and S3 from a loopback server: retries, ranges and redaction."""

import pytest
import shapely

import deepscan
from tests.commands import run_and_interrupt, wait_until
from tests.detectors import BlobDetector
from tests.range_server import serve_file
from tests.scenes import SQUARES, assert_boxes, draw_boxes, write_raster


@pytest.fixture(autouse=True)
def short_retry_delay(monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.01")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def cog(tmp_path):
    return write_raster(tmp_path / "cog.tif", draw_boxes(SQUARES), driver="COG")


@pytest.mark.parametrize("failing", [(), (1,), (2, 3), (5, 7)])
def test_http_503_is_retried(cog, failing):
    with serve_file(cog, failing) as server:
        detections = deepscan.predict_tile(server.url, model=BlobDetector())
    assert_boxes(detections, SQUARES)
    assert set(detections.image_path) == {server.url}


def test_s3_url_is_read(cog, monkeypatch):
    with serve_file(cog, [1]) as server:
        settings = {
            "S3_ENDPOINT": server.host,
            "HTTPS": "NO",
            "VIRTUAL_HOSTING": "FALSE",
            "NO_SIGN_REQUEST": "YES",
            "EC2_METADATA_DISABLED": "true",
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        assert_boxes(deepscan.predict_tile("s3://survey/cog.tif", model=BlobDetector()), SQUARES)


def test_small_aoi_fetches_under_a_tenth_of_the_file(tmp_path):
    box = (3900, 3900, 3950, 3950)
    path = write_raster(
        tmp_path / "big.tif",
        draw_boxes([box], 10_000, 10_000)[:1],
        driver="COG",
        compress="none",
        overviews="none",
    )
    with serve_file(path) as server:
        aoi = shapely.box(400_360, 3_279_560, 400_460, 3_279_660)
        assert_boxes(deepscan.predict_tile(server.url, model=BlobDetector(), aoi=aoi), [box])
        assert server.sent.value < 0.1 * 10_000**2


def test_missing_url_is_reported_without_credentials(tmp_path, cog):
    with serve_file(cog) as server:
        urls = [
            f"{server.url}?X-Amz-Signature=hunter2",
            f"http://me:hunter2@{server.host}/gone.tif",
        ]
        with pytest.raises(deepscan.PartialResultError, match=r"gone\.tif") as exc_info:
            deepscan.predict_to_file(urls, tmp_path / "out.csv", model=BlobDetector())
    assert exc_info.value.result.detections == len(SQUARES)
    output_texts = [path.read_text() for path in tmp_path.glob("out.csv*") if path.is_file()]
    assert len(output_texts) == 2 and "hunter2" not in "".join([*output_texts, str(exc_info.value)])


@pytest.mark.parametrize("cut", [(2, 3), (3, 4), (4, 5), (5, 7)])
def test_truncated_response_is_retried(cog, cut):
    with serve_file(cog, cut=cut) as server:
        assert_boxes(deepscan.predict_tile(server.url, model=BlobDetector()), SQUARES)


def test_sidecar_503_is_retried_or_raises(tmp_path):
    path = write_raster(tmp_path / "a.png", draw_boxes(SQUARES[:1], 100, 100), driver="PNG")
    with serve_file(path, [(".xml", request_number) for request_number in range(1, 4)]) as server:
        assert deepscan.predict_tile(server.url, model=BlobDetector()).crs == "EPSG:32617"
    with (
        serve_file(path, [(".xml", request_number) for request_number in range(99)]) as server,
        pytest.raises(deepscan.DeepscanError, match=r"aux\.xml.*503"),
    ):
        deepscan.predict_tile(server.url, model=BlobDetector())


@pytest.mark.parametrize("stall", [2, 6])
def test_interrupt_exits_while_server_stalls(tmp_path, stall):
    path = write_raster(
        tmp_path / "a.tif", draw_boxes(SQUARES, 3000, 3000), driver="COG", compress="none"
    )
    with serve_file(path, stall=stall) as server:
        arguments = (
            server.url,
            "-o",
            tmp_path / "out.csv",
            "model._target_=tests.detectors.BlobDetector",
        )
        with run_and_interrupt("predict", *arguments):  # The server stalls for minutes.
            wait_until(lambda: server.sent.value < 0)
