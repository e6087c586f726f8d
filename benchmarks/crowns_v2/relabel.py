"""Fuse DeepForest's boxes with the first model's predictions, as labels for the second run.

    python benchmarks/crowns_v2/relabel.py WORK MODEL

This reads WORK/labels.csv and writes WORK/relabelled.csv.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from prepare import BOX_COLUMNS, read_image
from torch.nn import functional as F
from torchvision.ops import box_iou, nms

import deepscan
from deepscan.models.base import InferenceConfig

#: Test-time augmentations: a scale factor, and the N x C x H x W dimensions to flip.
AUGMENTATIONS = [(1.12, []), (1.28, [2, 3]), (1.5, [2]), (0.9, [3])]
#: The weight of the existing boxes in the fusion. The augmentations divide the rest equally.
TEACHER_WEIGHT = 0.55
#: The lowest score that is fused, and the lowest fused score that is written.
MIN_INPUT_SCORE = 0.05
MIN_OUTPUT_SCORE = 0.15
#: Tiles whose labels are imprecise or incomplete are fused too, with this score for each box.
LOOSE_LABEL_SCORE = 0.6


def predict_augmented(detector, image):
    """Yield the boxes and scores for each augmentation, in the pixels of the square `image`."""
    pixels, size = torch.from_numpy(image).permute(2, 0, 1)[None], len(image)
    for scale, flipped_dims in AUGMENTATIONS:
        scaled = F.interpolate(pixels, round(size * scale), mode="bicubic", antialias=True)
        (output,) = detector(scaled.clamp(0, 1).flip(flipped_dims))
        boxes = output["boxes"] * size / scaled.shape[-1]
        for dim in flipped_dims:
            min_column, max_column = (1, 3) if dim == 2 else (0, 2)
            boxes[:, [min_column, max_column]] = size - boxes[:, [max_column, min_column]]
        yield boxes, output["scores"]


def fuse_boxes(predictions, weights):
    """Combine several predictions by weighted box fusion, and return the boxes and scores.

    Args:
        predictions: Pairs of K x 4 xyxy boxes and K scores. A prediction with no match for a box
            contributes a score of 0 to it.
        weights: One weight for each prediction. They sum to 1.
    """
    all_boxes = torch.cat([boxes for boxes, _ in predictions])
    all_scores = torch.cat([scores for _, scores in predictions])
    candidates = all_boxes[nms(all_boxes, all_scores, 0.6)]
    fused_scores, weighted_boxes = torch.zeros(len(candidates)), torch.zeros_like(candidates)
    for (boxes, scores), weight in zip(predictions, weights, strict=True):
        if len(boxes):
            ious, match_indices = box_iou(candidates, boxes).max(dim=1)
            contributions = weight * scores[match_indices] * (ious > 0.4)
            fused_scores += contributions
            weighted_boxes += contributions[:, None] * boxes[match_indices]
    fused_boxes = weighted_boxes / fused_scores[:, None]
    indices = nms(fused_boxes, fused_scores, 0.25)
    return fused_boxes[indices], fused_scores[indices]


def compute_fused_labels(detector, path, rows):
    """Return the new label rows of the image at `path`, which include at least its best box."""
    teacher = torch.tensor(rows[[*BOX_COLUMNS, "score"]].to_numpy("f4"))
    predictions = [(teacher[:, :4], teacher[:, 4]), *predict_augmented(detector, read_image(path))]
    augmentation_weights = [(1 - TEACHER_WEIGHT) / len(AUGMENTATIONS)] * len(AUGMENTATIONS)
    boxes, scores = fuse_boxes(predictions, [TEACHER_WEIGHT, *augmentation_weights])
    table = pd.DataFrame(np.c_[boxes, scores], columns=[*BOX_COLUMNS, "score"])
    table = table.assign(image_path=path, label="Tree", source=rows["source"].iloc[0])
    return table[table["score"] >= min(MIN_OUTPUT_SCORE, table["score"].max())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("model")
    args = parser.parse_args()
    config = InferenceConfig(
        torch.device("cpu"), "bfloat16", MIN_INPUT_SCORE, nms_thresh=None, patch_size=400
    )
    detector = deepscan.load_model(args.model).prepare_for_inference(config)
    labels = pd.read_csv(args.work / "labels.csv", low_memory=False)
    labels.loc[labels["source"].str.endswith("-loose", na=False), "score"] = LOOSE_LABEL_SCORE
    has_score = labels["score"].notna()
    tables = [labels[~has_score]]
    for path, rows in labels[has_score].groupby("image_path"):
        tables.append(compute_fused_labels(detector, path, rows))
    pd.concat(tables).round(3).to_csv(args.work / "relabelled.csv", index=False)


if __name__ == "__main__":
    main()
