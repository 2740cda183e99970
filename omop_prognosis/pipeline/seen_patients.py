"""Keeps the patients that a model or its encoder has already learnt from out of its testing."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.disclosure.counts import exact_count
from omop_prognosis.errors import UserError
from omop_prognosis.labelling import splits
from omop_prognosis.metric_names import UNSEEN
from omop_prognosis.pipeline.cohort import LabelledCohort
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.overlap import PERSON, Development

PRETRAINING_PEOPLE = Path("patients", "pretraining.parquet")


def set_aside_pretraining_patients(cohort: LabelledCohort, encoders: Iterable[Bundle]) -> None:
    """Under cross-validation they stay, as training patients of every fold. Otherwise they leave the study."""
    labels, known = cohort.labels, [_pretrained_on(encoder, cohort) for encoder in encoders]
    if any(ids is None for ids in known):
        cohort.cautions.append(
            "Whether the encoder was pre-trained on this study's test patients cannot be checked: it is of bundle "
            "format 1, and their ids stayed where it was made."
        )
    seen = labels["person_id"].isin(np.concatenate([np.zeros(0, np.int64), *(ids for ids in known if ids is not None)]))
    seen &= labels["split"].isin(UNSEEN)
    if not seen.any():
        return
    if seen[labels["split"].isin(UNSEEN)].all():
        raise UserError(
            "The encoder may have been pre-trained on every test patient, which leaves nobody to test on. Make the "
            "encoder without cross-validation, and give the study the same split and seed."
        )
    cohort.cautions.append(
        f"The encoder was, or may have been, pre-trained on {exact_count(labels['person_id'][seen].nunique())} of the "
        "patients drawn for testing. They are left out of testing, for every model."
    )
    crossed = seen & (labels["split"] == "test") & bool(cohort.study.design.split.folds)
    labels.loc[crossed, "split"] = "train"
    if (seen & ~crossed).any():
        cohort.leave_out("drawn for testing, but seen in pre-training", seen & ~crossed)


def _pretrained_on(encoder: Bundle, cohort: LabelledCohort) -> np.ndarray | None:
    """Ids, from the list that stays in the encoder's folder, or else from its split. None if there is no telling."""
    if (listed := encoder.folders.public / PRETRAINING_PEOPLE).exists():
        return pd.read_parquet(listed).merge(cohort.labels[PERSON].drop_duplicates())["person_id"].to_numpy()
    if not encoder.manifest.development:
        return None
    return np.intersect1d(_seen(cohort, encoder.manifest.development), _within_reach(encoder, cohort))


def _within_reach(encoder: Bundle, cohort: LabelledCohort) -> np.ndarray:
    """The ids that an encoder's split by site or time did not rule out, as far as this cohort can tell."""
    (fit, *others), theirs, ours = encoder.manifest.development, encoder.study, cohort.study
    people = cohort.labels.drop_duplicates("person_id")
    if not others and not theirs.has_outcome:  # it went by each person's own site
        people = cohort.cdm.fetch(cohort.cdm.persons.select("person_id", "care_site_id"))
        people = people[splits.at_sites(people, [0, *fit.sites])] if fit.sites else people
    elif not others and (theirs.cohort, theirs.outcome) == (ours.cohort, ours.outcome):
        people = people[splits.drawn_for_development(theirs.design, people, fit.sites)]
    return people["person_id"].to_numpy()


def _seen(cohort: LabelledCohort, fits: Sequence[Development]) -> np.ndarray:
    everyone = cohort.cdm.fetch(cohort.cdm.persons.select(*PERSON, "care_site_id"))
    found = [fit.seen(cohort.study.design, cohort.labels, everyone) for fit in fits]
    return np.concatenate([np.zeros(0, np.int64), *found])


def _knows_its_patients(bundle: Bundle) -> bool:
    return any(fit.stage == "training" for fit in bundle.manifest.development)


def set_aside_development_patients(cohort: LabelledCohort, bundles: Sequence[Bundle]) -> None:
    """For a validation, whose CDM may be the very one that the models were developed or recalibrated on."""
    labels = cohort.labels
    if any(bundle.manifest.has_weights and not _knows_its_patients(bundle) for bundle in bundles):
        cohort.cautions.append(
            "A model trained by release 0.1 keeps no summary of its development patients, so whether they are among "
            "these cannot be checked."
        )
    fits = [fit for bundle in bundles for fit in bundle.manifest.development]
    seen = labels["person_id"].isin(_seen(cohort, fits))
    if seen.all():
        raise UserError(
            "These are the patients that the model was developed on, so they cannot validate it. Its run's report has "
            "their cross-validated results; `validate` is for another hospital's, or for later patients."
        )
    if seen.any():
        cohort.is_development_database = True
        cohort.cautions.append(
            "This database holds the patients that were used in development or recalibration. The "
            f"{exact_count(labels['person_id'][seen].nunique())} who may have been are left out. The rest are called "
            "external, but come from the same database."
        )
        cohort.leave_out("used to develop or recalibrate the model", seen)
