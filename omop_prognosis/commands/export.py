"""`export`: a MEDS dataset with its code metadata and, given a study, its labels and split."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from omop_prognosis.catalogue import Catalogue
from omop_prognosis.cdm import audit
from omop_prognosis.cdm.reasons import valid_rows
from omop_prognosis.cdm.view import CdmView
from omop_prognosis.clock import NEVER
from omop_prognosis.commands.private_output import publish
from omop_prognosis.contract.codes import Domain
from omop_prognosis.errors import UserError
from omop_prognosis.folder import read_marker, write_json
from omop_prognosis.labelling.splits import Fold, last_training_time
from omop_prognosis.pipeline.cohort import LabelledCohort, label_cohort
from omop_prognosis.pipeline.dataset import everyone, read_study_data
from omop_prognosis.pipeline.outputs import write_cohort, write_row_counts
from omop_prognosis.pipeline.workspace import PathLike, fingerprint, workspace
from omop_prognosis.sources.schema import BILLED, TABLE_OF
from omop_prognosis.sources.site import SiteFile
from omop_prognosis.study import StudyLike, load_study
from omop_prognosis.timeline import meds
from omop_prognosis.timeline.store import in_threads, read_records
from omop_prognosis.timeline.timelines import StoredTimelines

log = logging.getLogger(__name__)
FORMAT = 1


def export(study: StudyLike | None, cdm: PathLike, out: PathLike, site: SiteFile = None) -> Path:
    """Write a MEDS dataset, in which each record has the time when it became known. Only its owner can read it.

    Args:
        study: With a study, its people are written, with their split and labels. With None, everyone is.
        cdm: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        out: The folder to write.
        site: The hospital's site file.

    Returns:
        The dataset's root folder.

    Examples:
        >>> sorted(path.name for path in (export(study, hospital, "meds") / "data").iterdir())
        ['held_out', 'train', 'tuning']
    """
    loaded = None if study is None else load_study(study)
    catalogue = loaded.catalogue if loaded else Catalogue.from_registry()
    with workspace("export", catalogue, cdm, out, site) as (view, folder):
        cohort = label_cohort(loaded, view) if loaded else None
        if cohort and cohort.study.design.max_missing is not None:
            read_study_data(cohort, folder.scratch)  # it leaves out the samples that `run` would
        people = _people(view, cohort)
        # A MEDS tool may have put its results beside an earlier export's files, so only the listed ones are replaced.
        folder.facts["files"] = earlier = read_marker(folder.path).get("files", {})
        folder.claim(fingerprint(loaded.to_toml() if loaded else ""), again=True)
        root = folder.scratch / "meds"
        written = _write_data(view, people, root / "data", folder.scratch)
        _write(meds.code_metadata(written.codes, view), root / "metadata/codes.parquet")
        if cohort:
            _write_splits(cohort, root / "metadata")
            _write_labels(cohort, written.subjects, root / "labels")
            write_cohort(cohort, folder)
        write_row_counts(view, folder)
        uncoded = _not_yet_coded(view, people if cohort else None, written.events)
        write_json(root / "metadata/dataset.json", _dataset_metadata(loaded.design.name if loaded else "OMOP CDM"))
        for name in earlier:
            (folder.path / name).unlink(missing_ok=True)
        folder.facts |= {"export_format": FORMAT, "not_yet_coded": uncoded}
        files = sorted(path for path in root.rglob("*") if path.is_file())
        publish(folder, {path.relative_to(root).as_posix(): path for path in files})
    return folder.path


def _people(cdm: CdmView, cohort: LabelledCohort | None) -> pd.DataFrame:
    """Each person as one sample, with the `split` that is their folder, and a cutoff where their record must end."""
    people = everyone(cdm, NEVER - 1)
    if people.empty:
        raise UserError("The CDM has no usable person. `omop-prognosis check` says why rows were dropped.")
    if cohort is None:
        return people.assign(split="")
    people = people.join(_splits(cohort, cohort.folds()[0]), on="person_id", how="inner")
    # In a split by time, a tool that pre-trains on whole records must not learn from the years of the test set.
    people.loc[people["split"].isin(["train", "tuning"]), "cutoff_time"] = last_training_time(cohort.study.design)
    return people


def _splits(cohort: LabelledCohort, fold: Fold) -> pd.Series:
    """Each person's split in one fold, by person_id, and in MEDS's words."""
    labels = cohort.labels
    split = pd.Series(np.where(labels["split"] == "external", "external", "held_out"), labels.index, object, "split")
    split.loc[fold.development] = "train"
    split.loc[fold.validation] = "tuning"
    return split.groupby(labels["person_id"]).first()


def _write(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without Arrow's own schema, codes that were written as a dictionary are read as the plain text that MEDS asks for.
    pq.write_table(table, path, store_schema=False, use_dictionary=["subject_id", "code", "bound", "value_concept_id"])


@dataclass
class _Written:
    """What the shards hold: their codes, each one's subjects by its name, and the events of each `Domain`."""

    codes: set[meds.MedsCode] = field(default_factory=set)
    subjects: dict[Path, np.ndarray] = field(default_factory=dict)
    events: np.ndarray = field(default_factory=lambda: np.zeros(len(Domain), np.int64))


