"""A labelled cohort together with its records."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.cdm.view import CdmView
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.labelling import splits
from omop_prognosis.pipeline.cohort import LabelledCohort
from omop_prognosis.pipeline.workspace import fingerprint
from omop_prognosis.timeline.store import read_records
from omop_prognosis.timeline.timelines import StoredTimelines


@dataclass(frozen=True)
class StudyData:
    """Timelines are asked for by sample id, so they follow the cohort when it leaves samples out."""

    cohort: LabelledCohort
    records: StoredTimelines
    population: StoredTimelines | None  # for pre-training

    def timelines(self, sample_ids: pd.Index | None = None) -> StoredTimelines:
        """Of these samples, or of all that remain."""
        return self.records.select(self.cohort.labels.index if sample_ids is None else sample_ids)

    def pretraining(self, fold: splits.Fold) -> Timelines:
        """The people whom a fold may pre-train on."""
        people = self.timelines(fold.development) if self.population is None else self.population
        return people.take(splits.drawn_for_training(self.cohort.study.design, people.samples, fold.number))

    def covariates(self) -> pd.DataFrame:
        """The study's feature set by sample id, fitted to the development patients if there are any."""
        features, everyone = self.cohort.study.features, self.timelines()
        development = self.timelines(self.cohort.folds()[-1].development)
        state = features.fit(development if len(development) else everyone)
        return pd.concat(features.tables(state, everyone)).set_axis(everyone.sample_ids)

    def fingerprint(self, *settings: str) -> str:
        """Of the content, so that it holds for a database as for files."""
        return self.cohort_fingerprint(*settings, self.population_fingerprint)

    @cached_property
    def population_fingerprint(self) -> str:
        """Of the records that were read for pre-training, if any were."""
        return "" if self.population is None else self.population.fingerprint()

    def cohort_fingerprint(self, *settings: str) -> str:
        """As `fingerprint`, but the same whether or not a model pre-trains."""
        cdm, concepts = self.cohort.cdm, self.cohort.cdm.concepts
        names = {
            *concepts.used,
            *self.cohort.study.features.window.concept_sets,
            *cdm.site.concept_sets,
            *cdm.site.local_codes,
        }
        members = str([sorted(concepts.members(name)) for name in sorted(names & set(concepts.sets))])
        ancestors = str(sorted(self.records.ancestors.items()))
        records, attrition = self.timelines().fingerprint(), self.cohort.attrition().astype(str)
        return fingerprint(*settings, records, members, ancestors, self.cohort.labels, attrition)


def read_study_data(cohort: LabelledCohort, scratch: Path | None, pretraining: bool = False) -> StudyData:
    """Read the records, and apply the one rule of the study that needs them."""
    design, wider = cohort.study.design, [_source_population(cohort)] if pretraining else []
    store = read_records(cohort.cdm, [cohort.labels, *wider], scratch, count_rows=True)
    population = StoredTimelines.from_store(store, wider[0], None).at_last_record() if wider else None
    data = StudyData(cohort, StoredTimelines.from_store(store, cohort.labels, max(design.lookbacks)), population)
    if (most := design.max_missing) is not None:
        cohort.leave_out(f"over {most:.0%} of features missing", data.covariates().isna().mean(axis=1) > most)
    return data


def everyone(cdm: CdmView, cutoff: int) -> pd.DataFrame:
    """Each person as one sample. The ids are negative, so that none is a labelled sample's."""
    people = cdm.fetch(cdm.persons).sort_values("person_id").assign(index_time=cutoff, cutoff_time=cutoff)
    return people.set_axis(-1 - np.arange(len(people)))


def _source_population(cohort: LabelledCohort) -> pd.DataFrame:
    """Those who may be pre-trained on in some fold. A candidate with no label is in no split, so may be too."""
    design, labels = cohort.study.design, cohort.labels
    people = everyone(cohort.cdm, splits.last_training_time(design))
    others = ~people["person_id"].isin(labels["person_id"]) & people["person_id"].isin(cohort.selection.population)
    others &= design.split.use != "time"  # who stays outside the cohort is only known after the split date
    if (labels["split"] == "external").any():
        others &= splits.at_sites(people, splits.development_sites(design, labels))
    people = people[others | people["person_id"].isin(cohort.people(cohort.folds()[-1].development))]
    return people[splits.drawn_for_training(design, people, None)]
