"""`predict`: risks for the patients of any CDM, and a reason for everyone who gets none."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.clock import DAY
from omop_prognosis.contract.registry import Registry
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.errors import UserError
from omop_prognosis.pipeline.clinic_list import COHORT_COLUMNS, REASON_COLUMNS, ListRule
from omop_prognosis.pipeline.outputs import announce_rows, with_timestamps, write_patients
from omop_prognosis.pipeline.predictions import empty_scores, long_form
from omop_prognosis.pipeline.scoring import (
    announce_people,
    cdm_for_scoring,
    eligible,
    end_of,
    read_timelines,
    require_replaceable,
    require_suffix,
    risks_as_of,
    withheld,
)
from omop_prognosis.pipeline.workspace import PathLike
from omop_prognosis.sharing.bundle import Bundle, joint_study
from omop_prognosis.sharing.coverage import coverage_of
from omop_prognosis.sharing.hub import ModelLike, load_models
from omop_prognosis.sharing.run import Run
from omop_prognosis.sources.site import SiteFile
from omop_prognosis.study import as_integers
from omop_prognosis.timeline.timelines import StoredTimelines

log = logging.getLogger(__name__)
COLUMNS = ["person_id", "cutoff_time", "model", "lookback", "horizon", "risk"]
_AS_OF_COLUMNS = ["window_end", "input_age_days"]


@dataclass(frozen=True)
class Predictions:
    """What `predict` found.

    Attributes:
        risks: person_id, cutoff_time, model, lookback, horizon and risk.
        unscored: person_id, model, horizon and reason. An empty model or horizon means all of them.
        flagged: With a `threshold`, the list: the rows of `risks` at or above it, highest first, with their reasons.
            With a `cohort_id` too, it has the columns of an OHDSI cohort table instead.
    """

    risks: pd.DataFrame
    unscored: pd.DataFrame
    flagged: pd.DataFrame | None = None


def predict(
    model: ModelLike | Run,
    cdm: PathLike,
    out: PathLike | None = None,
    site: SiteFile = None,
    as_of: date | str | None = None,
    registry: Registry | None = None,
    *,
    threshold: float | None = None,
    horizon: float | None = None,
    cohort_id: int | None = None,
) -> Predictions:
    """Score the patients of a CDM. It needs no outcomes or follow-up.

    Without `as_of`, every sample is scored as it stood at its own cutoff. With it, each person still at risk is scored
    at their latest cutoff.

    Args:
        model: A model folder, a hub id or a `Bundle`; or a run folder or `Run`, for all its models.
        cdm: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        out: A .parquet or .csv file to write the risks to, or the list if there is a `threshold`.
        site: The hospital's site file.
        as_of: A date. Only what was known by its end is used, and each risk runs from then.
        registry: The plugins, if they are not just the installed and registered ones.
        threshold: A risk from 0 to 1. It makes a list of the people at or above it, and needs `as_of` and one model.
        horizon: The days that the list's risk is for, if the model has several horizons.
        cohort_id: Gives the list the shape of an OHDSI cohort table, with this cohort_definition_id.

    Returns:
        The risks, the reason for everyone who gets none, and any list.

    Examples:
        >>> bool(predict("run", other_hospital).risks["risk"].between(0, 1).all())
        True
    """
    now, path = end_of(as_of), None if out is None else Path(out)
    require_suffix(path, [".parquet", ".csv"])
    if threshold is None and (horizon is not None or cohort_id is not None):
        raise UserError("--horizon and --cohort-id describe a list of the people above a risk. Add --threshold.")
    if cohort_id is not None and not 0 <= cohort_id < 2**63:
        raise UserError(f"--cohort-id must be a whole number from 0 that fits in 64 bits; got {cohort_id}.")
    bundles = load_models(model, registry)
    study = joint_study(bundles)
    if study.cohort.looks_ahead:
        raise UserError(
            f"The cohort of {study.design.name} looks ahead: it picks patients by records from after the cutoff, so "
            "it cannot say whom to score. Train on a study whose cohort does not, or use `validate`."
        )
    rule = None if threshold is None else ListRule.of(bundles, horizon, threshold, now)
    require_replaceable(path, "predictions", lambda names: _are_predictions(names, path))
    with cdm_for_scoring(study, cdm, site, path, now) as (view, scratch):
        samples, others = eligible(study, view, now)
        timelines, samples = read_timelines(view, samples, scratch, now) if len(samples) else (None, samples)
        found, unscored = _score_all(bundles, timelines, samples, others, now)
        announce_rows(view)
        announce_people("scored", found, unscored)
        written = found
        if rule:
            chosen = rule.chosen(found)
            written = (
                rule.with_reasons(chosen, timelines, view) if cohort_id is None else rule.as_cohort(chosen, cohort_id)
            )
    if path:
        write_patients(written, path)
        write_patients(unscored, _unscored_file(path))
        log.info(f"Each person's reason is in {_unscored_file(path)}.")
    return Predictions(with_timestamps(found), unscored, with_timestamps(written) if rule else None)


def _unscored_file(path: Path) -> Path:
    return path.with_name(f"{path.stem}.unscored{path.suffix}")


def _are_predictions(names: list[str], path: Path | None) -> bool:
    if path and names == COHORT_COLUMNS:
        return _unscored_file(path).exists()  # otherwise it may be the CDM's own cohort table
    return [name for name in names if name not in (*_AS_OF_COLUMNS, "revision", *REASON_COLUMNS)] == COLUMNS


def _score_all(
    bundles: Sequence[Bundle],
    timelines: StoredTimelines | None,
    samples: pd.DataFrame,
    others: pd.DataFrame,
    now: int | None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The risks, and the reasons for those who get none, beginning with the `others` who are not eligible."""
    columns = COLUMNS + ([] if now is None else _AS_OF_COLUMNS)
    risks, reasons = list[pd.DataFrame](), [others]
    if timelines is not None:
        for bundle, coverage in zip(bundles, coverage_of(bundles, timelines), strict=True):
            if coverage.is_enough:
                risks.append(_score(bundle, timelines, samples, now, reasons)[columns])
            else:
                people = samples[["person_id"]].drop_duplicates()
                reasons.append(people.assign(model=bundle.name, reason="this CDM lacks the model's inputs"))
    numbers = {name: float if name in ("risk", "input_age_days") else int for name in columns if name != "model"}
    found = pd.concat(risks, ignore_index=True) if risks else pd.DataFrame(columns=columns).astype(numbers)
    if revision := bundles[0].revision:
        found["revision"] = revision
    return found, pd.concat(reasons, ignore_index=True).reindex(columns=["person_id", "model", "horizon", "reason"])


