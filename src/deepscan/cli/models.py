"""The commands that list and create models: `models` and `train`."""

import argparse
import os

import deepscan
from deepscan.cli.command import Command, add_overwrite_argument
from deepscan.errors import SettingsError
from deepscan.settings.training import TrainSettings
from deepscan.system.process import disable_garbage_collection
from deepscan.system.signals import convert_signals_to_error


def _run_models(args: argparse.Namespace) -> None:
    print(deepscan.list_models().to_string(index=False, na_rep="-"))
    print("\nChoose one with --model NAME.")


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIRECTORY", help="Where to save the model.")
    add_overwrite_argument(parser)


def _run_train(args: argparse.Namespace) -> None:
    """Train a model, or resume the interrupted run in the output directory."""
    from deepscan.system.cluster import detect_shard

    settings = TrainSettings.parse(args.settings)
    if not (args.paths and args.output):
        raise SettingsError("Name the labels and a directory: deepscan train LABELS -o DIRECTORY")
    with disable_garbage_collection():
        from deepscan.training.run import run_training

    labels = args.paths[0] if len(args.paths) == 1 else args.paths
    shard = detect_shard(os.environ, "auto")
    with convert_signals_to_error("Stopped. The same command continues the training."):
        run_training(labels, args.output, args.overwrite, settings, shard)


MODELS = Command(
    name="models",
    summary="list the models that run by name",
    examples=["deepscan models"],
    run=_run_models,
)
TRAIN = Command(
    name="train",
    summary="train a model, or fine-tune one, on your labels",
    examples=["deepscan train labels.gpkg --image forest.tif -o my-model"],
    run=_run_train,
    add_arguments=_add_train_arguments,
    schema=TrainSettings,
    paths=("LABELS ...", "Label files or directories, or a directory with one for each class."),
    setting_options={
        "model": "MODEL",
        "backbone": "NAME",
        "image": "PATH",
        "aoi": "FILE",
        "validation": "LABELS",
    },
    common_settings=["max_steps", "gsd", "image_gsd", "label_column", "devices"],
)
