"""The clinical values that Table 1 describes the patients by."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from omop_prognosis.contract.codes import Code
from omop_prognosis.contract.timeline import Timeline
from omop_prognosis.pipeline.dataset import StudyData
from omop_prognosis.sharing.bundle import Bundle

_USUAL_LABS = 8
_COMMON = 0.2  # the share of patients from which a lab that nothing names is worth a row
_SAMPLES_TO_JUDGE = 2000


def _labs(data: StudyData, bundles: Sequence[Bundle]) -> list[str]:
    """Those that the study's definitions, feature set or equations name, and then the commonest, up to a handful."""
    cohort = data.cohort
    required = (name for bundle in bundles for group in bundle.fitted.required for name in group)
    named = {*cohort.cdm.sets_read, *cohort.selection.outcome_sets, *(cohort.study.features.labs or ())}
    named |= {code.lab for code in map(Code.from_name, required) if code and code.lab}
    catalogue = [name for name, lab in cohort.cdm.labs.items() if not lab.counts_as]
    labs = [name for name in catalogue if name in named]
    if len(labs) < _USUAL_LABS:
        common = map(Code.from_name, data.timelines().subsample(_SAMPLES_TO_JUDGE).census.common(_COMMON))
        others = [code.lab for code in common if code and code.lab in set(catalogue) - named and not code.unit]
        labs += map(str, others[: _USUAL_LABS - len(labs)])
    return labs


def _last_values(labs: Sequence[str], timeline: Timeline) -> np.ndarray:
    values = np.full((len(timeline), len(labs)), np.nan, np.float32)
    for column, name in enumerate(labs):
        results = timeline.lab(name)
        is_last = np.diff(results.sample, append=-1) != 0
        values[results.sample[is_last], column] = results.value[is_last]
    return values


def baseline_values(data: StudyData, bundles: Sequence[Bundle]) -> pd.DataFrame:
    """Each lab's last result in the look-back of each person's first sample, by sample id, under its name and unit."""
    labels, catalogue, labs = data.cohort.labels, data.cohort.cdm.labs, _labs(data, bundles)
    if not labs:
        return pd.DataFrame(index=labels.index)
    first = data.timelines(labels.index[~labels["person_id"].duplicated()])
    values = np.concatenate(list(first.map(partial(_last_values, labs))))
    titles = [f"{catalogue[name].title or name.replace('_', ' ')}, {catalogue[name].unit}" for name in labs]
    return pd.DataFrame(values, first.sample_ids, titles).reindex(labels.index)