def _write_data(cdm: CdmView, people: pd.DataFrame, data: Path, scratch: Path) -> _Written:
    store = read_records(cdm, [people], scratch, count_rows=True)
    to_shard = partial(meds.to_shard, people.set_index("person_id")["death"].dropna().astype("int64"))

    def shards() -> Iterator[tuple[Path, meds.Shard]]:
        for split, samples in people.groupby("split"):
            for number, shard in enumerate(StoredTimelines.from_store(store, samples, None).map(to_shard)):
                yield Path(split, f"{number}.parquet"), shard

    def write(named: tuple[Path, meds.Shard]) -> tuple[Path, meds.Shard]:
        _write(named[1].rows, data / named[0])
        return named

    written, rows = _Written(), 0
    for name, shard in in_threads(write, shards()):
        written.codes.update(shard.codes)
        written.subjects[name] = shard.subjects
        written.events += shard.events
        rows += len(shard.rows)
    log.info(f"MEDS: {len(people):,} subjects, {rows:,} rows, {len(written.codes):,} codes.")
    return written


def _not_yet_coded(cdm: CdmView, people: pd.DataFrame | None, events: np.ndarray) -> dict[str, int]:
    """Count the kept records of these `people`, or of all, that were not written since they wait for a discharge."""
    tables = {TABLE_OF[domain]: domain for domain in BILLED if cdm.has(domain)}
    if people is None:  # these have been counted already
        kept = {name: counts.kept for name, counts in audit.row_counts(cdm, tables).items()}
    else:
        chosen = cdm.only(people[["person_id"]].assign(until=people["cutoff_time"]))
        rows_of = {name: valid_rows(chosen.checked(name)) for name in tables}
        kept = {name: cdm.fetch(rows.aggregate(rows=rows.count()))["rows"][0] for name, rows in rows_of.items()}
    left_out = {name: int(kept[name] - events[domain]) for name, domain in tables.items()}
    for name, rows in left_out.items():
        if rows:
            log.warning(f"{name}: left out {rows:,} rows of hospital stays that have not ended.")
    return left_out


def _write_splits(cohort: LabelledCohort, metadata: Path) -> None:
    folds = cohort.folds()
    named = {"subject_splits": folds[0]} | {f"folds/{number}": fold for number, fold in enumerate(folds[:-1], 1)}
    for name, fold in named.items():
        split = _splits(cohort, fold)
        columns = {"subject_id": split.index.to_numpy(), "split": pa.array(split.to_numpy(), pa.string())}
        _write(pa.table(columns), metadata / f"{name}.parquet")


def _write_labels(cohort: LabelledCohort, shards: dict[Path, np.ndarray], folder: Path) -> None:
    """In files that match the data's, as MEDS-Tab needs. A censored sample has no label."""
    outcomes, subjects = cohort.outcomes(), cohort.labels["person_id"].to_numpy()
    times = pa.array(cohort.labels["cutoff_time"].to_numpy() * 1_000_000, pa.timestamp("us"))
    in_shard = {name: np.flatnonzero(np.isin(subjects, members)) for name, members in shards.items()}
    for horizon in cohort.study.design.horizons:
        known, case = outcomes.known(horizon), outcomes.case(horizon)
        labels = pa.table({"subject_id": subjects, "prediction_time": times, "boolean_value": case})
        for name, rows in in_shard.items():
            _write(labels.take(rows[known[rows]]), folder / f"{horizon:g}d" / name)
        log.info(
            f"Labels at {horizon:g} days: {known.sum():,}, of which {case.sum():,} are true. Left out "
            f"{(~known).sum():,} censored samples."
        )


def _dataset_metadata(name: str) -> dict[str, object]:
    """It does not name the source, whose URL may hold a password."""
    return {
        "dataset_name": name,
        "etl_name": "omop-prognosis",
        "etl_version": version("omop-prognosis"),
        "meds_version": meds.MEDS_VERSION,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "other_extension_columns": meds.EXTENSION_COLUMNS,
    }
