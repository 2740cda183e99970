"""Writes a simulated hospital as a folder of OMOP Parquet files."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from omop_prognosis.errors import UserError
from omop_prognosis.simulator.lives import draw_lives
from omop_prognosis.simulator.records import IRRELEVANT, NAMES, Recorder

MOST_PATIENTS = 10_000_000
_GROUP = 2000
_TRUTH = {
    "person_id": "person_id",
    "kidney_failure_risk": "kidney_failure_risk",
    "covid_risk": "covid_risk",
    "failure": "kidney_failure_days",
    "death": "death_days",
    "lost": "lost_days",
}


def simulate(patients: int, out: str | Path, seed: int = 0) -> Path:
    """The same seed gives the same hospital. `truth.parquet` holds what no hospital knows."""
    folder = Path(out)
    if not 1 <= patients <= MOST_PATIENTS or seed < 0:
        raise UserError(f"--patients must be from 1 to {MOST_PATIENTS:,}, and --seed must not be negative.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds something. Choose a new or empty folder for --out.")
    folder.mkdir(parents=True, exist_ok=True)
    writers: dict[str, pq.ParquetWriter] = {}
    with ExitStack() as files:
        for first in range(0, patients, _GROUP):
            random = np.random.default_rng([seed, first])
            lives = draw_lives(first + 1, min(_GROUP, patients - first), random)
            truth = {name: pa.array(lives[column]) for column, name in _TRUTH.items()}
            for name, columns in (*Recorder(lives, first * 100_000 + 1, random).tables(), ("truth", truth)):
                table = pa.table(columns)
                if name not in writers:
                    writers[name] = files.enter_context(pq.ParquetWriter(folder / f"{name}.parquet", table.schema))
                writers[name].write_table(table)
    names = dict(NAMES)
    for table_name, (first, count, _) in IRRELEVANT.items():
        names |= {first + number: f"Simulated {table_name.split('_')[0]} {number}" for number in range(count)}
    pq.write_table(
        pa.table({"concept_id": list(names), "concept_name": list(names.values())}), folder / "concept.parquet"
    )
    hierarchy = {"ancestor_concept_id": [*NAMES, 201820, 316866], "descendant_concept_id": [*NAMES, 201826, 320128]}
    pq.write_table(pa.table(hierarchy), folder / "concept_ancestor.parquet")
    return folder
