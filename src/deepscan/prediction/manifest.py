"""The manifest of a job: the fingerprints that identify it, and the sidecar that records them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from secrets import token_hex

import torch

import deepscan
from deepscan.cache_keys import sort_settings
from deepscan.io.sidecar import JsonObject
from deepscan.models.adapters.modules import ModuleModel
from deepscan.models.fingerprint import compute_fingerprint
from deepscan.models.user_state import UnhashableStateError, compute_state_hash
from deepscan.prediction.merge import CompletedRun
from deepscan.prediction.plan import Plan
from deepscan.prediction.summary import RunSummary

#: The fields of `RunSummary` that describe the output, and not one attempt. They are stored keys.
STORED_SUMMARY_FIELDS = ("detections", "images", "windows", "windows_skipped")
#: Settings that never change a result, and those that are hashed in their resolved form.
_UNHASHED_SETTINGS = {
    "dataloader_strategy", "batch_size", "workers", "pin_memory", "accelerator", "devices",
    "progress", "precision", "transform", "output_crs", "weights",
}  # fmt: skip
#: The order in which the other settings are hashed. It is part of the sidecar format.
_FINGERPRINT_ORDER = (
    "model", "crop_model", "label_dict", "patch_size", "patch_overlap", "gsd", "image_gsd", "bands",
    "value_scale", "fill", "image_crs", "aoi", "join_tiles", "score_thresh", "nms_thresh",
    "iou_threshold", "point_distance", "probabilities", "shard", "slurm",
)  # fmt: skip


@dataclass(frozen=True)
class RunManifest:
    """Identifies a job that writes a file, and compares it with the sidecars of earlier runs.

    Attributes:
        plan: The job's plan.
        crs: The CRS of the output file, as WKT.
        detector_state: The exact hash of the user's module and `transform`, if there is either.
        classifier_state: The same for the user's crop classifiers.
        unhashable_type: The type of an object whose state cannot be read. Its hash is then random,
            so that the job matches no other.
    """

    plan: Plan
    crs: str | None
    detector_state: str | None = None
    classifier_state: str | None = None
    unhashable_type: str | None = None

    @classmethod
    def from_plan(cls, plan: Plan, crs: str | None) -> RunManifest:
        """Hash the user's own objects in `plan`. Call it before they run, which may change them."""
        detector_objects = [plan.model.module] if isinstance(plan.model, ModuleModel) else []
        transforms = [] if plan.settings.transform is None else [plan.settings.transform]
        networks = [classifier.network for classifier in plan.classifiers]
        classifier_objects = [item.module for item in networks if isinstance(item, ModuleModel)]
        states: list[str | None] = []
        unhashable_type = None
        for objects in ([*detector_objects, *transforms], classifier_objects):
            try:
                states.append(compute_state_hash(objects) if objects else None)
            except UnhashableStateError as error:
                states.append(token_hex())
                unhashable_type = str(error)
        return cls(plan, crs, states[0], states[1], unhashable_type)

    @cached_property
    def checkpoint_keys(self) -> list[str]:
        """The plan's checkpoint keys, combined with `detector_state`."""
        keys, state = self.plan.checkpoint_keys, self.detector_state
        return [compute_fingerprint([key, state])[:32] for key in keys] if state else keys

    @cached_property
    def _accepted_manifests(self) -> list[RunManifest]:
        """This manifest, and the one of version 0.2.0, which had no hashes of the user's state."""
        if not (self.detector_state or self.classifier_state):
            return [self]
        return [self, replace(self, detector_state=None, classifier_state=None)]

    @cached_property
    def config_fingerprint(self) -> str:
        """A hash of the models and settings, without the inputs. It is stored as `recipe`."""
        plan = self.plan
        requested_crs = None if plan.settings.output_crs is None else self.crs
        settings = plan.settings.model_dump(exclude=_UNHASHED_SETTINGS, exclude_defaults=True)
        settings["model"] = None  # Stored fingerprints include this entry, whatever the default is.
        models = plan.model_fingerprint, plan.label_names, plan.classifiers
        state = [models, sort_settings(settings, _FINGERPRINT_ORDER), plan.aoi, requested_crs]
        if self.detector_state or self.classifier_state:
            state += [self.detector_state, self.classifier_state]
        return compute_fingerprint(state)

    def compute_job_fingerprint(self, version: str | None) -> str:
        """Hash everything that determines the output that deepscan `version` would write."""
        raster_fingerprints = [raster.profile.fingerprint for raster in self.plan.rasters]
        inputs = self.plan.checkpoint_keys, raster_fingerprints, self.plan.image_names
        return compute_fingerprint([version, self.config_fingerprint, inputs])

    def matches(self, sidecar: JsonObject) -> bool:
        """Return whether `sidecar` was written by this exact job, under any deepscan version."""
        version = sidecar.get("deepscan_version")
        return any(
            sidecar.get("fingerprint") == manifest.compute_job_fingerprint(version)
            for manifest in self._accepted_manifests
        )

    def _has_same_config(self, sidecar: JsonObject) -> bool:
        return any(sidecar.get("recipe") == m.config_fingerprint for m in self._accepted_manifests)

    def is_superset_of(self, sidecar: JsonObject) -> bool:
        """Return whether this job has the configuration of `sidecar`, and all of its images."""
        if not self._has_same_config(sidecar):
            return False
        return set(sidecar["images"]) <= set(self.plan.image_names)

    def describe_mismatch(self, sidecar: JsonObject) -> str:
        """Return a clause that explains why the output of `sidecar` is not this job's result."""
        if "recipe" not in sidecar:
            return "was saved from Python"
        if not self._has_same_config(sidecar):
            return "came from another model or other settings"
        if self.matches(sidecar):
            return "has been changed since"
        return "came from other or older rasters, or read them in another way"

    def build_sidecar(
        self, run: CompletedRun, summary: RunSummary, output: Path, file_stats: JsonObject
    ) -> JsonObject:
        """Build the sidecar of `output`. `file_stats` is `read_file_stats` of the files written."""
        plan = self.plan
        settings = {
            name: value
            for name, value in plan.settings
            if name not in ("model", "crop_model", "aoi")
        }
        settings |= {
            "precision": ", ".join(run.checkpoints.list_precisions(plan.spans)) or plan.precision,
            "nms_thresh": plan.build_inference_config(torch.device("cpu")).nms_thresh,
            "score_thresh": plan.score_thresh,
        }
        detector, *classifiers = (
            {"name": model.spec.name, "revision": model.spec.revision}
            for model in (plan.model, *plan.classifiers)
        )
        return {
            "deepscan_version": deepscan.__version__,
            "model": detector | {"digest": plan.model_fingerprint},
            "crop_models": classifiers,
            "settings": settings,
            **run.build_metadata(self.crs).to_sidecar(output),
            "failures": run.failures,
            "left_out": plan.excluded_files,
            "summary": {name: getattr(summary, name) for name in STORED_SUMMARY_FIELDS},
            "files": file_stats,
            "recipe": self.config_fingerprint,
            "fingerprint": self.compute_job_fingerprint(deepscan.__version__),
        }


def read_file_stats(paths: Sequence[Path]) -> dict[str, list[int]]:
    """Return [size in bytes, mtime in ns] by file name, for each path that exists.

    A later run compares them to tell whether the output has been modified.
    """
    stats = {path.name: path.stat() for path in paths if path.exists()}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}
