"""The cohort and the outcome that a study file builds from events."""

from datetime import date
from typing import Literal, Self

import ibis
from ibis import _
from pydantic import Field, model_validator

from omop_prognosis import DAY, Cdm, Cohort, Ending, Outcome, Samples, age_in_years, day_end, outside_window
from omop_prognosis_ohdsi.events import Event

_MOST_DAYS = 73050


class EarlierEvent(Event):
    """An event that is known by the end of the index day."""

    days: int | None = Field(None, ge=0, le=_MOST_DAYS)
    """How many days before the index day to search, beside that day itself. By default it is the whole record."""

    @property
    def window(self) -> str:
        """When it must have happened, in words."""
        if self.days is None:
            return "by the index day"
        return f"within {self.days} days up to the index" if self.days else "on the index day"

    def spans(self, cdm: Cdm) -> ibis.Table:
        """person_id, `since` and `through`: the index times in the `cdm` for which each occurrence counts."""
        days = _MOST_DAYS if self.days is None else self.days
        return self.occurrences(cdm).select("person_id", since=_.time, through=_.time + _seconds(days))


def _seconds(days: int) -> ibis.Scalar:
    return ibis.literal(days * DAY, "int64")


def _with_flag(entries: ibis.Table, name: str, spans: ibis.Table) -> ibis.Table:
    """Adds a column that says whether one of the person's `spans` holds the index."""
    held = entries.select("person_id", "index_time").join(spans, "person_id")
    held = held.filter(_.index_time.between(_.since, _.through)).select(who=_.person_id, moment=_.index_time).distinct()
    rows = entries.left_join(held, [entries.person_id == held.who, entries.index_time == held.moment])
    return rows.select(*entries.columns, **{name: _.who.notnull()})


class EventCohort(Event, Cohort):
    """A sample at the end of each day with an event: a record, a lab result, an admission or a discharge."""

    first_only: bool = False
    """Whether only each person's first event is a candidate. If a rule leaves it out, no later one takes its place."""
    washout_days: int = Field(0, ge=0, le=_MOST_DAYS)
    """The days before the index day that must be observed and free of the same event, as for new users of a drug."""
    prior_observation_days: int = Field(0, ge=0, le=_MOST_DAYS)
    """The days of observation that must come before the index."""
    min_age: int | None = Field(None, ge=0)
    """The least age at the index, in completed years."""
    max_age: int | None = Field(None, ge=0)
    """The greatest age at the index."""
    start: date | None = None
    """The first index date to allow."""
    end: date | None = None
    """The last index date to allow."""
    require: tuple[EarlierEvent, ...] = ()
    """Events that must all be known by the index. Each may have `days`, to search only so far back."""
    exclude: tuple[EarlierEvent, ...] = ()
    """Events of which any leaves a sample out, if it is known by the index. Each may have `days`."""

    @model_validator(mode="after")
    def _ranges_are_in_order(self) -> Self:
        if self.min_age is not None and self.max_age is not None and self.min_age > self.max_age:
            raise ValueError("`min_age` must not be above `max_age`")
        if self.start and self.end and self.start > self.end:
            raise ValueError("`start` must not be after `end`")
        return self

    def _entries(self, cdm: Cdm) -> tuple[ibis.Table, str]:
        """A refill is no candidate at all, or `predict --as-of` would take it for the person's latest sample."""
        rows, entry = self.occurrences(cdm), self.title(cdm)
        rows = rows.mutate(previous=_.time.lag().over(group_by="person_id", order_by="time"))
        if self.first_only:
            rows, entry = rows.filter(_.previous.isnull()), f"{entry}, for the first time"
        elif self.washout_days:
            rows = rows.filter(_.previous.isnull() | (_.time - _.previous > _seconds(self.washout_days)))
            entry += f", with none in the {self.washout_days} days before"
        return rows.select("person_id", "inferred", index_time=_.time, cutoff_time=_.time), f"Had {entry}"

    def samples(self, cdm: Cdm) -> Samples:
        entries, entry = self._entries(cdm)
        rows = cdm.keep(entries.join(cdm.persons.select("person_id", "birth"), "person_id"))
        # Each rule's spans, and whether an index inside one is left out.
        searches: dict[str, tuple[ibis.Table, bool]] = {}
        if days := max(self.prior_observation_days, self.washout_days):  # unobserved time is not known to be free
            observed = cdm.periods.select("person_id", since=_.start + _seconds(days), through=day_end(_.end))
            searches[f"under {days} days of prior observation"] = observed, False
        for event in self.require:
            searches[f"did not have {event.title(cdm)} {event.window}"] = event.spans(cdm), False
        for event in self.exclude:
            searches[f"had {event.title(cdm)} {event.window}"] = event.spans(cdm), True
        for number, (spans, _leaves_out) in enumerate(searches.values()):
            rows = _with_flag(rows, f"found_{number}", spans)

        rules = {"a stay with no recorded end": rows.inferred == 1} if self.stay == "discharge" else {}
        rules |= outside_window(rows.index_time, self.start, self.end)
        age = age_in_years(rows.birth, rows.index_time)
        if self.min_age is not None:
            rules[f"under {self.min_age}"] = age < self.min_age
        if self.max_age is not None:
            rules[f"over {self.max_age}"] = age > self.max_age
        for number, (reason, (_spans, leaves_out)) in enumerate(searches.items()):
            rules[reason] = rows[f"found_{number}"] == leaves_out
        return Samples(rows, entry, rules)


class OtherEnding(Event):
    """A further event that ends time at risk."""

    status: Literal["event", "competing", "censored"]
    """Whether it is part of the outcome, competes with it, or censors follow-up."""


class EventOutcome(Event, Outcome):
    """The first day at risk with an event: a record, a lab result, an admission or a discharge."""

    prior: Literal["exclude", "allow"] = "exclude"
    """Whether an outcome by the end of the index day leaves a sample out, or the sample waits for the next one."""
    risk_start_days: int = Field(1, ge=1, le=_MOST_DAYS)
    """The first day after the index day on which an outcome counts. Horizons still count from the index."""
    other_endings: tuple[OtherEnding, ...] = ()
    """Further events that end time at risk, each with a `status` of "event", "competing" or "censored"."""
    death: Literal["event", "competing", "censored"] = "competing"
    """Whether death is part of the outcome, competes with it, or censors follow-up."""

    @property
    def death_is(self) -> Literal["event", "competing", "censored"]:
        return self.death

    @property
    def whole_days(self) -> bool:
        return True

    @model_validator(mode="after")
    def _endings_differ(self) -> Self:
        events = {tuple(getattr(one, key) for key in Event.model_fields) for one in (self, *self.other_endings)}
        if len(events) <= len(self.other_endings):
            raise ValueError("`other_endings` repeats an event; name each once")
        return self

    def endings(self, cdm: Cdm, samples: ibis.Table) -> dict[str, Ending]:
        found, index_day = {}, day_end(_.index_time)
        at_risk = _.time >= index_day + _seconds(self.risk_start_days)
        for event in (self, *self.other_endings):
            status = event.status if isinstance(event, OtherEnding) else "event"
            rows = event.occurrences(cdm).join(samples, "person_id")
            if status != "event":
                rows = rows.filter(_.time >= index_day)
            else:
                rows = rows.filter(at_risk | (_.time <= index_day) if self.prior == "exclude" else at_risk)
            found[event.title(cdm)] = Ending(rows.select("sample", "time"), status)
        return found
