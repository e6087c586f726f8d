"""Detectors with negligible compute, for measuring the rest of a pipeline.

This module imports only torch, so that the interpreter of `--peer-python` can use it too.
"""

import torch


class SingleBoxDetector(torch.nn.Module):
    """Returns the same box for every window."""

    def forward(self, images):
        box = torch.tensor([[100.0, 100, 150, 150]])
        return [
            {"boxes": box.clone(), "scores": torch.tensor([0.9]), "labels": torch.tensor([0])}
            for _ in images
        ]


class FixedBoxesDetector(torch.nn.Module):
    """Returns the K x 4 array `boxes`, for a batch of one window."""

    def __init__(self, boxes):
        super().__init__()
        self.boxes = torch.tensor(boxes)

    def forward(self, images):
        ones = torch.ones(len(self.boxes))
        return [{"boxes": self.boxes.clone(), "scores": ones, "labels": ones.long()}]


class DenseDetector(torch.nn.Module):
    """Returns 64 objects of 30 px for each 400 px window, at positions taken from its pixel values.

    Args:
        kind: The output geometry: "boxes", "points" or "masks".
    """

    def __init__(self, kind="boxes"):
        super().__init__()
        self.kind = kind

    def forward(self, images):
        corners = images[:, :2, :8, :8].flatten(2).transpose(1, 2) * 370
        ones = torch.ones(64)
        return [
            {self.kind: self._build_geometries(top_left), "scores": ones, "labels": ones.long()}
            for top_left in corners
        ]

    def _build_geometries(self, top_left):
        if self.kind == "boxes":
            return torch.cat([top_left, top_left + 30], dim=1)
        centers = top_left + 15
        if self.kind == "points":
            return centers
        x_squared = (torch.arange(400) - centers[:, 0, None]) ** 2
        y_squared = (torch.arange(400) - centers[:, 1, None]) ** 2
        return x_squared[:, None] < 15**2 - y_squared[:, :, None]
