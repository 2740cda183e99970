"""A model folder: all that is needed to score at another hospital, and nothing that runs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np

from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.bootstrap import Resamples
from omop_prognosis.evaluation.calibration import METHODS, Curve, apply_curve, fit_curve, youden_threshold
from omop_prognosis.evaluation.censoring import Labels
from omop_prognosis.extending.interfaces import Fitted, Folders, Model
from omop_prognosis.extending.registry import Registry
from omop_prognosis.folder import write_json
from omop_prognosis.options import Options, read_text, require_format
from omop_prognosis.study import Study, load_study
from omop_prognosis.timeline.timelines import Timelines

FORMAT = 1
MANIFEST = "bundle.json"
CARD = "README.md"
SHAREABLE = (".json", ".safetensors", ".toml", ".md")


class Manifest(Options):
    format: int = FORMAT
    made_with: str
    kind: Literal["model", "encoder"]
    name: str
    packages: dict[str, str]  # the package of each plugin that the study names, by "kind/name"
    lookback: float | None = None
    calibration: dict[str, list[Curve]] = {}  # by method, a curve for each horizon
    method: str = "none"  # the calibration in use
    recalibrated: bool = False  # at another hospital than it was trained at
    thresholds: list[float | None] = []
    reference: dict[str, Any] = {}  # the training patients in aggregate, to compare another hospital's with
    holds_training_rows: bool = False
    files: list[str] = []  # what `push` uploads, beside this manifest and the card


@dataclass
class Bundle:
    folders: Folders
    manifest: Manifest
    study: Study

    @classmethod
    def create(cls, folders: Folders, study: Study, name: str, **facts: Any) -> "Bundle":
        """Describe the files that a model has saved in `folders`. Call `save` once it is calibrated."""
        design = study.design
        named = {"cohort": design.cohort, "outcome": design.outcome, "model": study.model_settings(name)}
        packages = {
            f"{kind}/{settings['use']}": study.registry.entry(kind, settings["use"]).package
            for kind, settings in named.items()
        }
        (folders.public / "study.toml").write_text(study.to_toml([name]), encoding="utf-8")
        files = sorted(path for path in folders.public.rglob("*") if path.is_file())
        if odd := [path.name for path in files if path.suffix not in SHAREABLE]:
            raise UserError(
                f"The model {name} saved {odd[0]}. A bundle holds only {', '.join(SHAREABLE)} files, never a pickle."
            )
        manifest = Manifest(
            made_with=f"omop-prognosis {version('omop-prognosis')}",
            name=name,
            packages=packages,
            method=design.calibration,
            holds_training_rows=folders.private.exists(),
            files=[path.relative_to(folders.public).as_posix() for path in files],
            **facts,
        )
        return cls(folders, manifest, study)

    @classmethod
    def open(cls, public: Path, registry: Registry | None = None, private: Path | None = None) -> "Bundle":
        if not (public / MANIFEST).is_file():
            raise UserError(
                f"{public} is not a model folder: it has no {MANIFEST}. Give one of a run's models/NAME folders."
            )
        try:
            content = json.loads(read_text(public / MANIFEST))
            require_format(content["format"], FORMAT, public)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{public / MANIFEST} is damaged. Copy the model folder again.") from None
        manifest = Manifest.parse(content, str(public / MANIFEST))
        for name in manifest.files:
            if Path(name).is_absolute() or ".." in Path(name).parts or not (public / name).is_file():
                raise UserError(f"The model folder {public} lacks {name}. Copy it again, whole.")
        registry = registry or Registry()
        for plugin, package in manifest.packages.items():
            kind, name = plugin.split("/", 1)
            if name not in registry.names(kind):
                raise UserError(f"This model needs the {kind} '{name}'. Install the package {package}.")
        resolved = public.resolve()
        private = private or resolved.parent.parent / "patients" / "models" / resolved.name
        return cls(Folders(public, private, registry), manifest, load_study(public / "study.toml", registry=registry))

    def save(self, **changes: Any) -> None:
        self.manifest = self.manifest.model_copy(update=changes)
        write_json(self.folders.public / MANIFEST, self.manifest.model_dump(mode="json"))

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def horizons(self) -> Sequence[float]:
        return self.study.design.horizons

    @cached_property
    def model(self) -> Model:
        return self.study.model(self.name)

    @cached_property
    def is_probability(self) -> list[bool]:
        return [self.model.gives_probability(horizon) for horizon in self.horizons]

    @cached_property
    def fitted(self) -> Fitted:
        if self.manifest.kind != "model":
            raise UserError(
                f"{self.folders.public} is an encoder, which gives no risks. Fine-tune it with `run` first."
            )
        if self.manifest.holds_training_rows and not self.folders.private.exists():
            raise UserError(
                f"The model {self.name} needs training rows from its run's patients/ folder. Use it in that run folder."
            )
        return self.model.load(self.folders, self.horizons)

    def outputs(self, timelines: Timelines) -> np.ndarray:
        """Before calibration."""
        if not len(timelines):
            return np.zeros((0, len(self.horizons)))
        outputs = np.asarray(self.fitted.predict(timelines.within(self.manifest.lookback)), float)
        if outputs.shape != (len(timelines), len(self.horizons)) or ((outputs < 0) | (outputs > 1)).any():
            raise UserError(
                f"The model {self.name} must give a number from 0 to 1, or NaN, for each sample and horizon."
            )
        return outputs

    def calibrated(self, outputs: np.ndarray, method: str | None = None) -> np.ndarray:
        curves = self.manifest.calibration.get(method or self.manifest.method) or [{}] * len(self.horizons)
        risks = np.column_stack([apply_curve(curve, column) for curve, column in zip(curves, outputs.T, strict=True)])
        return (
            np.where(np.isnan(risks), np.nan, np.fmax.accumulate(risks, axis=1))
            if self.model.rises_with_horizon
            else risks
        )

    def risks(self, timelines: Timelines) -> np.ndarray:
        """A row for each sample, a column for each horizon."""
        return self.calibrated(self.outputs(timelines))

    def calibrate(
        self, outputs: np.ndarray, labels: Labels, person_ids: np.ndarray, at_another_site: bool = False
    ) -> None:
        """Fit the calibration and the thresholds to held-out `outputs`, and save."""
        curves = {
            method: [
                fit_curve(method, column, labels, horizon) if probability else {}
                for column, horizon, probability in zip(outputs.T, self.horizons, self.is_probability, strict=True)
            ]
            for method in METHODS
            if self.model.recalibrated or at_another_site
        }
        method = self.manifest.method
        if at_another_site and method == "none":
            method = "sigmoid"
        self.manifest = self.manifest.model_copy(
            update={"calibration": curves, "method": method, "recalibrated": at_another_site}
        )
        design = self.study.design
        resamples = Resamples.of(person_ids, design.resamples, design.seed)
        risks = zip(self.calibrated(outputs).T, self.horizons, strict=True)
        self.save(thresholds=[youden_threshold(risk, labels, horizon, resamples) for risk, horizon in risks])
