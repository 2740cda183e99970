"""A study's labelled and split samples in one CDM."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from omop_prognosis.catalogue import EventCoding
from omop_prognosis.cdm.view import CdmView
from omop_prognosis.contract.labels import Labels
from omop_prognosis.errors import UserError
from omop_prognosis.labelling import splits
from omop_prognosis.labelling.attrition import AttritionStep, attrition_table
from omop_prognosis.labelling.labels import Selection, label, select
from omop_prognosis.sources.site import Site
from omop_prognosis.study import Study

log = logging.getLogger(__name__)


@dataclass
class LabelledCohort:
    """`labels` has a row for each sample that remains, and its index holds the sample ids."""

    study: Study
    cdm: CdmView
    selection: Selection
    labels: pd.DataFrame
    cautions: list[str] = field(default_factory=list)  # for the top of the report, and the cards
    is_development_database: bool = False  # in a validation

    def outcomes(self, sample_ids: pd.Index | None = None) -> Labels:
        """The endings of these samples, in their order, or of all."""
        labels = self.labels if sample_ids is None else self.labels.loc[sample_ids]
        return Labels.of(labels, self.study.design.censored == "drop")

    def people(self, sample_ids: pd.Index) -> np.ndarray:
        """The person of each of these samples."""
        return self.labels["person_id"].loc[sample_ids].to_numpy()

    def folds(self) -> list[splits.Fold]:
        """The folds of cross-validation, if any, and last the fold whose models are kept."""
        return list(splits.folds(self.study.design, self.labels))

    def leave_out(self, reason: str, failed: pd.Series) -> None:
        """Drop the samples that `failed`, by sample id, as a step of the flow chart."""
        self.selection.leave_out(reason, failed)
        self.selection.require_someone()
        self.labels = self.labels.drop(failed.index[failed])

    def attrition(self, analysed: bool = False) -> pd.DataFrame:
        """The flow chart. If `analysed`, it also has those whom the study drops as censored at its last horizon."""
        steps, horizon = list(self.selection.steps), self.study.design.horizons[-1]
        if analysed and self.study.design.censored == "drop":
            step = AttritionStep(f"censored by day {horizon:g} (at that horizon)", is_exclusion=True)
            steps.append((step, self.labels["person_id"][self.outcomes().known(horizon)].nunique()))
        return attrition_table(steps)

    def stored_study(self) -> Study:
        """The study as a run folder or bundle holds it: with the sets and labs used so far, and how codes were made."""
        study = self.study.with_definitions({*self.cdm.sets_used(), *self.selection.outcome_sets})
        units = {name: lab.unit for name, lab in self.cdm.labs.items() if name not in study.catalogue.labs}
        values = study.coding is None or study.coding.observation_values
        return replace(study, coding=EventCoding(labs=tuple(self.cdm.labs), units=units, observation_values=values))


def with_coding(study: Study, coding: EventCoding, site: Site) -> Study:
    """A study that reads records by a bundle's `coding`, and still has its own labs and the site's."""
    labs = tuple(dict.fromkeys([*coding.labs, *study.design.labs, *site.labs]))
    return replace(study, coding=coding.model_copy(update={"labs": labs}))


def label_cohort(study: Study, cdm: CdmView, external: bool = False) -> LabelledCohort:
    """Run the study's cohort and outcome, and split the samples, or call them all `external`."""
    if not study.has_outcome:
        raise UserError(f"The study {study.design.name} has no outcome, so it can only `pretrain`. Name another.")
    selection = label(study.cohort, study.outcome, cdm, study.design.spacing)
    labels = selection.kept.assign(split="external") if external else splits.assign(study.design, selection)
    counts = labels["status"].value_counts()
    log.info(
        f"Cohort: {labels['person_id'].nunique():,} people, {len(labels):,} samples, of which "
        f"{counts.get('event', 0):,} end in the event and {counts.get('competing', 0):,} in a competing one."
    )
    return LabelledCohort(study, cdm, selection, labels)


def split_without_labels(study: Study, cdm: CdmView) -> LabelledCohort:
    """For a study with no outcome. Nobody is followed, so everyone is censored at once, and is of their own site."""
    if study.design.split.use == "time":
        raise UserError('A split by time needs a study with an outcome. Name one, or use the split "random" or "site".')
    selection = select(study.cohort, cdm, with_population=True)
    selection.require_someone()
    sites = selection.table["care_site_id"].astype("Int64").replace(0, pd.NA)
    selection.table = selection.table.assign(days=0.0, status="censored", cause=None, care_site_id=sites)
    log.info(f"Population: {selection.kept['person_id'].nunique():,} people.")
    return LabelledCohort(study, cdm, selection, splits.assign(study.design, selection))
