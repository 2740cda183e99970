"""A model folder: all that is needed to score at another hospital, and nothing that runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from omop_prognosis.contract.design import REPORTING_KEYS, Design
from omop_prognosis.contract.models import Fitted, Folders, Model
from omop_prognosis.contract.registry import Registry
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.disclosure.counts import min_cell_count
from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.calibration import apply_curve
from omop_prognosis.folder import write_json
from omop_prognosis.sharing.manifest import (
    FORMAT,
    MANIFEST,
    SHAREABLE,
    STUDY,
    Manifest,
    file_hash,
    hashes_in,
    installed_versions,
    read_manifest,
    require_whole,
)
from omop_prognosis.study import Study, load_study, without_local_paths


@dataclass(repr=False)
class Bundle:
    """A fitted model or a pre-trained encoder, with all that another hospital needs to use it. See `load_model`.

    Attributes:
        folders: Where its files are.
        manifest: The content of its `bundle.json`.
        study: The study that it was made for.
        revision: REPO@COMMIT, if it came from a hub.
    """

    folders: Folders
    manifest: Manifest
    study: Study
    revision: str | None = None

    def __repr__(self) -> str:
        return f"Bundle({self.name!r} for {self.study.design.name!r}, at {self.revision or self.folders.public})"

    @classmethod
    def create(cls, folders: Folders, study: Study, name: str, members: Sequence[str] = (), **facts: Any) -> "Bundle":
        """Describe the files that a model has saved in `folders`. Call `save` once it is calibrated.

        Args:
            folders: Where the files are.
            study: The study, with its `coding`. The bundle's keeps only this model and its members.
            name: The model's name in the study.
            members: The names of the models that it builds on.
            **facts: Further fields of the manifest.

        Returns:
            The bundle.
        """
        design, models = study.design, (*members, name)
        named = {"cohort": design.cohort, "outcome": design.outcome, "model": study.model_settings(name)}
        packages = {
            f"{kind}/{settings['use']}": study.registry.entry(kind, settings["use"]).package
            for kind, settings in named.items()
        }
        study = study.with_design(models=models, options={key: study.model_settings(key) for key in models})
        (folders.public / STUDY).write_text(study.to_toml(models), encoding="utf-8")
        files = sorted(
            path.relative_to(folders.public).as_posix() for path in folders.public.rglob("*") if path.is_file()
        )
        if odd := [file for file in files if not file.endswith(SHAREABLE)]:
            raise UserError(
                f"The model {name} saved {odd[0]}. A bundle holds only {', '.join(SHAREABLE)} files, never a pickle."
            )
        manifest = Manifest(
            made_with=f"omop-prognosis {version('omop-prognosis')}",
            name=name,
            packages=packages,
            versions=installed_versions(packages.values()),
            method=design.calibration,
            holds_training_rows=folders.private.exists(),
            files=files,
            coding=study.coding,
            min_cell_count=min_cell_count(),
            **facts,
        )
        return cls(folders, manifest, study)

    @classmethod
    def open(cls, public: Path, registry: Registry | None = None, private: Path | None = None) -> "Bundle":
        """The bundle in the folder `public`, with the plugins of a `registry`, and any training rows in `private`."""
        manifest = read_manifest(public)
        registry = registry or Registry()
        for plugin, package in manifest.packages.items():
            kind, name = plugin.split("/", 1)
            if name not in registry.names(kind):
                raise UserError(
                    f"This model needs the {kind} '{name}'. Install the package {package} or, if the plugin is not "
                    "in a package, call `register` on it."
                )
        resolved = public.resolve()
        private = private or resolved.parent.parent / "patients" / "models" / resolved.name
        study = replace(load_study(public / STUDY, registry=registry), coding=manifest.coding)
        return cls(Folders(public, private, registry), manifest, study)

    def update(self, **changes: Any) -> None:
        """Make these `changes` to the manifest, in memory."""
        self.manifest = self.manifest.model_copy(update=changes)

    def restate(self, design: Design) -> None:
        """Take over the keys of a `design` that no fit rests on, such as its thresholds, and save any change."""
        models = self.study.design.models
        wanted = {key: getattr(design, key) for key in REPORTING_KEYS}
        study = self.study.with_design(**wanted).with_design(models=models)  # which drops another model as reference
        if study.design != self.study.design:
            self.study = study
            (self.folders.public / STUDY).write_text(study.to_toml(models), encoding="utf-8")
            self.save()

    def save(self) -> None:
        """Write the manifest, with the hashes of the files as they now are, less any local path."""
        public = self.folders.public
        for study in (public / name for name in self.manifest.files if Path(name).name == STUDY):
            study.write_text(without_local_paths(study.read_text(encoding="utf-8")), encoding="utf-8")
        hashes = {name: file_hash(public / name) for name in self.manifest.files}
        self.update(format=FORMAT, hashes=hashes, private_hashes=hashes_in(self.folders.private))
        write_json(public / MANIFEST, self.manifest.model_dump(mode="json"))

    @property
    def fingerprint(self) -> str:
        """Changes whenever one of its files does."""
        return " ".join(file_hash(self.folders.public / name) for name in (MANIFEST, *self.manifest.files))

    @property
    def name(self) -> str:
        """The model's name in its study."""
        return self.manifest.name

    @property
    def horizons(self) -> Sequence[float]:
        """The days at which it predicts."""
        return self.study.design.horizons

    @cached_property
    def model(self) -> Model:
        """Its plugin, with its options."""
        return self.study.model(self.name)

    @property
    def method(self) -> str:
        """The calibration in use."""
        return "sigmoid" if self.manifest.method == "none" and self.model.needs_calibration else self.manifest.method

    @property
    def lacks_events(self) -> list[bool]:
        """For each horizon, whether it gives no risk only because too few patients had had the event by then."""
        return [
            self.model.gives_probability(horizon)
            and (horizon in self.manifest.too_few_events or (self.model.needs_calibration and not curve))
            for horizon, curve in zip(self.horizons, self._curves(self.method), strict=True)
        ]

    @property
    def is_probability(self) -> list[bool]:
        """For each horizon, whether the output is a risk. Where it is not, it only ranks patients."""
        return [
            self.model.gives_probability(horizon) and not lacks
            for horizon, lacks in zip(self.horizons, self.lacks_events, strict=True)
        ]

    def _curves(self, method: str) -> list[Any]:
        return self.manifest.calibration.get(method) or [{}] * len(self.horizons)

    @cached_property
    def fitted(self) -> Fitted:
        """The loaded model, before calibration."""
        if self.manifest.kind != "model":
            raise UserError(
                f"{self.folders.public} is an encoder, which gives no risks. Fine-tune it with `run` first."
            )
        if self.manifest.holds_training_rows and not self.folders.private.exists():
            raise UserError(
                f"The model {self.name} needs training rows from its run's patients/ folder. Use it in that run folder."
            )
        require_whole(self.folders.private, dict(self.manifest.private_hashes))
        return self.model.load(self.folders, self.horizons)

    def outputs(self, timelines: Timelines) -> np.ndarray:
        """The model's outputs for some `timelines`, before calibration."""
        if not len(timelines):
            return np.zeros((0, len(self.horizons)))
        outputs = np.asarray(self.fitted.predict(timelines.within(self.manifest.lookback)), float)
        if outputs.shape != (len(timelines), len(self.horizons)) or ((outputs < 0) | (outputs > 1)).any():
            raise UserError(
                f"The model {self.name} must give a number from 0 to 1, or NaN, for each sample and horizon."
            )
        return outputs

    def calibrated(self, outputs: np.ndarray, method: str | None = None) -> np.ndarray:
        """Risks from `outputs`, by a `method` of calibration, or else by the one in use.

        A risk is raised only to an earlier horizon's that was calibrated as it was.
        """
        curves = self._curves(method or self.method)
        risks = np.column_stack([apply_curve(curve, column) for curve, column in zip(curves, outputs.T, strict=True)])
        if not self.model.rises_with_horizon:
            return risks
        trusted = np.array(self.is_probability) & [bool(curve) == any(curves) for curve in curves]
        risks[:, trusted] = np.fmax.accumulate(risks[:, trusted], axis=1)
        for column in np.flatnonzero(~trusted[:-1])[::-1]:
            if self.model.gives_probability(self.horizons[column]) and trusted[column:].any():
                risks[:, column] = np.fmin(risks[:, column], risks[:, column + trusted[column:].argmax()])
        return np.where(np.isnan(outputs), np.nan, risks)

    def risks(self, timelines: Timelines) -> np.ndarray:
        """A row for each sample of `timelines`, and a column for each horizon. See `is_probability`."""
        return self.calibrated(self.outputs(timelines))


def joint_study(bundles: Sequence[Bundle]) -> Study:
    """The study of one run's bundles, with the models, options, concept sets and labs of them all."""
    tables = {
        key: {name: value for bundle in bundles for name, value in getattr(bundle.study.design, key).items()}
        for key in ("options", "concept_sets", "labs")
    }
    return bundles[0].study.with_design(models=tuple(dict.fromkeys(bundle.name for bundle in bundles)), **tables)
