"""`tokenize` beside other tools, each in an environment of its own."""

import subprocess
import sys
from pathlib import Path

import duckdb
from timing import OURS, Cost, call, fresh, hospital, process, report

# cehrbert-data pins Spark 3.1, which runs on neither Python 3.11 nor Java 17, so a second install replaces it.
_PACKAGES = {
    "meds": [["meds_etl==0.3.11", "polars==1.44.2"]],
    "cehr": [["cehrbert-data==0.2.3"], ["pyspark==3.5.5", "pandas<3", "numpy<2", "pyarrow<18"]],
}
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


def _programs(work: Path, peer: str) -> Path:
    folder = work / peer
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in _PACKAGES[peer]:
            process(work, folder / "bin/pip", "install", *packages)
        (folder / "installed").touch()
    return folder / "bin"


def for_peers(source: str) -> str:
    """The same rows, in parts, with the columns and the full `concept` table that the peers need. This is not timed."""
    cdm = Path(source)
    folder = fresh(cdm.with_name(f"{cdm.name}-peers"))
    folder.mkdir()
    codes = []
    for path in cdm.glob("*.parquet"):
        columns = duckdb.read_parquet(str(path)).columns
        if "person_id" in columns and path.stem != "truth":
            more = f"row_number() OVER () AS {path.stem}_id, " if path.stem in _EVENTS else ""
            more += _MORE_COLUMNS.get(path.stem, "")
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
    return str(folder)


def _ours(work: Path, cdm: Path) -> tuple[Cost, str]:
    """Its cost, and what it says of its work."""
    cost = process(work, *OURS, "tokenize", "--cdm", cdm, "--out", fresh(work / "out"))
    rows = sum(duckdb.read_parquet(str(cdm / f"{table}.parquet")).shape[0] for table in _EVENTS)
    return cost, f"{rows:,} event rows. Ours: {cost.log[-1][1].removeprefix('samples: ').strip()}"


def meds_etl(work: Path) -> None:
    cdm, program = hospital(work, 92_000), _programs(work, "meds") / "meds_etl_omop"
    source, (ours, note) = call(work, for_peers, cdm)[1], _ours(work, cdm)
    theirs = process(work, program, source, fresh(work / "out"), "--num_proc", 2, "--num_shards", 20)
    tables = ", ".join(f"'{name}'" for name in {*_EVENTS, *_EVENTS.values()})
    written = duckdb.sql(f"FROM '{work}/out/data/*.parquet' WHERE \"table\" IN ({tables})").shape[0]
    report("`tokenize`, 92,000 patients, beside meds_etl", ours, theirs, f"{note} Theirs: {written:,} event rows.")


def cehrbert_data(work: Path) -> None:
    cdm, python = hospital(work, 20_000), _programs(work, "cehr") / "python"
    source, (ours, note) = call(work, for_peers, cdm)[1], _ours(work, cdm)
    settings = "--driver-memory 12g --conf spark.sql.shuffle.partitions=16 --conf spark.ui.enabled=false"
    spark = {
        "PYSPARK_SUBMIT_ARGS": f"--master local[*] {settings} pyspark-shell",
        "PYSPARK_PYTHON": str(python),
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    arguments = ["--input_folder", source, "--output_folder", fresh(work / "out"), "--domain_table_list", *_EVENTS]
    arguments += ["-d", "1900-01-01", "-iv", "-ip", "--att_type", "cehr_bert", "--inpatient_att_type", "day"]
    theirs = process(work, python, "-m", "cehrbert_data.apps.generate_training_data", *arguments, env=spark)
    people, tokens = duckdb.sql(
        f"SELECT count(*), sum(num_of_concepts) FROM '{work}/out/patient_sequence/**/*.parquet'"
    ).fetchone()
    note += f" Theirs: {people:,} sequences, {tokens:,} tokens; the memory shown leaves out Java's."
    report("`tokenize`, 20,000 patients, beside cehrbert-data", ours, theirs, note)
