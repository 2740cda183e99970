"""Writes the covariates that tabular models read, so that their owner can check or reuse them."""

from collections.abc import Sequence

import pandas as pd

from omop_prognosis.folder import RunFolder
from omop_prognosis.pipeline.dataset import StudyData
from omop_prognosis.pipeline.outputs import write_patients
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.tabular.model import FittedTabular


def write_feature_tables(data: StudyData, bundles: Sequence[Bundle], folder: RunFolder) -> None:
    """A file for each look-back, before imputation. Its columns come from a bundle, so a validation has the model's."""
    cohort = data.cohort
    fits = {bundle.manifest.lookback: bundle.fitted for bundle in bundles if isinstance(bundle.fitted, FittedTabular)}
    for lookback, fitted in fits.items():
        timelines = data.timelines().within(lookback)
        keys = cohort.labels.loc[timelines.sample_ids, ["person_id", "cutoff_time", "split"]]
        table = pd.concat(fitted.tables(timelines)).set_axis(keys.index)
        table = table.rename(columns={key: f"{key} (feature)" for key in keys})
        name = cohort.study.design.title("features", lookback)
        write_patients(keys.join(table), folder.file("patients", f"{name}.parquet"))
