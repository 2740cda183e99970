"""A feature set of predictors that an author names beforehand, such as age, sex, eGFR and uACR."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import Field, field_validator, model_validator

from omop_prognosis import DAY, FEMALE, MALE, Code, Domain, FeatureSet, Histogram, Options, Timeline, Timelines, Window
from omop_prognosis_clinical.egfr import EGFR_LABS, EgfrSource
from omop_prognosis_clinical.results import Statistic, egfr_results, lab_results, over_days

_KEYS = {  # that each kind of predictor takes
    "age": {"name", "log", "per"},
    "sex": {"name"},
    "a lab": {"name", "statistic", "log", "per", "days"},
    "a concept set": {"concept_set", "days"},
}


class Predictor(Options):
    """One predictor. A name alone stands for a table with only `name`."""

    name: str | None = None
    """A lab of the catalogue, or "age" or "sex" in its place."""
    concept_set: str | None = None
    """In place of `name`: whether there is a record of this set. A diagnosis may be older than the look-back."""
    statistic: Statistic = "last"
    """Which of a lab's daily medians to take."""
    log: bool = False
    """Whether to take the natural logarithm."""
    per: float = Field(1, gt=0)
    """What to divide by, after any logarithm, so that a coefficient is for ten years, say."""
    days: float | None = Field(None, gt=0, le=50_000)
    """If set, only the records of this many days before the cutoff count."""

    @model_validator(mode="after")
    def _keys_suit_its_kind(self) -> Self:
        if (self.name is None) == (self.concept_set is None):
            raise ValueError("give a predictor either `name` or `concept_set`")
        if not re.fullmatch(r"[A-Za-z][\w-]*", name := self.name or self.concept_set or ""):
            raise ValueError(f"'{name}' is not a name; give a logarithm as {{ name = \"uacr\", log = true }}")
        kind = "a concept set" if self.concept_set else "a lab" if self.lab else str(self.name)
        if unread := set(self.model_dump(exclude_defaults=True)) - _KEYS[kind]:
            raise ValueError(f"`{min(unread)}` does not apply to {kind}")
        if self.concept_set in ("age", "male"):
            raise ValueError(f"give the concept set '{self.concept_set}' another name")
        return self

    @property
    def lab(self) -> str | None:
        """The lab, if it is one."""
        return None if self.name in ("age", "sex") else self.name

    @property
    def column(self) -> str:
        """Its name in the table, such as "LAB:uacr log of last"."""
        first = Code(Domain.LAB, lab=self.lab).name if self.lab else "male" if self.name == "sex" else self.name
        label = f"{'log of ' * self.log}{self.statistic}" if self.lab else "log" * self.log
        within, per = self.days and f"in {self.days:g} days", self.per != 1 and f"per {self.per:g}"
        return " ".join(part for part in (first or self.concept_set, label, within, per) if part)


class NamedPredictors(FeatureSet):
    """A short list of predictors: age, sex, labs, and whether a concept set is on record.

    Examples:
        >>> chosen = NamedPredictors(predictors=["age", "sex", "egfr", {"name": "uacr", "log": True}])
        >>> [predictor.column for predictor in chosen.predictors]
        ['age', 'male', 'LAB:egfr last', 'LAB:uacr log of last']
    """

    predictors: tuple[Predictor, ...] = Field(min_length=1)
    """Each is "age", "sex", a lab, or a table of `name` or `concept_set` with `statistic`, `log`, `per` or `days`."""
    egfr: EgfrSource = "either"
    """Which eGFR to read: reported, recomputed from creatinine, or reported with that as the fallback."""

    @field_validator("predictors", mode="before")
    @classmethod
    def _from_names(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            raise ValueError('give a list, such as ["age", "sex", "egfr"]')
        return [{"name": one} if isinstance(one, str) else one for one in given]

    @model_validator(mode="after")
    def _once_each(self) -> Self:
        columns = pd.Index([one.column for one in self.predictors])
        if columns.has_duplicates:
            raise ValueError(f"the predictor '{columns[columns.duplicated()][0]}' is listed twice")
        return self

    def _labs_of(self, predictor: Predictor) -> Sequence[str]:
        return EGFR_LABS[self.egfr] if predictor.lab == "egfr" else [predictor.lab] if predictor.lab else []

    @property
    def labs(self) -> list[str]:
        return list(dict.fromkeys(lab for one in self.predictors for lab in self._labs_of(one)))

    @property
    def window(self) -> Window:
        sets = tuple(one.concept_set for one in self.predictors if one.concept_set)
        # Every lab has a set of its name. Asking for those makes a misspelt lab an error, in `check` too.
        return Window(lifetime=(Domain.CONDITION,) if sets else (), concept_sets=(*sets, *self.labs))

    def fit(self, timelines: Timelines) -> dict[str, Any]:
        latest = timelines.take(~timelines.samples["person_id"].duplicated(keep="last").to_numpy())
        table, members = pd.concat(latest.map(self._recorded, self.window)), next(latest.map(_sets, self.window))
        common = [code for code in map(Code.from_name, timelines.census.common()) if code]
        sources = {
            one.column: [Code(Domain.LAB, lab=lab).name for lab in self._labs_of(one)]
            + [code.name for code in common if code.concept in members.get(one.concept_set or "", ())]
            for one in self.predictors
        }
        floors = {one.column: _floor(table[one.column].to_numpy()) for one in self.predictors if one.log}
        return {"sources": sources, "floors": floors}

    def sources(self, state: Mapping[str, Any]) -> Mapping[str, Sequence[str]]:
        return state["sources"]

    def transform(self, state: Mapping[str, Any], timeline: Timeline) -> pd.DataFrame:
        table = self._recorded(timeline)
        for one in self.predictors:
            values = table[one.column]
            if one.log:
                values = np.log(values.mask(values <= 0, state["floors"][one.column] or np.nan))
            table[one.column] = values / one.per
        return table.astype(np.float32)

    def _recorded(self, timeline: Timeline) -> pd.DataFrame:
        """Each predictor, before any logarithm or division."""
        return pd.DataFrame({one.column: self._values(one, timeline) for one in self.predictors}, dtype=float)

    def _values(self, predictor: Predictor, timeline: Timeline) -> np.ndarray:
        since = timeline.samples["cutoff_time"].to_numpy() - (predictor.days or np.inf) * DAY
        if predictor.concept_set:
            found = timeline.events.take(timeline.in_set(predictor.concept_set))
            return np.bincount(found.sample[found.time > since[found.sample]], minlength=len(timeline)) > 0
        if predictor.lab is None:
            is_male = timeline.samples["gender"].map({MALE: 1, FEMALE: 0}).to_numpy(float)
            return timeline.age() if predictor.name == "age" else is_male
        if predictor.lab == "egfr":
            rows = egfr_results(timeline, self.egfr, bounds=True)
        else:
            rows = lab_results(timeline, predictor.lab, bounds=True)
        return over_days(timeline, rows[rows["time"] > since[rows["sample"]]], predictor.statistic)


def _sets(timeline: Timeline) -> dict[str, set[int]]:
    return {name: set(members) for name, members in timeline.concept_sets.items()}


def _floor(values: np.ndarray) -> float | None:
    """What a zero counts as under a logarithm: the lowest positive value that may be shared. A zero is not missing."""
    histogram = Histogram.from_values(values[values > 0])
    lowest = histogram.edges(np.array([histogram.outer_share()])) if histogram.people else []
    return lowest[0] if lowest else None
