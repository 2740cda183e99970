"""A trial of a study on a few of its patients, which tells how many features it has and how long its fits will take."""

import logging
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from omop_prognosis.contract.models import Folders, Model, Task
from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.labelling.splits import hash_uniform
from omop_prognosis.pipeline.cohort import LabelledCohort
from omop_prognosis.pipeline.dataset import read_study_data
from omop_prognosis.pipeline.fitting import make_task, requirements
from omop_prognosis.sharing.calibrating import FEWEST_EVENTS
from omop_prognosis.study import Study

if TYPE_CHECKING:
    from omop_prognosis.training.parts import Recipe

log = logging.getLogger(__name__)
_SAMPLES = 500


@runtime_checkable
class _SequenceModel(Protocol):
    """Tells a `training.SequenceModel` without importing torch for a study that has none."""

    encoder: str | None

    def recipe(self, registry: Registry) -> "Recipe": ...

    def seconds_on_this_cpu(self, task: Task) -> float | None: ...


def require_valid_options(study: Study) -> None:
    """Build every plugin that the study names or has options for, so that a mistake shows before any work."""
    _ = study.cohort, study.outcome, study.features
    needed = requirements(study)
    study = study.with_training_arguments_of(needed)
    for name in dict.fromkeys([*needed, *study.design.options]):
        if isinstance(model := study.model(name), _SequenceModel):
            model.recipe(study.registry)  # which builds its tokenizer


@dataclass(frozen=True)
class Trial:
    """What a trial found."""

    features: int  # the columns of the study's feature set
    seconds: dict[str, float | None]  # by model, for all its fits to the whole study; None if there is no telling


def try_study(cohort: LabelledCohort, scratch: Path | None) -> Trial:
    """The trial fits go in a private folder, inside `scratch` if there is one, which is then deleted."""
    design, folds, needs = cohort.study.design, cohort.folds(), requirements(cohort.study)
    models = {name: cohort.study.model(name) for name in needs}
    few = _few_of(cohort)
    data = read_study_data(few, scratch, pretraining=any(model.pretrains for model in models.values()))
    scale = design.repeats * len(design.lookbacks) * sum(len(fold.development) for fold in folds) / len(few.labels)
    share = len(few.labels) / len(folds[-1].development)
    seconds: dict[str, float | None] = {}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for name, model in models.items():
            task = make_task(data, few.folds()[-1], max(design.lookbacks), Path(folder, name), {})
            # A first fit also loads libraries, which must not be scaled up with the rest.
            attempts = 2 if len(folds[-1].development) > 4 * len(few.labels) else 1
            one_fit = _seconds_of_a_fit(name, model.scaled_down(share), task, bool(needs[name]), attempts)
            seconds[name] = None if one_fit is None else scale * float(one_fit)
    return Trial(data.covariates().shape[1], seconds)


def _few_of(cohort: LabelledCohort) -> LabelledCohort:
    """A random share of the development people and the source population, with enough cases to fit to."""
    design, fold = cohort.study.design, cohort.folds()[-1]
    share, people = _SAMPLES / len(fold.development), cohort.people(fold.development)
    draw = hash_uniform(people, design.seed, draw=4)
    labels, validating = cohort.outcomes(fold.development), fold.development.isin(fold.validation)
    case, known = labels.case(design.horizons[-1]), labels.known(design.horizons[-1])
    chosen = [people[draw < share]]
    for kind in (case, known & ~case):
        chosen += [np.unique(people[kind & part])[:FEWEST_EVENTS] for part in (validating, ~validating)]
    others = np.setdiff1d(cohort.selection.population, cohort.labels["person_id"])
    return replace(
        cohort,
        study=cohort.study.with_design(max_missing=None),  # which would add a step to the cohort's own flow chart
        selection=replace(cohort.selection, population=others[hash_uniform(others, design.seed, draw=4) < share]),
        labels=cohort.labels.loc[fold.development[np.isin(people, np.concatenate(chosen))]],
    )


def _seconds_of_a_fit(name: str, model: Model, task: Task, has_members: bool, attempts: int) -> float | None:
    try:
        if isinstance(model, _SequenceModel):
            # A borrowed encoder's size is in a bundle that may be on a hub.
            return None if model.encoder else model.seconds_on_this_cpu(task)
        if estimate := model.estimated_run_time(task, 1):
            return estimate.seconds
        return None if has_members or model.has_encoder else min(_timed_fit(model, task) for _ in range(attempts))
    except (UserError, ValueError) as error:  # so few patients may not be enough for it
        cause = error if isinstance(error, UserError) else type(error).__name__  # a library may quote a patient's value
        log.warning(f"A trial fit of {name} to {len(task.timelines):,} samples failed, so it has no estimate: {cause}")
        return None


def _timed_fit(model: Model, task: Task) -> float:
    folder = Path(tempfile.mkdtemp(dir=task.scratch))
    folders = Folders(folder / "public", folder / "private", task.study.registry)
    folders.public.mkdir()
    began = time.perf_counter()
    model.fit(replace(task, scratch=folder), folders)
    return time.perf_counter() - began
