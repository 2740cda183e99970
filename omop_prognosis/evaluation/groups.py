"""Some samples at one horizon: their counts, and the rows that describe estimates on them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from omop_prognosis.contract.labels import Labels
from omop_prognosis.disclosure.counts import is_small
from omop_prognosis.disclosure.thresholds import Cell
from omop_prognosis.evaluation.bootstrap import Resamples, analysed, interval
from omop_prognosis.evaluation.kernels import Estimates
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.metric_names import OF_RISKS

MIN_CENSORING_SURVIVAL = 0.05
Row = dict[str, Any]


def reason_not_estimable(labels: Labels, horizon: float) -> str | None:
    """Why no metric can be computed, if so."""
    case = labels.case(horizon)
    if not len(labels):
        return "no patient was scored"
    if not case.any():
        return "no events by this horizon"
    if not (labels.known(horizon) & ~case).any():
        return "no patient is known to be free of the event at this horizon"
    return (
        "too few patients were followed to this horizon"
        if labels.censoring_survival(horizon) < MIN_CENSORING_SURVIVAL
        else None
    )


@dataclass(frozen=True)
class Group:
    """Some samples at one horizon."""

    rows: np.ndarray
    column: int
    horizon: float
    people: np.ndarray
    labels: Labels
    resamples: Resamples

    def where(self, mask: np.ndarray) -> "Group":
        if mask.all():
            return self
        parts = self.people[mask], self.labels.take(mask), self.resamples.take(mask)
        return Group(self.rows[mask], self.column, self.horizon, *parts)

    def risk(self, scores: Scores) -> np.ndarray:
        return scores.risk[self.rows, self.column]

    def count(self, mask: np.ndarray) -> int:
        """The people among the samples where `mask`."""
        return len(np.unique(self.people[mask])) if self._has_repeats else int(mask.sum())

    @cached_property
    def _has_repeats(self) -> bool:
        return len(np.unique(self.people)) < len(self.people)

    @property
    def analysed(self) -> np.ndarray:
        return analysed(self.labels, self.horizon)

    def counts(self) -> Row:
        events, non_events = self.labels.people_by_outcome(self.horizon, self.people)
        people = {"patients": self.count(self.analysed), "events": events, "non_events": non_events}
        return people | {"samples": int(self.analysed.sum())}

    def by_scored(self, models: Sequence[Scores]) -> Iterator[tuple["Group", list[Scores]]]:
        """Models that scored the same patients share their censoring weights."""
        alike = defaultdict(list)
        for scores in models:
            alike[np.isnan(self.risk(scores)).tobytes()].append(scores)
        for members in alike.values():
            yield self.where(~np.isnan(self.risk(members[0]))), members

    def describe(self, metric: str, estimates: Estimates, is_probability: bool) -> Row:
        value, low, high = interval(estimates[metric]) if metric in estimates else (np.nan,) * 3
        note = ""
        if np.isnan(value):
            only_ranks = not is_probability and metric in OF_RISKS
            why = "the model only ranks at this horizon" if only_ranks else "it is undefined for these predictions"
            if metric not in estimates and not only_ranks:
                why = "no held-out development patient had the event, so there is no threshold"
            note = f"not computed: {reason_not_estimable(self.labels, self.horizon) or why}"
        elif np.isnan(low):
            note = "no interval: it is undefined in many resamples"
        return {"metric": metric, "value": value, "low": low, "high": high, "note": note}

    def cells(self, *flags: np.ndarray, by_outcome: bool = True) -> Row:
        """What `disclosure` judges a table of some flags by: each cell's samples, and whether one has few people."""
        rows = self.labels.known(self.horizon) if by_outcome else self.analysed
        sides = [*flags, self.labels.case(self.horizon)] if by_outcome else flags
        cell = np.ravel_multi_index([side.astype(int) for side in sides], [2] * len(sides))
        masks = [rows & (cell == number) for number in range(2 ** len(sides))]
        return {"cells": tuple(map(self._as_bits, masks)), "small_cell": is_small(*map(self.count, masks))}

    def _as_bits(self, mask: np.ndarray) -> Cell:
        marked = np.zeros(self.rows.max(initial=0) + 1, bool)
        marked[self.rows[mask]] = True
        return Cell(int.from_bytes(np.packbits(marked, bitorder="little").tobytes(), "little"))
