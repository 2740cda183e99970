"""Whom `predict`, `explain` and `embed` score, where they may write, and which outputs may be given as risks."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

from omop_prognosis.cdm.view import CdmView, open_cdm
from omop_prognosis.clock import DAY, NEVER, day_end, start_of
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.errors import MissingTable, UserError
from omop_prognosis.evaluation.conditional import EventTiming
from omop_prognosis.labelling.attrition import Cause
from omop_prognosis.labelling.labels import first_endings, select
from omop_prognosis.pipeline.dataset import everyone
from omop_prognosis.pipeline.workspace import PathLike
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sources.site import SiteFile
from omop_prognosis.study import Study
from omop_prognosis.timeline.store import read_records
from omop_prognosis.timeline.timelines import StoredTimelines

log = logging.getLogger(__name__)
_OLDEST_INPUTS = 365  # days
_ELAPSED_WITHOUT_TIMING = 0.25  # of a horizon: beyond it, a constant hazard is too much to assume


def end_of(as_of: date | str | None) -> int | None:
    """The last second of the `--as-of` day."""
    try:
        return (
            None if as_of is None else day_end(start_of(date.fromisoformat(as_of) if isinstance(as_of, str) else as_of))
        )
    except ValueError:
        raise UserError(f"--as-of takes a date as YYYY-MM-DD; got '{as_of}'.") from None


def require_suffix(out: Path | None, suffixes: Sequence[str]) -> None:
    """Refuse an `--out` of a kind that the command does not write."""
    if out and out.suffix.lower() not in suffixes:
        *others, last = suffixes
        kinds = f"{', '.join(others)} or {last}" if others else last
        raise UserError(f"--out must be a file that ends in {kinds}; got {out}.")


def require_replaceable(out: Path | None, content: str, is_ours: Callable[[list[str]], bool]) -> None:
    """Refuse to write over a file, unless it is empty or its column names show that it holds this `content`."""
    if not (out and out.is_file() and out.stat().st_size):
        return
    try:
        is_text = out.suffix.lower() == ".csv"
        names = list(pd.read_csv(out, nrows=0).columns if is_text else pyarrow.parquet.read_schema(out).names)
    except ValueError:
        names = []
    if not is_ours(names):
        raise UserError(f"{out} already holds something other than {content}. Choose another --out.")


@contextmanager
def cdm_for_scoring(
    study: Study, source: PathLike, site: SiteFile, out: Path | None, now: int | None
) -> Iterator[tuple[CdmView, Path | None]]:
    """Spill files go in a private folder beside `out`. With no `out`, everything stays in memory."""
    if out is None:
        with open_cdm(source, site, study.catalogue) as cdm:
            yield cdm if now is None else cdm.until(now), None
        return
    if out.is_dir():
        raise UserError(f"--out must name a file, and {out} is a folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch,
        open_cdm(source, site, study.catalogue, Path(scratch)) as cdm,
    ):
        yield cdm if now is None else cdm.until(now), Path(scratch)


def eligible(
    study: Study, cdm: CdmView, now: int | None, person: int | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The samples to score and, for each other person, the reason. `now` keeps each person's latest sample only."""
    listed = cdm.fetch(cdm.tables.person_rows.select("person_id", reason="problem").drop_null(["person_id"]))
    if person is not None:
        listed = listed[listed["person_id"] == person]
        cdm = cdm.only(listed[["person_id"]].assign(until=cdm.last_time))
    selection = select(study.cohort, cdm)
    table = selection.table
    if now is not None:
        early = table["cutoff_time"] > now
        selection.leave_out("their cutoff has not come yet", early)
        superseded = table[~early].duplicated("person_id", keep="last")
        table = selection.table = table.drop(superseded.index[superseded])
    # An ending is the better reason, and death the best: a rule such as a very low eGFR then lists only the living.
    candidates = selection.kept if now is None else table[table["cutoff_time"] <= now]
    if len(candidates):
        try:
            endings = first_endings(study.outcome, cdm.for_outcomes(), candidates)
        except MissingTable as absent:
            log.warning(f"Earlier outcomes cannot be ruled out, because they are not recorded. {absent}")
            endings = first_endings(study.outcome, cdm.for_outcomes(), candidates, read_outcome=False)
        deadline = candidates["cutoff_time"].reindex(endings.index) if now is None else now
        ended = endings[(endings["end"] <= deadline) & (not study.cohort.keeps_early_endings)]
        died = candidates["death"].reindex(ended.index).notna() & (now is not None)  # the view ends at `now`
        table.loc[ended.index, "left_out"] = "follow-up had already ended: " + ended["cause"].mask(died, Cause.DEATH)
    own = table.drop_duplicates("person_id", keep="last").set_index("person_id")["left_out"]
    reason = (
        listed["reason"]
        .where(listed["reason"].notna(), listed["person_id"].map(own))
        .fillna(f"does not meet the rule of entry: {selection.entry}")
    )
    return selection.kept, listed.assign(reason=reason)[~listed["person_id"].isin(selection.kept["person_id"])]


