"""`tokenize` beside meds_etl, which gets an environment of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
from timing import OURS, Cost, hospital, process, report

_EVENTS = {
    "condition_occurrence": "condition",
    "drug_exposure": "drug",
    "procedure_occurrence": "procedure",
    "measurement": "measurement",
}
_MORE_COLUMNS = {
    "person": "NULL::TIMESTAMP AS birth_datetime",
    "visit_occurrence": "0 AS discharged_to_concept_id",
    "measurement": (
        "NULL::VARCHAR AS value_source_value, NULL::VARCHAR AS measurement_source_value, unit_concept_id::VARCHAR "
        "AS unit_source_value"
    ),
    "observation": (
        "NULL::VARCHAR AS value_as_string, NULL::DOUBLE AS value_as_number, NULL::BIGINT AS value_as_concept_id, "
        "NULL::VARCHAR AS observation_source_value"
    ),
}


def _meds_programs(work: Path) -> Path:
    folder = work / "meds"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "meds_etl==0.3.11", "polars==1.44.2"], check=True)
    return folder / "bin"


def _for_peers(cdm: Path) -> Path:
    """The same rows, in parts, with the columns and the full `concept` table that the peer needs. This is not timed."""
    folder = cdm.with_name(f"{cdm.name}-peers")
    if folder.exists():
        return folder
    folder.mkdir()
    codes = []
    for path in cdm.glob("*.parquet"):
        columns = duckdb.read_parquet(str(path)).columns
        if "person_id" in columns and path.stem != "truth":
            more = _MORE_COLUMNS.get(path.stem, "")
            duckdb.sql(
                f"COPY (SELECT *, {more} FROM '{path}') TO '{folder / path.stem}' (FORMAT parquet, "
                "FILE_SIZE_BYTES '32MB')"
            )
            codes += [
                f"SELECT DISTINCT {column} AS id FROM '{path}'" for column in columns if column.endswith("concept_id")
            ]
    tables = {
        "concept": "SELECT id AS concept_id, 'name' AS concept_name, 'Simulated' AS vocabulary_id, id::VARCHAR AS "
        "concept_code, 'Any' AS domain_id, 'Any' AS concept_class_id, 'S' AS standard_concept FROM "
        f"({' UNION '.join(codes)}) WHERE id IS NOT NULL",
        "concept_relationship": "SELECT 0 AS concept_id_1, 0 AS concept_id_2, 'Is a' AS relationship_id",
        "concept_ancestor": f"FROM '{cdm}/concept_ancestor.parquet'",
        "cdm_source": "SELECT 'simulated' AS cdm_source_name, '2024-01-01' AS cdm_release_date",
    }
    for name, query in tables.items():
        (folder / name).mkdir()
        duckdb.sql(f"COPY ({query}) TO '{folder / name}/part.parquet'")
    return folder


def _ours(work: Path, cdm: Path) -> tuple[Cost, int]:
    """Its cost, and the number of event rows in the CDM."""
    shutil.rmtree(work / "out", ignore_errors=True)
    cost = process(work, *OURS, "tokenize", "--cdm", cdm, "--out", work / "out")
    shutil.rmtree(work / "out")
    return cost, sum(duckdb.read_parquet(str(cdm / f"{table}.parquet")).shape[0] for table in _EVENTS)


def meds_etl(work: Path) -> None:
    cdm = hospital(work, 92_000)
    ours, rows = _ours(work, cdm)
    theirs = process(
        work,
        _meds_programs(work) / "meds_etl_omop",
        _for_peers(cdm),
        work / "out",
        "--num_proc",
        2,
        "--num_shards",
        20,
    )
    tables = ", ".join(f"'{name}'" for name in {*_EVENTS, *_EVENTS.values()})
    written = duckdb.sql(f"FROM '{work}/out/data/*.parquet' WHERE \"table\" IN ({tables})").shape[0]
    report("`tokenize`, 92,000 patients, beside meds_etl", ours, theirs, f"it wrote {written:,} of {rows:,} event rows")