def _score(
    bundle: Bundle, timelines: Timelines, samples: pd.DataFrame, now: int | None, reasons: list[pd.DataFrame]
) -> pd.DataFrame:
    scores, barred = empty_scores(bundle, samples.index), withheld(bundle, samples, now)
    wanted = ~np.any(list(barred.values()), axis=0).all(axis=1)
    timelines = timelines.select(samples.index[wanted])
    scores.risk[scores.rows_of(timelines.sample_ids)] = risks_as_of(bundle, timelines, now)
    given = np.zeros(scores.risk.shape, bool)
    for reason, cells in (barred | {"the model lacks an input that it needs": np.isnan(scores.risk)}).items():
        sample, column = np.nonzero(cells & ~given)
        given |= cells
        if len(sample):
            parts = {
                "person_id": samples["person_id"].to_numpy()[sample],
                "horizon": np.array(as_integers(bundle.horizons))[column],
            }
            reasons.append(pd.DataFrame(parts | {"model": bundle.name, "reason": reason}).drop_duplicates())
    scores.risk[given] = np.nan
    rows = long_form(samples[[*COLUMNS[:2], "index_time", "input_age_days"]], scores, bundle.horizons)
    window_end = rows["index_time"] + (rows["horizon"] * DAY).round().astype("int64")
    return rows.assign(window_end=window_end, input_age_days=rows["input_age_days"].round(2))
