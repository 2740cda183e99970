"""Fits a study's models fold by fold. Each finished fit is kept, so that a broken run resumes."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.contract.models import Folders, Task
from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.estimators import cumulative_dynamic_auc
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.folder import RunFolder
from omop_prognosis.labelling import splits
from omop_prognosis.pipeline.cohort import LabelledCohort
from omop_prognosis.pipeline.dataset import StudyData
from omop_prognosis.pipeline.predictions import empty_scores, fill_scores, outputs_of
from omop_prognosis.report.findings import Choice
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.calibrating import calibrate, horizons_with_too_few_events
from omop_prognosis.sharing.coverage import reference_of
from omop_prognosis.sharing.manifest import CARD, MANIFEST
from omop_prognosis.sharing.overlap import Development
from omop_prognosis.study import Study
from omop_prognosis.wording import on_days

log = logging.getLogger(__name__)
Members = Mapping[str, tuple[Bundle, pd.DataFrame]]
Fit = Callable[[Task, Folders], np.ndarray]


def requirements(study: Study) -> dict[str, list[str]]:
    """Each model to fit, after those that it builds on, which the study need not list. It checks their options too."""
    needs: dict[str, list[str]] = {}
    waiting = list(study.design.models)
    for name in waiting:
        needs[name] = list(study.model(name).requires([other for other in study.design.models if other != name]))
        waiting += [member for member in needs[name] if member not in waiting]
    try:
        return {name: needs[name] for name in TopologicalSorter(needs).static_order()}
    except CycleError as cycle:
        raise UserError(
            f"The models {' and '.join(cycle.args[1][:-1])} build on each other. Keep one of them."
        ) from None


def make_task(
    data: StudyData, fold: splits.Fold, lookback: float, shared: Path, members: Members, encoder: Bundle | None = None
) -> Task:
    """What a model learns from in one fold. Labels and masks are looked up by the timelines' own sample ids."""
    scratch, timelines = shared / f"{lookback:g}d", data.timelines(fold.development).within(lookback)
    scratch.mkdir(parents=True, exist_ok=True)
    ids = timelines.sample_ids
    return Task(
        study=data.cohort.study,
        timelines=timelines,
        labels=data.cohort.outcomes(ids),
        validation=ids.isin(fold.validation),
        may_refit=bool(data.cohort.study.design.split.folds),
        pretraining=data.pretraining(fold),
        members={name: (bundle, risks.loc[ids].to_numpy()) for name, (bundle, risks) in members.items()},
        encoder=encoder.folders.public if encoder else None,
        scratch=scratch,
        shared=shared,
    )


@dataclass
class Result:
    """One model at one look-back, after every fold."""

    bundle: Bundle  # of the final fold
    scores: Scores
    out_of_fold_risk: pd.DataFrame  # of the final fold's development samples, by sample id


def fit_all(
    data: StudyData,
    work: Path,
    logs: Path,
    encoders: Mapping[str, Bundle],
    fit: Fit | None = None,
    places: Mapping[str, Path] | None = None,
    folds: Sequence[splits.Fold] = (),
) -> list[Result]:
    """Fit and score every model of the study in every fold, or in these `folds`.

    `encoders` are the borrowed ones, by model. `fit` stands in for the model's own, where it was trained elsewhere.
    Each model's finished fits go in its folder among `places`, or else in `work`, and none is made twice.
    """
    cohort, study = data.cohort, data.cohort.study
    design, needs, folds = study.design, requirements(study), folds or cohort.folds()
    places = places or {name: work / name for name in needs}
    for name in () if fit else (name for name in needs if not places[name].exists()):
        task = make_task(data, folds[-1], max(design.lookbacks), work / "estimate", {})
        if estimate := study.model(name).estimated_run_time(task, design.repeats * len(folds) * len(design.lookbacks)):
            quicker = " or ".join(f"--set options.{name}.{option}" for option in estimate.quicker)
            log.warning(
                f"{name} will take up to about {estimate.seconds / 3600:,.2f} hours on this machine. To make it "
                f"smaller, add {quicker}, or name fewer horizons or look-backs."
            )
    fitter = _Fitter(data, encoders, _too_few_events(cohort), fit)
    results: dict[tuple[str, float], Result] = {}
    for number, fold in enumerate(folds):
        for lookback in design.lookbacks:
            done: dict[str, tuple[Bundle, pd.DataFrame]] = {}
            for name, needed in needs.items():
                members = {key: done[key] for key in needed}
                shared = work / str(number) / places[name].name
                task = make_task(data, fold, lookback, shared, members, encoders.get(name))
                title = design.title(name, lookback) + (f", {fold.name}" if len(folds) > 1 else "")
                task = replace(task, logs=logs / title)
                place = places[name] / str(number) / task.scratch.name
                bundle, out_of_fold = done[name] = fitter.fit_or_resume(task, name, title, members, place)
                scores = results[name, lookback].scores if number else empty_scores(bundle, cohort.labels.index)
                fill_scores(scores, bundle, outputs_of(bundle, data.timelines(fold.scored)))
                results[name, lookback] = Result(bundle, scores, out_of_fold)
    return [results[name, lookback] for lookback in design.lookbacks for name in design.models]


