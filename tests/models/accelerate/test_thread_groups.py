"""Splitting a batch between groups of CPU threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import deepscan
from tests import scenes
from tests.detectors import BlobDetector

IMAGE = scenes.draw_boxes(scenes.generate_boxes(0, 30, 420, 160), 420, 160)


@pytest.fixture(autouse=True)
def restore_thread_count():
    original_thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(original_thread_count)


@pytest.mark.parametrize("architecture", ["crownnet", "retinanet"])
def test_detections_do_not_depend_on_thread_count(deepforest_directory, architecture):
    settings = {"model": "crowns-v1", "patch_size": 96, "score_thresh": 0.02}
    if architecture == "retinanet":
        settings = {"model": deepforest_directory, "patch_size": 400, "score_thresh": 0.02}
    detections = {}
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        detections[thread_count] = deepscan.predict_tile(IMAGE, precision="float32", **settings)
        # The default for new threads is unchanged.
        assert ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == thread_count
    assert len(detections[1]) > 3
    scenes.assert_boxes(detections[2], detections[1][scenes.BOX_COLUMNS], tolerance=0.01)


def test_user_module_runs_only_on_calling_thread():
    calling_threads = set()

    class ThreadRecorder(BlobDetector):
        def forward(self, images):
            calling_threads.add(threading.current_thread())
            return super().forward(images)

    torch.set_num_threads(2)
    deepscan.predict_tile(IMAGE, model=ThreadRecorder(), patch_size=96)
    assert calling_threads == {threading.current_thread()}
