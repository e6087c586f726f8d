"""The resolution at which point labels are learned."""

import numpy as np
import pandas as pd
import pytest
from affine import Affine

from deepscan.settings.training import TrainSettings
from deepscan.training.plan import plan_training
from tests import scenes


def write_point_labels(path, gsd, diameter, spacing):
    """Write noisy disks on a grid, and return imprecise labels. Lengths are in pixels."""
    rng, size = np.random.default_rng(0), 4 * spacing
    y, x = np.mgrid[:size, :size] % spacing - spacing / 2
    pixels = rng.integers(0, 100, (3, size, size)) + 60 * (np.hypot(x, y) < diameter / 2)
    transform = Affine(gsd, 0, 400_000, 0, -gsd, 3_280_000)
    raster = scenes.write_raster(path, pixels.astype(np.uint8), transform)
    centers = (np.mgrid[:4, :4].reshape(2, -1).T + 0.5) * spacing
    points = centers + rng.normal(0, diameter / 12, centers.shape)
    return pd.DataFrame(points, columns=["x", "y"]).assign(image_path=raster)


@pytest.mark.parametrize(
    ("label", "diameter", "spacing", "expected_gsd"),
    [
        ("Tern", 24, 50, 0.017),
        ("Tern", 24, 250, 0.017),
        ("Tree", 24, 250, 0.017),
        ("Palm", 180, 250, 0.1),
        ("Palm", 0, 250, 0.1),
    ],
)
def test_gsd_fits_objects_under_points(tmp_path, label, diameter, spacing, expected_gsd):
    labels = write_point_labels(tmp_path / "a.tif", 0.017, diameter, spacing).assign(label=label)
    plan = plan_training(labels, TrainSettings(aoi="all"), 1)
    assert plan.settings.gsd == pytest.approx(expected_gsd, rel=0.25)
