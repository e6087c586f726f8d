import os
import signal
from pathlib import Path

import pytest

from tests import scenes

SHARED = Path(__file__).parents[2] / "shared"

# The tests run in parallel, and each would otherwise start a thread for every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts background jobs with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The directory of real imagery and a DeepForest checkpoint, beside the repository."""
    if not (SHARED / "data" / "neon").is_dir():
        pytest.skip("needs the real imagery in ../shared")
    return SHARED


@pytest.fixture
def ortho(tmp_path):
    """A GeoTIFF of `scenes.SQUARES`."""
    return scenes.write_raster(tmp_path / "ortho.tif", scenes.draw_boxes(scenes.SQUARES))
