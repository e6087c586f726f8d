"""Library calls restore process-wide state, and work in a user's forked processes."""

import sys

import pytest

from tests.commands import start_python, wait_for_exit

PROCESS_STATE_SCRIPT = """
import csv, gc, logging, signal, sys, warnings
import geopandas, matplotlib.figure, pytorch_lightning, rasterio, scipy.ndimage, scipy.spatial
import scipy.special, scipy.sparse.csgraph, torch, torchvision, pyogrio
from PIL import Image

def get_state():
    loggers = {n: (l.level, len(l.handlers)) for n in names for l in [logging.getLogger(n)]}
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(
        collector=(gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()),
        filters=list(warnings.filters), loggers=loggers, signals=signals,
        cache=rasterio.env.get_gdal_config("GDAL_CACHEMAX"), cells=csv.field_size_limit(),
        threads=torch.get_num_threads(),
    )

names = ["", *logging.root.manager.loggerDict]
Image.effect_noise((500, 500), 40).convert("RGB").save(photo := sys.argv[1])
before = get_state()
import deepscan
result = deepscan.predict_tile(photo, image_gsd=0.1, score_thresh=0.01)
deepscan.inspect(photo), deepscan.summarize(result), deepscan.plot(result)
deepscan.evaluate(result, result)
changed = {name: (before[name], now) for name, now in get_state().items() if now != before[name]}
assert not changed, changed
"""


def test_library_calls_restore_process_state(tmp_path):
    _, stderr = wait_for_exit(start_python("-c", PROCESS_STATE_SCRIPT, tmp_path / "photo.png"))
    assert "Warning" not in stderr


FORKED_POOL_SCRIPT = """
import multiprocessing, pathlib, sys, torch, deepscan
from deepscan.demo import draw_forest

def count_detections(path):
    return len(deepscan.predict_tile(path, model=model, accelerator="cpu"))

torch.set_num_threads(2)
draw_forest(path := pathlib.Path(sys.argv[1]), side=300)
model = deepscan.load_model("crowns-v2")
parent_count = count_detections(path)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(count_detections, [path]).get(60) == parent_count > 0
assert torch.get_num_threads() == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_forked_pool_predicts_after_parent_used_model(tmp_path):
    wait_for_exit(
        start_python("-c", FORKED_POOL_SCRIPT, tmp_path / "forest.tif", OMP_NUM_THREADS=2)
    )
