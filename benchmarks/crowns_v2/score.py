"""Compute the metrics in a bundled model's card.

    python benchmarks/crowns_v2/score.py DATA MODEL [--test]

Without --test it reads only the validation plots, which are the ones to tune on.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image

import deepscan

BOX_COLUMNS = ["xmin", "ymin", "xmax", "ymax"]
#: F1 is also reported at a score threshold that is this much lower, and this much higher.
THRESHOLD_STEP = 0.1


def scale_image(image, factor, resampling=Image.BICUBIC):
    return image.resize([round(length * factor) for length in image.size], resampling)


def reduce_resolution(image):
    """Blur a 10 cm image to 30 cm, at the same size in pixels."""
    return scale_image(image, 1 / 3, Image.BOX).resize(image.size, Image.BICUBIC)


#: Each has a function of a PIL image, and the factor by which that scales box coordinates.
PERTURBATIONS = {
    "enlarged 2.5 times": (lambda image: scale_image(image, 2.5), 2.5),
    "blurred to 30 cm": (reduce_resolution, 1),
    "darkened by half": (lambda image: image.point(lambda value: value // 2), 1),
}


def predict(path, model, **settings):
    return deepscan.predict_tile(
        path, model=model, precision="float32", progress=False, join_tiles=False, **settings
    )


def print_metrics(name, detections, labels, threshold):
    """Print one line. `detections` must include scores down to `threshold - THRESHOLD_STEP`."""
    result = deepscan.evaluate(detections, labels, score_thresh=threshold)
    lower = deepscan.evaluate(detections, labels, score_thresh=threshold - THRESHOLD_STEP)
    higher = deepscan.evaluate(detections, labels, score_thresh=threshold + THRESHOLD_STEP)
    print(
        f"{name:38} F1 {result.f1:.3f}  precision {result.precision:.3f}  "
        f"recall {result.recall:.3f}  count {result.recall / result.precision - 1:+.1%}  "
        f"F1 with the threshold {THRESHOLD_STEP} lower {lower.f1:.3f}, higher {higher.f1:.3f}",
        flush=True,
    )


def score_plots(directory, model, threshold, perturbations):
    """Print the metrics of the plots in `directory`: overall, by site and by perturbation."""
    labels = deepscan.read_annotations(directory / "annotations.csv")
    detections = predict(directory, model, score_thresh=threshold - THRESHOLD_STEP)
    print_metrics(f"plots/{directory.name}", detections, labels, threshold)
    for site, site_labels in labels.groupby("site"):
        site_detections = detections[detections.image_path.isin(site_labels.image_path)]
        print_metrics(f"  {site}", site_detections, site_labels, threshold)
    for name, (perturb, box_scale) in perturbations.items():
        with tempfile.TemporaryDirectory() as image_directory:
            labels = pd.read_csv(directory / "annotations.csv")
            new_paths = {}
            for filename in labels.image_path.unique():
                new_paths[filename] = str(Path(image_directory, f"{filename}.png"))
                perturb(Image.open(directory / filename)).save(new_paths[filename])
            labels[BOX_COLUMNS] *= box_scale
            labels["image_path"] = labels.image_path.map(new_paths)
            detections = predict(image_directory, model, score_thresh=threshold - THRESHOLD_STEP)
            print_metrics(f"  {name}", detections, labels, threshold)


def score_neon(directory, model, threshold):
    """Print the metrics of the NEON test images: overall and by image."""
    detections = predict(directory, model, score_thresh=threshold - THRESHOLD_STEP)
    labels = deepscan.read_annotations(directory)
    print_metrics("neon/test", detections, labels, threshold)
    for path, image_labels in labels.groupby("image_path"):
        image_detections = detections[detections.image_path == path]
        print_metrics(f"  {Path(path).stem[:30]}", image_detections, image_labels, threshold)


def score_towns(directory, model, threshold):
    """Print the metrics of the urban images, each of which is predicted at its own resolution."""
    labels = pd.read_csv(directory / "annotations.csv")
    labels["image_path"] = [str(directory / filename) for filename in labels.image_path]
    frames = []
    for gsd, rows in labels.groupby("image_gsd"):
        paths = list(rows.image_path.unique())
        frames.append(predict(paths, model, image_gsd=gsd, score_thresh=threshold - THRESHOLD_STEP))
    detections = pd.concat(frames)[["image_path", *BOX_COLUMNS, "label", "score"]]
    print_metrics("towns", detections, labels, threshold)


def score_treeless(directory, model):
    """Print the false positive counts on 7 cm images without trees."""
    resampled_count = len(predict(directory, model, image_gsd=0.07))
    native_count = len(predict(directory, model))
    print(f"treeless: {resampled_count} false trees at 7 cm, {native_count} run as 10 cm")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--test", action="store_true", help="for a finished model only")
    args = parser.parse_args()
    # Two warnings are expected: the images have no resolution, and one site omits the other images.
    logging.getLogger("deepscan").setLevel(logging.ERROR)
    data_directory, model = args.data.resolve(), deepscan.load_model(args.model)
    threshold = model.spec.score_thresh
    if not args.test:
        score_plots(data_directory / "plots/validation", model, threshold, PERTURBATIONS)
        return
    score_plots(data_directory / "plots/validation", model, threshold, {})
    score_plots(data_directory / "plots/test", model, threshold, PERTURBATIONS)
    score_neon(data_directory / "neon/test", model, threshold)
    score_towns(data_directory / "towns", model, threshold)
    score_treeless(data_directory / "treeless", model)


if __name__ == "__main__":
    main()
