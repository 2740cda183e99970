"""Fits a study's models fold by fold. Each finished fit is kept, so that a broken run resumes."""

import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.assess import Scores
from omop_prognosis.extending.interfaces import Folders, Task
from omop_prognosis.labelling import splits
from omop_prognosis.report.words import on_days
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.calibrating import calibrate, horizons_with_too_few_events
from omop_prognosis.sharing.coverage import reference_of
from omop_prognosis.sharing.manifest import MANIFEST
from omop_prognosis.sharing.overlap import Development
from omop_prognosis.steps.prepare import Prepared
from omop_prognosis.study import Study, whole

log = logging.getLogger(__name__)
Members = Mapping[str, tuple[Bundle, np.ndarray]]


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


def make_task(prepared: Prepared, fold: splits.Fold, lookback: float, shared: Path, members: Members) -> Task:
    scratch = shared / f"{lookback:g}d"
    scratch.mkdir(parents=True, exist_ok=True)
    return Task(
        study=prepared.study,
        timelines=prepared.timelines.take(fold.development).within(lookback),
        labels=prepared.outcomes.take(fold.development),
        validation=fold.validation[fold.development],
        may_refit=bool(prepared.study.design.split.folds),
        pretraining=prepared.pretraining(fold),
        members=members,
        scratch=scratch,
        shared=shared,
    )


def empty_scores(bundle: Bundle, samples: int) -> Scores:
    def blank() -> np.ndarray:
        return np.full((samples, len(bundle.horizons)), np.nan)

    lookback = whole(bundle.study.design.lookbacks)[bundle.study.design.lookbacks.index(bundle.manifest.lookback)]
    others = {method: blank() for method in bundle.manifest.calibration}
    return Scores(bundle.name, lookback, blank(), blank(), bundle.is_probability, others)


def fill_scores(scores: Scores, rows: np.ndarray, bundle: Bundle, outputs: np.ndarray) -> None:
    scores.risk[rows] = bundle.calibrated(outputs)
    scores.threshold[rows] = np.array(bundle.manifest.thresholds, float)
    for method, risks in scores.other_calibrations.items():
        risks[rows] = bundle.calibrated(outputs, method)


def long_form(samples: pd.DataFrame, scores: Scores, horizons: Sequence[float]) -> pd.DataFrame:
    """A row for each risk that was given."""
    sample, column = np.nonzero(~np.isnan(scores.risk))
    rows = samples.iloc[sample].reset_index(drop=True)
    found = {"model": scores.model, "lookback": scores.lookback, "horizon": np.array(whole(horizons))[column]}
    return pd.concat([rows.iloc[:, :2].assign(**found, risk=scores.risk[sample, column]), rows.iloc[:, 2:]], axis=1)


@dataclass
class Result:
    bundle: Bundle  # of the final fold
    scores: Scores
    held_out: np.ndarray  # the final fold's risks for its development samples


def fit_all(prepared: Prepared, work: Path) -> list[Result]:
    study, labels = prepared.study, prepared.labels
    design, needs = study.design, requirements(study)
    folds = list(splits.folds(design, labels))
    for name in needs:
        task = make_task(prepared, folds[-1], max(design.lookbacks), work / "forecast", {})
        if warning := study.model(name).forecast(task, len(folds) * len(design.lookbacks)):
            log.warning(f"{name} {warning.replace('{name}', name)}.")
    too_few = _too_few_events(prepared, folds)
    sites = splits.development_sites(design, labels) if design.split.use == "site" else None
    results: dict[tuple[str, float], Result] = {}
    for number, fold in enumerate(folds):
        for lookback in design.lookbacks:
            done: dict[str, tuple[Bundle, np.ndarray]] = {}
            for name, members in needs.items():
                task = make_task(
                    prepared, fold, lookback, work / str(number) / name, {key: done[key] for key in members}
                )
                title = design.title(name, lookback) + (f", {fold.name}" if len(folds) > 1 else "")
                bundle, held_out = done[name] = _fit_or_resume(task, name, title, too_few, sites)
                scores = results[name, lookback].scores if number else empty_scores(bundle, len(labels))
                fill_scores(scores, fold.scored, bundle, bundle.outputs(prepared.timelines.take(fold.scored)))
                results[name, lookback] = Result(bundle, scores, held_out)
    return [results[name, lookback] for lookback in design.lookbacks for name in design.models]


def _too_few_events(prepared: Prepared, folds: Sequence[splits.Fold]) -> set[float]:
    """The horizons that get no risk. They are the same in every fold, so that metrics are of all test patients."""
    people, horizons, found = prepared.labels["person_id"].to_numpy(), prepared.study.design.horizons, set()
    for rows in (fold.development for fold in folds):
        found |= horizons_with_too_few_events(horizons, prepared.outcomes.take(rows), people[rows])
    if found:
        log.warning(f"Too few development patients have the event by {on_days(found)}, so no risk is fitted there.")
    return found


def _fit_or_resume(
    task: Task, name: str, title: str, too_few_events: set[float], sites: list[int] | None
) -> tuple[Bundle, np.ndarray]:
    study, saved = task.study, task.scratch / "held_out.npy"
    folders = Folders(task.scratch / "public", task.scratch / "private", study.registry)
    if (folders.public / MANIFEST).exists():
        log.info(f"Resuming with the finished {title}.")
    else:
        log.info(f"Fitting {title}.")
        began = time.monotonic()
        for stale in (folders.public, folders.private):
            shutil.rmtree(stale, ignore_errors=True)
        folders.public.mkdir()
        held_out = np.asarray(study.model(name).fit(task, folders), float)
        np.save(saved, held_out)
        members = dict.fromkeys(key for member, _ in task.members.values() for key in member.study.design.models)
        bundle = Bundle.create(folders, study, name, list(members), kind="model", lookback=task.timelines.lookback)
        samples, training = task.timelines.samples, task.timelines.take(~task.validation)
        bundle.update(reference=reference_of(training.census, bundle.fitted.inputs))
        if bundle.manifest.has_weights or bundle.model.recalibrated:
            encoders = filter(None, (study.model(key).borrowed_encoder(study.registry) for key in (*members, name)))
            earlier = [fit for encoder in encoders for fit in encoder.manifest.development]
            bundle.update(development=[*earlier, Development.of("training", study.design, samples, sites)])
        is_sample = np.array_equal(~np.isnan(held_out[:, -1]), task.validation)
        calibrate(bundle, held_out, task.labels, samples["person_id"].to_numpy(), too_few_events, is_sample)
        bundle.save()
        log.info(f"  done in {time.monotonic() - began:.0f} s.")
    bundle = Bundle.open(folders.public, study.registry, folders.private)
    return bundle, bundle.calibrated(np.load(saved))
