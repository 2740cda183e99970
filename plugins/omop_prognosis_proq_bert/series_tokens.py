"""One position for each code's series of events, however long: the code, its last quantile, and numbers that sum it up.

Dense vitals and long histories then cost no more positions than sparse ones, and the tails of a lab keep their detail.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from scipy.special import ndtr, ndtri

from omop_prognosis import DAY, STATISTICS, VISIT_KINDS, Census, DerivedCodes, Domain, Timeline, Timelines, Tokenizer
from omop_prognosis.arrays import offsets_of, sort_order, starts_of_runs
from omop_prognosis.training import Encoded
from omop_prognosis_proq_bert.channels import CHANNELS, series_channels
from omop_prognosis_proq_bert.vocabulary import GENDERS, QUANTILES, QuantileTokenizer, decile_edges

_VISITS = [f"[{kind.upper()}]" for kind in VISIT_KINDS]
_EVENT_DOMAINS = [domain for domain in Domain if domain is not Domain.VISIT]
_PREFIX = 3  # [CLS], gender and age
_CHANNELS_UP_TO_FORMAT_2 = 11
_ENOUGH_PATIENTS, _ENOUGH_SHARE = 100, 0.02


def _scale(census: Census, name: str) -> list[list[float]]:
    """Knots from a lab's values to normal scores, reaching as far into each tail as the minimum cell count allows."""
    reach = -ndtri(min(census.histograms[name].outer_share(0.5), 0.5))
    shares = ndtr(np.linspace(-reach, reach, 33))
    found = census.histograms[name].shareable_quantiles(shares)
    shares, (values, knot) = shares[~np.isnan(found)], np.unique(found[~np.isnan(found)], return_inverse=True)
    # A value that many results share takes the score of their middle.
    scores = ndtri(np.bincount(knot, shares) / np.bincount(knot)).round(2)
    return [values.tolist(), scores.tolist()] if len(values) else []


class ProqSeriesTokenizer(QuantileTokenizer):
    """The fitted form of `ProqSeries`."""

    @property
    def channels(self) -> int:
        """How many of `CHANNELS` each position has."""
        return self.state.get("channels", _CHANNELS_UP_TO_FORMAT_2)

    def normal_scores(self, code: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Each `value` on the scale of the id in `code`, or NaN if it has none."""
        scores = np.full(len(value), np.nan)
        numeric = np.flatnonzero(~np.isnan(value))
        numeric = numeric[sort_order([code[numeric]])]
        for rows in np.split(numeric, np.flatnonzero(starts_of_runs(code[numeric]))[1:]):
            if len(rows) and (knots := self.state["scales"].get(self.tokens[code[rows[0]]])):
                scores[rows] = np.interp(value[rows], *knots)
        return scores

    def _records(self, timeline: Timeline) -> list[np.ndarray]:
        """Sample, id, time, value and bound, in order of the first three. Derived codes and visits have no value."""
        events, visits = timeline.events, timeline.visits
        code = timeline.lookup(self.code_ids, self.ids["[UNK]"])
        wanted = np.flatnonzero((timeline.domains() != Domain.LAB) | self.state["labs"])
        parts = [[column[wanted] for column in (events.sample, code, events.time, events.value, events.bound)]]

        def add(sample: np.ndarray, ids: np.ndarray, time: np.ndarray) -> None:
            parts.append([sample, ids, time, np.full(len(ids), np.nan, np.float32), np.zeros(len(ids), np.int8)])

        if names := self.state.get("derived"):
            rows, which = DerivedCodes.from_timeline(timeline).events(names)
            add(events.sample[rows], self.ids_of(names)[which], events.time[rows])
        if _VISITS[0] in self.ids:
            add(visits.sample, self.ids_of(_VISITS)[visits.kind], visits.start)
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = sort_order(columns[:2])
        return [column[order] for column in columns]

    def encode_timeline(self, timeline: Timeline) -> Encoded:
        sample, code, time, value, bound = self._records(timeline)
        is_first = starts_of_runs(sample, code)
        first = np.flatnonzero(is_first)
        last = first + np.diff(first, append=len(code)) - 1
        days = (timeline.samples["cutoff_time"].to_numpy()[sample] - time) / DAY
        # Time runs in units of the training patients' usual span of records, be that hours or years.
        ago, scores = days / self.state["span"], self.normal_scores(code, value)
        channels = series_channels(np.cumsum(is_first) - 1, first, last, scores, ago, bound == 0)

        sample = sample[first]
        offsets = offsets_of(np.bincount(sample, minlength=len(timeline)) + _PREFIX)
        at, starts = np.arange(len(first)) + _PREFIX * (sample + 1), offsets[:-1]
        ids, quantiles = np.zeros((2, offsets[-1]), np.int32)
        values = np.zeros((offsets[-1], self.channels), np.float32)
        ids[starts], ids[starts + 1], ids[starts + 2] = self.ids["[CLS]"], self.gender_ids(timeline), self.ids["[AGE]"]
        values[starts + 2, : STATISTICS.index("spread")] = (timeline.age()[:, None].clip(0, 110) - 60) / 15
        ids[at], quantiles[at] = code[last], self.quantile_ids(code[last], value[last])
        values[at] = channels[:, : self.channels]
        times = np.zeros((offsets[-1], 2), np.float32)
        times[at] = -np.column_stack([days[first], days[last]])
        return Encoded(offsets, {"input_ids": ids, "quantile_ids": quantiles, "values": values, "times": times})


def _spans(timeline: Timeline) -> np.ndarray:
    events = timeline.events
    return timeline.days_before_cutoff(events.take(starts_of_runs(events.sample)))


class ProqSeries(Tokenizer):
    """One position for each code's series of events: the code, its last quantile, and numbers that sum it up."""

    least_share: float | None = Field(None, ge=0, le=1)
    """The share of patients that must have a code, lest it be memorised. By default 100 patients or 2% will do."""
    max_codes: int = Field(500, ge=1, le=5000)
    """The most codes in the vocabulary."""
    max_derived: int = Field(200, ge=0, le=5000)
    """The most derived codes beside those: coded results, answers, and concepts with their descendants."""
    as_in_format_2: ClassVar[Mapping[str, Any]] = {"max_derived": 0}
    labs: bool = True
    """Whether measurements are read."""

    def fit(self, timelines: Timelines) -> ProqSeriesTokenizer:
        census = timelines.census
        domains = [domain for domain in _EVENT_DOMAINS if self.labs or domain is not Domain.LAB]
        enough = min(_ENOUGH_SHARE, _ENOUGH_PATIENTS / max(census.people, 1))
        share = enough if self.least_share is None else self.least_share
        codes = census.common(share, self.max_codes, domains)
        derived = timelines.derived_census.common(share, self.max_derived, domains)
        spans = np.concatenate([[1 / 24], *timelines.map(_spans)])
        state: dict[str, Any] = {
            "tokens": [*GENDERS, "[AGE]", *QUANTILES, *_VISITS, *codes, *derived],
            "channels": len(CHANNELS),
            "derived": derived,
            "edges": decile_edges(census, codes),
            "scales": {name: _scale(census, name) for name in codes if census.is_numeric(name)},
            "span": float(f"{max(np.quantile(spans, 0.75), 1 / 24):.2g}"),
            "labs": self.labs,
        }
        return ProqSeriesTokenizer(state=state)

    def load(self, folder: Path) -> ProqSeriesTokenizer:
        return ProqSeriesTokenizer.from_pretrained(folder)