def everyone_living(cdm: CdmView, now: int | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """As `eligible`, for no cohort: each person's whole record, or with `now` those of the people who are alive."""
    people = everyone(cdm, NEVER - 1 if now is None else now)
    absent = ((people["birth"] > people["cutoff_time"]) | people["death"].notna()) & (now is not None)
    return people[~absent], people[absent].assign(reason="not alive on that day")


def read_timelines(
    cdm: CdmView, samples: pd.DataFrame, scratch: Path | None, now: int | None, count_rows: bool = True
) -> tuple[StoredTimelines, pd.DataFrame]:
    """The whole records of some samples, and those samples in the same order, with `input_age_days`."""
    timelines = StoredTimelines.from_store(read_records(cdm, [samples], scratch, count_rows), samples, None)
    ages = np.nan if now is None else _input_ages(timelines, now)
    return timelines, samples.loc[timelines.sample_ids].assign(input_age_days=ages)


def announce_people(done: str, found: pd.DataFrame, others: pd.DataFrame) -> None:
    """Say how many people were "scored" or the like, and how many were not, by reason."""
    log.info(f"{done.capitalize()} {found['person_id'].nunique():,} people.")
    for reason, people in others.groupby("reason")["person_id"].nunique().items():
        log.info(f"  Not {done}, {people:,}: {reason}.")


def _input_ages(timelines: StoredTimelines, now: int) -> pd.Series:
    """For one sample a person, the days from the newest record that a model may see to `now`."""
    newest = timelines.within(None).at_last_record().samples.set_index("sample_id")["cutoff_time"]
    return (now - newest) / DAY


def withheld(bundle: Bundle, samples: pd.DataFrame, now: int | None) -> dict[str, np.ndarray]:
    """By reason, the samples and horizons at which a model's output must not be given as a risk.

    With `now`, `samples` needs the column `input_age_days`.
    """
    horizons, everywhere = np.array(bundle.horizons), np.ones((len(samples), len(bundle.horizons)), bool)
    ranks = ~np.array(list(map(bundle.model.gives_probability, horizons)))
    reasons = {
        "the model only ranks at this horizon": everywhere & ranks,
        "too few development patients had the event by this horizon": everywhere & bundle.lacks_events,
    }
    if now is None:
        return reasons
    elapsed = (now - samples[["index_time"]].to_numpy()) / DAY
    stale = samples[["input_age_days"]].to_numpy() > _OLDEST_INPUTS
    untimed = (elapsed > _ELAPSED_WITHOUT_TIMING * horizons) & (bundle.manifest.timing is None)
    return {
        "the horizon has already passed": elapsed >= horizons,
        "their newest record by the cutoff is over a year old": everywhere & stale,
        **reasons,
        "over a quarter of the horizon has passed, which a model of bundle format 1 cannot allow for": untimed,
    }


def risks_as_of(bundle: Bundle, timelines: Timelines, now: int | None) -> np.ndarray:
    """With `now`, each risk is from then to the horizon, given that nothing has ended follow-up so far."""
    risks, gives_risk = bundle.risks(timelines), np.array(bundle.is_probability)
    if now is not None and gives_risk.any():
        timing = bundle.manifest.timing or EventTiming.constant(np.array(bundle.horizons)[gives_risk].tolist())
        elapsed = (now - timelines.samples["index_time"].to_numpy()) / DAY
        risks[:, gives_risk] = timing.conditional(risks[:, gives_risk], elapsed)
    return risks
