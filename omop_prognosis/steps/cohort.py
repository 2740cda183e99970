"""`cohort`: labels, the split and the flow chart, with no model."""

import pandas as pd

from omop_prognosis.steps.prepare import (
    LABEL_COLUMNS,
    Prepared,
    SiteFile,
    Source,
    fingerprint,
    with_timestamps,
    workspace,
    write_row_counts,
)
from omop_prognosis.study import StudyLike, load_study


def cohort(study: StudyLike, cdm: Source, out: Source, site: SiteFile = None) -> pd.DataFrame:
    """Returns what it writes to `patients/labels.parquet`."""
    study = load_study(study)
    with workspace("cohort", study, cdm, out, site) as (view, folder):
        prepared = Prepared.of(study, view)
        folder.claim(fingerprint(study.to_toml(), prepared.labels[LABEL_COLUMNS]))
        prepared.write(folder)
        write_row_counts(view, folder)
    return with_timestamps(prepared.labels[LABEL_COLUMNS])
