"""`predict`: risks for the patients of any CDM, and a reason for everyone who gets none."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.cdm import audit
from omop_prognosis.cdm.view import Cdm, open_cdm
from omop_prognosis.clock import DAY, day_end, start_of
from omop_prognosis.errors import MissingTable, UserError
from omop_prognosis.labelling.labels import first_endings, select
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.coverage import Coverage
from omop_prognosis.sharing.hub import load_models
from omop_prognosis.steps.fitting import empty_scores, long_form
from omop_prognosis.steps.prepare import SiteFile, Source, announce_rows, with_timestamps, write_patients
from omop_prognosis.study import Study, whole
from omop_prognosis.timeline.store import gather
from omop_prognosis.timeline.timelines import Timelines

log = logging.getLogger(__name__)
COLUMNS = ["person_id", "cutoff_time", "model", "lookback", "horizon", "risk"]


@dataclass(frozen=True)
class Predictions:
    risks: pd.DataFrame
    unscored: pd.DataFrame  # person_id, model, horizon and reason; an empty model or horizon means all of them


def end_of(as_of: date | str | None) -> int | None:
    try:
        return (
            None if as_of is None else day_end(start_of(date.fromisoformat(as_of) if isinstance(as_of, str) else as_of))
        )
    except ValueError:
        raise UserError(f"--as-of takes a date as YYYY-MM-DD; got '{as_of}'.") from None


@contextmanager
def cdm_for_scoring(
    study: Study, source: Source, site: SiteFile, out: Path | None, now: int | None
) -> Iterator[tuple[Cdm, Path | None]]:
    """Spill files go in a private folder beside `out`. With no `out`, everything stays in memory."""
    if out is None:
        with open_cdm(source, site, study.concept_sets()) as cdm:
            yield cdm if now is None else cdm.until(now), None
        return
    if out.is_dir():
        raise UserError(f"--out must name a file, and {out} is a folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch,
        open_cdm(source, site, study.concept_sets(), Path(scratch)) as cdm,
    ):
        yield cdm if now is None else cdm.until(now), Path(scratch)


def eligible(study: Study, cdm: Cdm, now: int | None, person: int | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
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
    if len(kept := selection.kept):
        try:
            endings = first_endings(study.outcome, cdm, kept)
        except MissingTable as absent:
            log.warning(f"Earlier outcomes cannot be ruled out, because they are not recorded. {absent}")
            endings = first_endings(study.outcome, cdm, kept, read_outcome=False)
        deadline = kept["cutoff_time"].reindex(endings.index) if now is None else now
        ended = endings[(endings["end"] <= deadline) & (not study.cohort.looks_ahead)]
        table.loc[ended.index, "left_out"] = "follow-up had already ended: " + ended["cause"]
    own = table.drop_duplicates("person_id", keep="last").set_index("person_id")["left_out"]
    reason = (
        listed["reason"]
        .where(listed["reason"].notna(), listed["person_id"].map(own))
        .fillna(f"does not meet the rule of entry: {selection.entry}")
    )
    return selection.kept, listed.assign(reason=reason)[~listed["person_id"].isin(selection.kept["person_id"])]


def predict(
    model: Source, cdm: Source, out: Source | None = None, site: SiteFile = None, as_of: date | str | None = None
) -> Predictions:
    """Without `as_of`, every sample is scored as it stood at its own cutoff."""
    now, path = end_of(as_of), None if out is None else Path(out)
    if path and path.suffix.lower() not in (".parquet", ".csv"):
        raise UserError(f"--out must be a file that ends in .parquet or .csv; got {path}.")
    bundles = load_models(model)
    study = bundles[0].study
    if study.cohort.looks_ahead:
        raise UserError(
            f"The cohort of {study.design.name} looks ahead: it picks patients by records from after the cutoff, so "
            "it cannot say whom to score. Train on a study whose cohort does not, or use `validate`."
        )
    if path and path.is_file() and not _holds_predictions(path):
        raise UserError(f"{path} already holds something other than predictions. Choose another --out.")
    risks: list[pd.DataFrame] = []
    reasons: list[pd.DataFrame] = []
    with cdm_for_scoring(study, cdm, site, path, now) as (view, scratch):
        samples, others = eligible(study, view, now)
        if len(samples):
            timelines = Timelines.of(gather(view, [samples], scratch, audit.chores(view)), samples, None)
            for bundle in bundles:
                coverage = Coverage.of(bundle, timelines)
                coverage.announce()
                coverage.require()
                risks.append(_score(bundle, timelines, now, reasons))
        announce_rows(view)
    found = (
        pd.concat(risks, ignore_index=True)
        if risks
        else pd.DataFrame(columns=COLUMNS).astype({"person_id": int, "cutoff_time": int, "risk": float})
    )
    unscored = pd.concat([others, *reasons], ignore_index=True).reindex(
        columns=["person_id", "model", "horizon", "reason"]
    )
    log.info(f"Scored {found['person_id'].nunique():,} people.")
    for reason, people in unscored.groupby("reason")["person_id"].nunique().items():
        log.info(f"  Not scored, {people:,}: {reason}.")
    if path:
        write_patients(found, path)
        write_patients(unscored, why := path.with_name(f"{path.stem}.unscored{path.suffix}"))
        log.info(f"Each person's reason is in {why}.")
    return Predictions(with_timestamps(found), unscored)


def _holds_predictions(path: Path) -> bool:
    import pyarrow.parquet

    try:
        return (
            pd.read_csv(path, nrows=0).columns.tolist()
            if path.suffix.lower() == ".csv"
            else pyarrow.parquet.read_schema(path).names
        ) == COLUMNS
    except ValueError:
        return not path.stat().st_size


def withheld(bundle: Bundle, samples: pd.DataFrame, now: int | None) -> dict[str, np.ndarray]:
    """By reason, where a model's output must not be given as a risk."""
    ends = samples["index_time"].to_numpy()[:, None] + np.array(bundle.horizons) * DAY
    return {
        "the horizon has already passed": ends <= (-np.inf if now is None else now),
        "the model only ranks at this horizon": np.tile(~np.array(bundle.is_probability), (len(samples), 1)),
    }


def _score(bundle: Bundle, timelines: Timelines, now: int | None, reasons: list[pd.DataFrame]) -> pd.DataFrame:
    samples, scores = timelines.samples, empty_scores(bundle, len(timelines))
    barred = withheld(bundle, samples, now)
    wanted = ~np.any(list(barred.values()), axis=0).all(axis=1)
    scores.risk[wanted] = bundle.risks(timelines.take(wanted))
    given = np.zeros(scores.risk.shape, bool)
    for reason, cells in (barred | {"the model lacks an input that it needs": np.isnan(scores.risk)}).items():
        sample, column = np.nonzero(cells & ~given)
        given |= cells
        if len(sample):
            parts = {
                "person_id": samples["person_id"].to_numpy()[sample],
                "horizon": np.array(whole(bundle.horizons))[column],
            }
            reasons.append(pd.DataFrame(parts | {"model": bundle.name, "reason": reason}).drop_duplicates())
    scores.risk[given] = np.nan
    return long_form(samples[COLUMNS[:2]], scores, bundle.horizons)
