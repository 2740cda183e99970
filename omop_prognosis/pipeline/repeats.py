"""Splits a study's patients and trains its models again, with other seeds."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from omop_prognosis.contract.design import SEEDS
from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.stability import Repeat
from omop_prognosis.labelling import splits
from omop_prognosis.pipeline.cohort import LabelledCohort
from omop_prognosis.pipeline.dataset import StudyData, read_study_data
from omop_prognosis.pipeline.feasibility import require_enough
from omop_prognosis.pipeline.fitting import fit_all
from omop_prognosis.pipeline.kept_fits import KeptFits
from omop_prognosis.pipeline.seen_patients import set_aside_pretraining_patients
from omop_prognosis.sharing.bundle import Bundle

log = logging.getLogger(__name__)


def further_splits(cohort: LabelledCohort, encoders: Mapping[str, Bundle]) -> list[LabelledCohort]:
    """The cohort as it is split in each repeat after the first. A split that cannot be trained on is refused."""
    design, found = cohort.study.design, []
    for number in range(1, design.repeats):
        seed, to_come = (design.seed + number) % SEEDS, design.repeats - number  # for estimates of the time left
        # `max_missing` has left its patients out already, and every repeat must have the same ones.
        study = cohort.study.with_design(seed=seed, repeats=to_come, max_missing=None)
        labels = cohort.labels.assign(split=splits.redrawn(study.design, cohort.labels))
        found.append(LabelledCohort(study, cohort.cdm, copy.deepcopy(cohort.selection), labels))
        try:
            set_aside_pretraining_patients(found[-1], encoders.values())
            for fold in found[-1].folds():
                require_enough(found[-1], fold)
        except UserError as error:
            raise UserError(f"Repeat {number + 1} cannot be run, so set `repeats` below that. {error}") from None
    return found


def fit_repeats(
    first: StudyData, cohorts: Sequence[LabelledCohort], kept: KeptFits, encoders: Mapping[str, Bundle]
) -> list[Repeat]:
    """Fit every model to each of the `further_splits`."""
    folder, repeats = kept.folder, []
    for number, cohort in enumerate(cohorts, 2):
        log.info(f"Repeat {number} of {len(cohorts) + 1}.")
        if first.population is None:
            data = replace(first, cohort=cohort)
        else:  # only those whom the first split may pre-train on have been read
            data = read_study_data(cohort, folder.scratch, pretraining=True)
        folds, logs = cohort.folds(), folder.logs / f"repeat {number}"
        if len(folds) > 1 and "external" not in set(cohort.labels["split"]):
            folds.pop()  # the final fit of a cross-validation would then score nobody that it had not seen
        results = fit_all(data, folder.work, logs, encoders, places=kept.places(data), folds=folds)
        repeats.append(Repeat(cohort.labels, [result.scores for result in results]))
    return repeats
