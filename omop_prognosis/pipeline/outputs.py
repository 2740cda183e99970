"""The files that every command with a cohort writes."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from omop_prognosis.cdm import audit
from omop_prognosis.cdm.reasons import LabValue
from omop_prognosis.cdm.view import CdmView
from omop_prognosis.disclosure.counts import rounded_count
from omop_prognosis.folder import RunFolder, atomically, write_csv
from omop_prognosis.pipeline.cohort import LabelledCohort
from omop_prognosis.study import without_local_paths

log = logging.getLogger(__name__)
LABEL_COLUMNS = ["person_id", "index_time", "cutoff_time", "days", "status", "split"]


def with_timestamps(table: pd.DataFrame) -> pd.DataFrame:
    """A table for users: its times as timestamps, and without the core's sample ids."""
    table = table.reset_index(drop=True)
    times = [name for name in ("index_time", "cutoff_time", "window_end") if name in table]
    return table.assign(**{name: table[name].to_numpy("datetime64[s]").astype("datetime64[us]") for name in times})


def write_patients(table: pd.DataFrame, path: Path) -> None:
    """Write patient rows as Parquet or CSV that only their owner can read."""
    with atomically(path, private=True) as partial_file:
        if path.suffix.lower() == ".csv":
            write_csv(with_timestamps(table), partial_file, digits=17)
        else:
            with_timestamps(table).to_parquet(partial_file, index=False)


def write_study(cohort: LabelledCohort, folder: RunFolder, models: Collection[str] = ()) -> None:
    """Write the study, with the concept sets and labs that it has used so far."""
    # Only a model that is built checks these, and leaves out the private ones, so the others' must not be written.
    text = cohort.stored_study().with_training_arguments_of(models).to_toml(models)
    (folder.path / "study.toml").write_text(without_local_paths(text), encoding="utf-8")


def write_cohort(
    cohort: LabelledCohort, folder: RunFolder, models: Collection[str] = (), analysed: bool = False
) -> None:
    """Write the study, the flow chart and the labels."""
    write_study(cohort, folder, models)
    write_csv(cohort.attrition(analysed).astype({"step": str}), folder.path / "attrition.csv")
    if cohort.study.has_outcome:
        write_patients(cohort.labels[LABEL_COLUMNS], folder.patients / "labels.parquet")


def announce_rows(cdm: CdmView) -> pd.DataFrame:
    """Say what was dropped from the tables that were read, and which repairs may have lost something."""
    rows: list[tuple[str, str, Any]] = []
    for name, counts in audit.row_counts(cdm, audit.tables_read(cdm)).items():
        name = audit.title(name)
        rows.append((name, "kept", counts.kept))
        for status, reasons in (("dropped", counts.dropped), ("repaired", counts.repaired)):
            for reason, count in reasons.items():
                rows.append((name, f"{status}: {reason}", count))
                if status == "dropped" or not reason.is_harmless:
                    log.warning(f"{name}: {status} {count:,} of {counts.read:,} rows: {reason}.")
    if cdm.tables.opened.get("measurement") is not None:
        for (lab, status), count in audit.lab_values(cdm).groupby(["lab", "status"])["rows"].sum().items():
            if remedy := LabValue(status).remedy:
                rows.append(("measurement", f"{lab}: {status}", count))
                if status not in (LabValue.IMPOSSIBLE, LabValue.GUESSED):
                    log.warning(f"measurement: {count:,} results of {lab} were {status}. {remedy}")
    return pd.DataFrame(rows, columns=["table", "status", "rows"])


def rounded_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The counts of rows as they may be published."""
    return table.assign(rows=table["rows"].map(rounded_count))


def write_row_counts(cdm: CdmView, folder: RunFolder) -> pd.DataFrame:
    """Exactly under `patients/`, and rounded outside it. Returns the exact counts."""
    table = announce_rows(cdm)
    write_csv(table, folder.patients / "rows.csv")
    write_csv(rounded_rows(table), folder.path / "rows.csv")
    return table
