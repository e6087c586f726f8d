"""The three dataloader strategies: equal rows, batching and prefetching."""

import threading
from pathlib import Path

import numpy as np
import pytest
import rasterio
from pandas.testing import assert_frame_equal
from torch.utils.data import DataLoader

import deepscan
from deepscan.datasets import MultiImage, SingleImage, TiledRaster
from tests import scenes
from tests.detectors import BatchRecorder, BlobDetector

STRATEGIES = ["single", "batch", "window"]


@pytest.fixture
def reads(monkeypatch):
    """Each read that reaches GDAL, as (thread name, pixel count)."""
    calls, original_open = [], rasterio.open

    class ReadRecorder:
        def __init__(self, dataset):
            self.dataset = dataset

        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def read(self, *args, window, **options):
            calls.append((threading.current_thread().name, window.width * window.height))
            return self.dataset.read(*args, window=window, **options)

    def open_with_recorder(path, *args, **options):
        dataset = original_open(path, *args, **options)
        return ReadRecorder(dataset) if "sharing" in options else dataset

    monkeypatch.setattr(rasterio, "open", open_with_recorder)
    return calls


@pytest.mark.parametrize("seed", range(6))
def test_rows_are_independent_of_strategy_batch_size_and_workers(tmp_path, seed):
    rng, paths, box_count = np.random.default_rng(seed), [], 0
    for index in range(rng.integers(1, 5)):
        width, height = rng.integers(40, 900, 2)
        boxes = scenes.generate_boxes(seed + index, 12, width, height, (6, 30))
        layout = {"tiled": True} if rng.random() < 0.5 else {}
        paths.append(
            scenes.write_raster(
                tmp_path / f"{index}.tif", scenes.draw_boxes(boxes, width, height), **layout
            )
        )
        box_count += len(boxes)
    window_settings = {
        "patch_size": int(rng.integers(100, 400)),
        "patch_overlap": rng.uniform(0.03, 0.3),
    }
    expected = deepscan.predict_tile(paths, model=BlobDetector(), **window_settings)
    assert len(expected) == box_count
    for strategy in STRATEGIES * 2:
        loader_settings = {
            "batch_size": int(rng.integers(1, 12)),
            "workers": int(rng.integers(0, 5)),
        }
        result = deepscan.predict_tile(
            paths,
            model=BlobDetector(),
            dataloader_strategy=strategy,
            **window_settings,
            **loader_settings,
        )
        assert_frame_equal(result, expected, check_exact=True)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rows_are_attributed_to_their_raster(tmp_path, strategy):
    names = ["a/x.tif", "b/x.tif", "c.tif", "d.tif", "e.tif"]
    paths = [
        scenes.write_raster(
            tmp_path / name,
            scenes.draw_boxes([(40 * i, 10, 40 * i + 20, 30) for i in range(n)], 190 * n, 130 * n),
        )
        for n, name in enumerate(names, 1)
    ]
    result = deepscan.predict_tile(paths, model=BlobDetector(), dataloader_strategy=strategy)
    assert result.groupby("image_path", sort=False).size().to_dict() == dict(
        zip(paths, range(1, 6), strict=True)
    )


@pytest.mark.parametrize(
    ("strategy", "sizes"), [("batch", [4, 2]), ("auto", [4, 2]), ("single", [1] * 6)]
)
def test_batches_mix_images_except_under_single_strategy(strategy, sizes):
    model = BatchRecorder()
    images = [scenes.draw_boxes(width=100 + 30 * n, height=200) for n in range(6)]
    deepscan.predict_tile(image=images, model=model, batch_size=4, dataloader_strategy=strategy)
    assert [shape[0] for shape in model.batches] == sizes


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layout", [{"tiled": True}, {}, {"driver": "PNG"}])
def test_each_pixel_is_decoded_once_off_main_thread(tmp_path, reads, strategy, layout):
    path = scenes.write_raster(tmp_path / "a", scenes.draw_boxes(scenes.SQUARES), **layout)
    result = deepscan.predict_tile(path, model=BlobDetector(), dataloader_strategy=strategy)
    scenes.assert_boxes(result, scenes.SQUARES)
    threads, sizes = zip(*reads, strict=True)
    assert sum(sizes) == 1200 * 1200 > 2 * max(sizes)
    assert "MainThread" not in threads


def test_tiled_raster_limits_prefetching(tmp_path, reads):
    path = scenes.write_raster(
        tmp_path / "a.tif", scenes.draw_boxes(width=1000, height=9000), tiled=True
    )
    next(iter(TiledRaster(path, model=BlobDetector(), batch_size=1, workers=1)))
    assert sum(size for _, size in reads) < 1000 * 9000 / 3


@pytest.mark.parametrize("dataset", [SingleImage, MultiImage, TiledRaster])
@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_data_loader_yields_each_window_once(ortho, dataset, processes):
    loader = DataLoader(
        dataset(Path(ortho), model=BlobDetector(), batch_size=3), None, num_workers=processes
    )
    indices = [window.index for batch in loader for group in batch.windows for window in group]
    assert sorted(indices) == list(range(16))
