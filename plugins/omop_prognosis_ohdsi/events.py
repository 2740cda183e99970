"""An event as a study file describes it, and the days on which each person had it."""

from typing import Literal, Self

import ibis
from ibis import _
from pydantic import model_validator

from omop_prognosis import NEVER, Cdm, Options, day_end, with_eras

# Each comparison's direction, and whether the threshold itself passes.
_COMPARISONS = {"above": (1, False), "at_least": (1, True), "below": (-1, False), "at_most": (-1, True)}
_ROUNDING = 1e-6  # relative: converting a unit, or storing 32 bits, must not carry a result across a threshold


class Event(Options):
    """A record of a concept set, an admission or discharge, or a lab result beyond a threshold.

    It counts at the end of the day on which it becomes known, and at most once a day.
    """

    concept_set: str | None = None
    """The name of a concept set, any record of which is the event."""
    stay: Literal["admission", "discharge"] | None = None
    """The start or the end of time as an inpatient. A transfer on the same day is neither."""
    lab: str | None = None
    """The name of a catalogue lab, any result of which is the event if it passes the thresholds."""
    above: float | None = None
    """The result must be above this, in the lab's standard unit."""
    at_least: float | None = None
    """The result must be this or more."""
    below: float | None = None
    """The result must be below this."""
    at_most: float | None = None
    """The result must be this or less."""

    @property
    def _thresholds(self) -> dict[str, float]:
        return {name: value for name in _COMPARISONS if (value := getattr(self, name)) is not None}

    @model_validator(mode="after")
    def _is_one_event(self) -> Self:
        if [self.concept_set, self.stay, self.lab].count(None) != 2:
            raise ValueError("give exactly one of `concept_set`, `stay` and `lab`")
        if self._thresholds and self.lab is None:
            raise ValueError(f"`{next(iter(self._thresholds))}` needs `lab`")
        lower, upper = (
            [value for name, value in self._thresholds.items() if _COMPARISONS[name][0] == side] for side in (1, -1)
        )
        if len(lower) > 1 or len(upper) > 1:
            raise ValueError("give at most one of `above` and `at_least`, and one of `below` and `at_most`")
        if lower and upper and lower[0] >= upper[0]:
            raise ValueError("a result must pass both thresholds, so the lower one must be less than the upper one")
        return self

    def title(self, cdm: Cdm) -> str:
        """What the report calls it, in the units of the `cdm`."""
        if self.lab is None:
            return f"a hospital {self.stay}" if self.stay else f"a record of {self.concept_set}"
        cdm.lab(self.lab)  # it refuses an unknown name
        lab = cdm.labs[self.lab]
        limits = " and ".join(f"{name.replace('_', ' ')} {value:g}" for name, value in self._thresholds.items())
        name = lab.title or self.lab.replace("_", " ")
        return f"{name} {limits} {lab.unit}" if limits else f"a result of {name}"

    def occurrences(self, cdm: Cdm) -> ibis.Table:
        """person_id and time in the `cdm`, and `inferred`, which is 1 for a discharge that no row states."""
        inferred = ibis.literal(0)
        if self.concept_set is not None:
            rows = cdm.records(self.concept_set).select("person_id", time=_.known)
        elif self.lab is not None:
            rows = cdm.lab(self.lab)
            for name, threshold in self._thresholds.items():
                rows = rows.filter(_is_beyond(rows, threshold, *_COMPARISONS[name]))
        else:
            rows = _spells(cdm).mutate(time=_[self.stay]).filter(_.time < NEVER)
            if self.stay == "discharge":
                inferred = (rows.last_stated_end == rows.discharge).ifelse(0, 1)
        rows = rows.select("person_id", time=day_end(_.time), inferred=inferred)
        return rows.group_by("person_id", "time").aggregate(inferred=_.inferred.min())


def _is_beyond(results: ibis.Table, threshold: float, direction: int, inclusive: bool) -> ibis.Column:
    """A bound counts only where it proves its side: ">5.5" is above 5.5, and "<7" says nothing."""
    excess, bound = direction * (results.value - threshold), direction * results.bound
    margin = _ROUNDING * abs(threshold)
    reaches = excess >= -margin
    return (bound >= 0) & (reaches if inclusive else (excess > margin) | (reaches & (bound == 2)))


def _spells(cdm: Cdm) -> ibis.Table:
    """The hospital stays, split at each midnight out of hospital.

    A stay takes in a return on the next day. Nobody knows of that at the end of the day of discharge, so here it is a
    readmission.
    """
    visits = cdm.visits.filter(_.kind == "inpatient").select("person_id", "time", "end", "has_end")
    stays = cdm.stays.select("last_seen", patient=_.person_id, stay=_.admission)
    rows = visits.join(stays, [visits.person_id == stays.patient, visits.time.between(stays.stay, stays.last_seen)])
    rows = with_eras(rows, _.time, day_end(_.end), ("person_id", "stay"))
    return rows.group_by("person_id", "stay", "era").aggregate(
        admission=_.time.min(), discharge=_.end.max(), last_stated_end=_.has_end.ifelse(_.end, -NEVER).max()
    )
