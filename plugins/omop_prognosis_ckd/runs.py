"""A day's eGFR, and runs of days on the wrong side of a threshold."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import ibis
from ibis import _
from pydantic import Field

from omop_prognosis import DAY, Cdm, Options, day_end, day_start
from omop_prognosis_clinical.egfr import EGFR_LABS, EgfrSource

_JUST_BELOW = 1e-6


def egfr_results(cdm: Cdm, source: EgfrSource) -> ibis.Table:
    """person_id, time, value, bound, and `fallback`: 1 for a value that counts only on a day with no other."""
    by_lab: dict[str, Callable[[], ibis.Table]] = {
        "egfr": partial(cdm.lab, "egfr"),
        "creatinine": cdm.egfr_from_creatinine,
    }
    return ibis.union(*(by_lab[lab]().mutate(fallback=int(lab != "egfr")) for lab in EGFR_LABS[source]))


def daily_medians(results: ibis.Table, threshold: float | ibis.Column, key: str = "person_id") -> ibis.Table:
    """`key`, person_id, day, value (the day's median) and `below`. A bound counts only where it settles its side."""
    keys = list({key: None, "person_id": None})
    rows = results.mutate(threshold=threshold)
    settles = ibis.cases(
        (rows.bound == -2, rows.value <= rows.threshold),
        (rows.bound == -1, rows.value < rows.threshold),
        (rows.bound > 0, rows.value >= rows.threshold),
        else_=True,
    )
    rows = rows.filter(settles).mutate(
        day=day_end(_.time), value=(_.bound == -2).ifelse(_.value - _JUST_BELOW, _.value)
    )
    medians = rows.group_by(*keys, "day", "fallback").aggregate(value=_.value.median(), threshold=_.threshold.min())
    medians = medians.mutate(best=_.fallback.min().over(group_by=[key, "day"])).filter(_.fallback == _.best)
    return medians.select(*keys, "day", "value", below=_.value < _.threshold)


class Runs(Options):
    """How a cohort or outcome finds runs.

    A run lasts `persistence_days`. A day in an inpatient or emergency visit can break it, but starts or confirms it
    only with `hospital_days`: two episodes of acute kidney injury are not chronic disease.
    """

    persistence_days: int = Field(90, ge=0)
    """The days that a run must last."""
    egfr: EgfrSource = "either"
    """Which eGFR to read: reported, recomputed from creatinine, or reported with that as the fallback."""
    hospital_days: bool = False
    """Whether a day in an inpatient or emergency visit can start or confirm a run."""

    as_in_format_1: ClassVar[Mapping[str, Any]] = {"hospital_days": True}

    def first_confirmed_run(self, cdm: Cdm, daily: ibis.Table, key: str = "person_id") -> ibis.Table:
        """`key`, onset, confirmed, and the values on those two days, of the first run below that persists."""
        so_far = ibis.cumulative_window(group_by=key, order_by="day")
        rows = daily.mutate(run=_.below.ifelse(0, 1).sum().over(so_far)).filter(_.below)
        if not self.hospital_days:
            rows = _outside_hospital(rows, cdm)
        run = ibis.cumulative_window(group_by=[key, "run"], order_by="day")
        rows = rows.mutate(onset=_.day.min().over(run), onset_value=_.value.first().over(run))
        rows = rows.filter(_.day >= _.onset + self.persistence_days * DAY)
        rows = rows.mutate(first=_.day.min().over(group_by=key)).filter(_.day == _["first"])
        return rows.select(key, "onset", "onset_value", confirmed=_.day, confirmed_value=_.value)


def _outside_hospital(daily: ibis.Table, cdm: Cdm) -> ibis.Table:
    acute = ibis.union(
        cdm.stays.select(patient=_.person_id, since=_.admission, through=_.last_seen),
        cdm.visits.filter(_.kind == "emergency").select(patient=_.person_id, since=_.time, through=_.end),
    )
    covers = [daily.person_id == acute.patient, acute.since <= daily.day, day_start(daily.day) <= acute.through]
    return daily.left_join(acute, covers).filter(_.patient.isnull()).select(*daily.columns)