def _too_few_events(cohort: LabelledCohort) -> set[float]:
    """The horizons that get no risk. They are the same in every fold, so that metrics are of all test patients."""
    found = set()
    for ids in (fold.development for fold in cohort.folds()):
        found |= horizons_with_too_few_events(cohort.study.design.horizons, cohort.outcomes(ids), cohort.people(ids))
    if found:
        log.warning(f"Too few development patients have the event by {on_days(found)}, so no risk is fitted there.")
    return found


@dataclass(frozen=True)
class _Fitter:
    """What every fit of a run shares."""

    data: StudyData
    encoders: Mapping[str, Bundle]
    too_few_events: set[float]
    fit: Fit | None

    def fit_or_resume(
        self, task: Task, name: str, title: str, members: Members, place: Path
    ) -> tuple[Bundle, pd.DataFrame]:
        """The calibrated bundle, and its out-of-fold risks by sample id."""
        study, saved = self.data.cohort.study, place / "out_of_fold.npy"
        folders = Folders(place / "public", place / "private", study.registry)
        if (folders.public / MANIFEST).exists():
            log.info(f"Resuming with the finished {title}.")
        else:
            log.info(f"Fitting {title}.")
            began = time.monotonic()
            for stale in (folders.public, folders.private):
                shutil.rmtree(stale, ignore_errors=True)
            folders.public.mkdir(parents=True)
            outputs = np.asarray((self.fit or study.model(name).fit)(task, folders), float)
            if outputs.shape != (len(task.timelines), len(task.horizons)):
                raise UserError(f"The `fit` of {name} must return a row for each sample and a column for each horizon.")
            np.save(saved, outputs)
            self._save_bundle(task, name, folders, outputs, members)
            log.info(f"  done in {time.monotonic() - began:.0f} s.")
        bundle = Bundle.open(folders.public, study.registry, folders.private)
        return bundle, pd.DataFrame(bundle.calibrated(np.load(saved)), task.timelines.sample_ids)

    def _save_bundle(self, task: Task, name: str, folders: Folders, outputs: np.ndarray, members: Members) -> None:
        study, samples = self.data.cohort.stored_study(), task.timelines.samples
        inner = list(dict.fromkeys(key for member, _ in members.values() for key in member.study.design.models))
        bundle = Bundle.create(folders, study, name, inner, kind="model", lookback=task.timelines.lookback)
        training = self.data.timelines(task.timelines.sample_ids[~task.validation]).within(task.timelines.lookback)
        reads_ancestors = bundle.fitted.inputs is None and study.features.window.ancestors
        bundle.update(reference=reference_of(training, bundle.fitted.inputs, reads_ancestors))
        if bundle.manifest.has_weights or bundle.model.recalibrated:
            design, encoders = study.design, filter(None, map(self.encoders.get, (*inner, name)))
            sites = splits.development_sites(design, self.data.cohort.labels) if design.split.use == "site" else None
            earlier = [fit for encoder in encoders for fit in encoder.manifest.development]
            bundle.update(development=[*earlier, Development.from_samples("training", design, samples, sites)])
        is_sample = np.array_equal(~np.isnan(outputs[:, -1]), task.validation)
        calibrate(bundle, outputs, task.labels, samples["person_id"].to_numpy(), self.too_few_events, is_sample)
        bundle.save()


def choose_best(cohort: LabelledCohort, results: Sequence[Result]) -> Choice:
    """By out-of-fold AUC at the longest horizon, among the models that score nearly all validation patients."""
    design, horizon = cohort.study.design, cohort.study.design.horizons[-1]
    risks = pd.DataFrame(
        {design.title(one.scores.model, one.scores.lookback): one.out_of_fold_risk.iloc[:, -1] for one in results}
    )
    share = risks.loc[cohort.folds()[-1].validation].notna().mean()
    candidates = risks.loc[:, share >= 0.95 * share.max()].dropna()
    labels = cohort.outcomes(candidates.index)
    if not all(labels.people_by_outcome(horizon, cohort.people(candidates.index))):
        return Choice()
    aucs = candidates.apply(lambda risk: cumulative_dynamic_auc(labels, risk, horizon))
    return Choice(aucs.idxmax(), list(candidates))


def keep_bundle(bundle: Bundle, folder: RunFolder) -> Bundle:
    """Copy a bundle to `models/` in a run folder."""
    name = bundle.study.design.title(bundle.name, bundle.manifest.lookback)
    for file in (*bundle.manifest.files, MANIFEST):
        shutil.copyfile(bundle.folders.public / file, folder.file("models", name, file))
    folder.file("models", name, CARD)
    private = bundle.folders.private
    for path in filter(Path.is_file, private.rglob("*")) if bundle.manifest.holds_training_rows else ():
        shutil.copyfile(path, folder.file("patients", "models", name, *path.relative_to(private).parts))
    return Bundle.open(folder.path / "models" / name, bundle.study.registry)
