"""A small CDM with what warehouses disagree on, and the proof that an extract of it gives the source's results."""

from datetime import timedelta

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

import omop_prognosis as op
from conftest import rewrite

BIG = 2**53  # beyond it, a float merges ids
SCHEMAS = {"cdm_schema": "cdm", "vocabulary_schema": "vocabulary", "results_schema": "results"}
SITE = op.Site(**SCHEMAS, time_zone="Asia/Seoul")


def rough_cdm(folder):
    """With huge ids beside nulls, rows of nobody, zoned times before 1970, and results in text."""

    def roughen(name, frame):
        for key in {"person_id", "subject_id", "visit_occurrence_id"} & set(frame):
            frame[key] = frame[key].astype("int64[pyarrow]") + BIG
        if name == "measurement":
            row = np.arange(len(frame))
            frame["value_source_value"] = pd.array(np.where(row % 50 == 0, "<15", None), pd.ArrowDtype(pa.string()))
            frame.loc[row % 100 == 0, "value_as_number"] = None
            frame.loc[row % 999 == 0, "person_id"] = None
        if name == "drug_exposure":
            frame.loc[::40, "drug_exposure_start_datetime"] -= timedelta(days=20_000)
            frame["drug_exposure_start_datetime"] = frame["drug_exposure_start_datetime"].dt.tz_localize("UTC")
        return frame.assign(provider_id=7, row_note=8) if name == "measurement" else frame

    cdm = rewrite(op.simulate(30, folder / "plain", seed=2), folder / "cdm", roughen)
    (cdm / "truth.parquet").unlink()
    return cdm


def schema_of(table):
    return {"cohort": "results", "concept": "vocabulary"}.get(table.split("_")[0], "cdm")


def duckdb_with(cdm, path, spell=str):
    """Returns its URL."""
    with duckdb.connect(path) as database:
        for file in cdm.glob("*.parquet"):
            rows, schema = database.read_parquet(str(file)), spell(schema_of(file.stem))
            database.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
            rows.select(", ".join(f"{name} AS {spell(name)}" for name in rows.columns)).create(
                f"{schema}.{spell(file.stem)}"
            )
    return f"duckdb://{path}"


def as_read(cdm, site=SITE):
    """Every row of every table as its engine hands it to the core, from which all results follow."""
    with op.open_cdm(cdm, site) as view:
        tables = {name: view.engine.table(name) for name in op.sources.TABLES}
        found = {name: view.engine.fetch(table) for name, table in tables.items() if table is not None}
    return {name: rows.sort_by([(one, "ascending") for one in rows.column_names]) for name, rows in found.items()}
