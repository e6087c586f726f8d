"""Compare deepscan with DeepForest 2.1.0, with the same weights and interleaved measurements."""

import functools
import json
import subprocess
from pathlib import Path

import pandas as pd
import torch
from common import (
    BENCHMARK_DIRECTORY,
    BOX_COLUMNS,
    decode_rasters,
    measure_call,
    measure_fastest_call,
    measure_python,
    print_row,
    run_cases,
    write_square,
)
from stub_models import FixedBoxesDetector, SingleBoxDetector

import deepscan


class PeerProcess:
    """A client of `peer.py`, which the interpreter `python` runs in a separate process."""

    def __init__(self, python):
        self.process = subprocess.Popen(
            [python, BENCHMARK_DIRECTORY / "peer.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def request(self, task, **arguments):
        """Call the function `task` of `peer.py`, and return its result."""
        message = json.dumps({"task": task, **arguments}, default=str)
        print(message, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def request_fastest(self, repeat_count, task, **arguments):
        """Return the seconds and the result of the fastest of `repeat_count` requests."""
        replies = (self.request(task, **arguments) for _ in range(repeat_count))
        return min(replies, key=lambda reply: reply[0])

    def close(self):
        self.process.communicate()


@functools.cache
def get_shared_peer(python):
    """Return one `PeerProcess` for all cases, so that its imports and models stay loaded."""
    return PeerProcess(python)


def compare_detectors(args):
    """Predict the scene after a warm-up, with default settings on both sides except `precision`."""
    model = deepscan.load_model(args.model)
    variants = {
        "auto": {"model": model, "precision": "auto"},
        "float32": {"model": model, "precision": "float32"},
        "int8": {"model": model, "precision": "int8"},
        "crowns-v1": {"model": deepscan.load_model("crowns-v1")},
        "crowns-v2": {"model": deepscan.load_model("crowns-v2")},
        "crowns-v2, int8": {"model": deepscan.load_model("crowns-v2"), "precision": "int8"},
    }
    if torch.cuda.is_available():
        del variants["int8"], variants["crowns-v2, int8"]
    peer, warmup_path = get_shared_peer(args.peer_python), write_square(args, 400)
    peer.request("measure_deepforest", path=warmup_path, checkpoint=args.model)
    for settings in variants.values():
        deepscan.predict_tile(warmup_path, **settings)

    measurements = {name: [] for name in ["DeepForest", *variants]}
    for _ in range(args.repeats):
        seconds, columns = peer.request(
            "measure_deepforest", path=args.scene, checkpoint=args.model
        )
        detections = pd.DataFrame(columns).assign(image_path=args.scene, label="Tree")
        measurements["DeepForest"].append((seconds, detections))
        for name, settings in variants.items():
            measurements[name].append(measure_call(deepscan.predict_tile, args.scene, **settings))

    print_row("run", "seconds, each repeat", "times DeepForest", "boxes", "F1")
    peer_seconds = min(seconds for seconds, _ in measurements["DeepForest"])
    for name, repeats in measurements.items():
        durations = [round(seconds, 2) for seconds, _ in repeats]
        _, detections = repeats[0]
        f1 = deepscan.evaluate(detections, Path(args.scene).with_suffix(".xml")).f1
        print_row(name, durations, peer_seconds / min(durations), len(detections), f"{f1:.3f}")


def compare_overhead(args):
    """Predict a 10,000 px square with a stub model, which leaves only reading and merging."""
    seconds = compare_strategies(args, SingleBoxDetector(), [{"use_stub": True}])
    peer, path = get_shared_peer(args.peer_python), write_square(args, 10_000)
    sahi_seconds, _ = peer.request_fastest(args.repeats, "measure_sahi", path=path)
    print_row("SAHI", sahi_seconds, seconds, sahi_seconds / seconds)
    decode_seconds, _ = measure_fastest_call(
        args.repeats, decode_rasters, [path], num_threads="ALL_CPUS"
    )
    print_row("decoding once, on every core", decode_seconds, seconds, decode_seconds / seconds)


def compare_on_gpu(args):
    """Predict a 10,000 px square on one GPU, with DeepForest's default and larger batch sizes."""
    if not torch.cuda.is_available():
        print("Skipped: no CUDA device is available.")
        return
    peer_variants = [{}, {"batch_size": 8}, {"batch_size": 32}]
    compare_strategies(args, deepscan.load_model(args.model), peer_variants)


def compare_strategies(args, model, peer_variants):
    """Print DeepForest's seconds for each dataloader strategy and variant. Return deepscan's.

    Args:
        args: The parsed command line.
        model: The model that deepscan runs.
        peer_variants: Dicts of extra arguments for `measure_deepforest`.
    """
    peer = get_shared_peer(args.peer_python)
    warmup_path, path = write_square(args, 400), write_square(args, 10_000)
    deepscan.predict_tile(warmup_path, model=model)
    seconds, _ = measure_fastest_call(
        args.repeats, deepscan.predict_tile, path, model=model, devices=1
    )
    print_row("DeepForest's settings", "its seconds", "deepscan's", "ratio")
    for variant in peer_variants:
        options = {"checkpoint": args.model, **variant}
        peer.request("measure_deepforest", path=warmup_path, **options)
        for strategy in ("single", "batch", "window"):
            peer_seconds, _ = peer.request_fastest(
                args.repeats,
                "measure_deepforest",
                path=path,
                dataloader_strategy=strategy,
                **options,
            )
            print_row(f"{strategy} {variant}", peer_seconds, seconds, peer_seconds / seconds)
    return seconds


def compare_evaluation(args):
    """Evaluate the bundled model's detections against the scene's labels."""
    labels = deepscan.read_annotations(Path(args.scene).with_suffix(".xml"))
    detections = deepscan.predict_tile(args.scene)
    peer_seconds, match_count = get_shared_peer(args.peer_python).request_fastest(
        args.repeats,
        "measure_evaluation",
        detections=detections[[*BOX_COLUMNS, "score"]].to_dict("list"),
        labels=labels[BOX_COLUMNS].to_dict("list"),
    )
    seconds, scores = measure_fastest_call(args.repeats, deepscan.evaluate, detections, labels)
    print_row("DeepForest", peer_seconds, f"{match_count} matches")
    print_row("deepscan", seconds, f"{scores.tp} matches", peer_seconds / seconds)


def compare_startup(args):
    """Predict one window in a new process, including its imports."""
    path, output = write_square(args, 400), args.scratch / "one.gpkg"

    def run_new_peer():
        peer = PeerProcess(args.peer_python)
        peer.request("measure_deepforest", path=path, checkpoint=args.model)
        peer.close()

    peer_seconds, _ = measure_fastest_call(args.repeats, run_new_peer)
    print_row("process", "seconds", "times DeepForest")
    print_row("DeepForest", peer_seconds, 1)
    script = f"import deepscan; deepscan.predict_tile({str(path)!r}, model={args.model!r})"
    python_arguments = {
        "Python": ["-c", script],
        "command line": ["-m", "deepscan", "predict", path, "-o", output, "--model", args.model],
        "--help": ["-m", "deepscan", "--help"],
        "import deepscan": ["-c", "import deepscan"],
    }
    for name, arguments in python_arguments.items():
        durations = []
        for _ in range(args.repeats):
            output.unlink(missing_ok=True)
            durations.append(measure_python(*arguments).seconds)
        print_row(name, min(durations), peer_seconds / min(durations))


def compare_crop_classification(args):
    """Classify the scene's labelled boxes with a ResNet-50 that DeepForest saved."""
    boxes = deepscan.read_annotations(Path(args.scene).with_suffix(".xml"))[BOX_COLUMNS]
    peer, classifier_directory = get_shared_peer(args.peer_python), args.scratch / "classifier"
    peer.request("measure_deepforest", path=write_square(args, 400), checkpoint=args.model)
    peer.request("save_classifier", directory=classifier_directory)
    peer_seconds, peer_labels = peer.request_fastest(
        args.repeats,
        "measure_classifier",
        path=args.scene,
        checkpoint=args.model,
        boxes=boxes.to_dict("list"),
    )

    detector = FixedBoxesDetector(boxes.to_numpy())
    predict = functools.partial(deepscan.predict_tile, args.scene, model=detector, patch_size=2500)
    classifier = deepscan.load_model(classifier_directory)
    label_note = f"(its labels: {peer_labels.count('A')} A)"
    print_row("precision", "seconds", "times DeepForest", "same labels", label_note)
    # DeepForest is timed on its crop step alone, so the run without a classifier is subtracted.
    detection_seconds, _ = measure_fastest_call(2, predict)
    for precision in ("auto", "float32"):
        total_seconds, detections = measure_fastest_call(
            args.repeats, predict, crop_model=classifier, precision=precision
        )
        seconds = total_seconds - detection_seconds
        equal_count = (detections.cropmodel_label == peer_labels).sum()
        agreement = f"{equal_count} of {len(peer_labels)}"
        print_row(precision, seconds, peer_seconds / seconds, agreement)


CASES = {
    "detector": compare_detectors,
    "free": compare_overhead,
    "startup": compare_startup,
    "crops": compare_crop_classification,
    "scoring": compare_evaluation,
    "gpu": compare_on_gpu,
}

if __name__ == "__main__":
    run_cases(__doc__, CASES)
