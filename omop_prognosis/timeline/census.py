"""Counts of codes and of lab values. They add up exactly, so batches and engines never change a fitted quantile."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from omop_prognosis.cdm.schema import Domain
from omop_prognosis.privacy import SMALLEST_COUNT
from omop_prognosis.timeline.arrays import starts_of_runs
from omop_prognosis.timeline.batch import Timeline

Histogram = tuple[np.ndarray, np.ndarray]  # values, and how often each occurs


@dataclass
class Census:
    people: int = 0
    patients: Counter[str] = field(default_factory=Counter)  # by code name
    measured: Counter[str] = field(default_factory=Counter)  # patients with a number
    events: Counter[str] = field(default_factory=Counter)
    values: dict[str, list[Histogram]] = field(default_factory=dict)

    @classmethod
    def of(cls, timeline: Timeline) -> "Census":
        events, names = timeline.events, timeline.codes["name"].to_numpy()
        numeric = ~np.isnan(events.value)

        def counted(codes: np.ndarray) -> Counter[str]:
            counts = np.bincount(codes, minlength=len(names))
            return Counter(dict(zip(names[counts > 0], counts[counts > 0].tolist(), strict=True)))

        pairs = np.sort((events.sample.astype(np.int64) * len(names) + events.code) * 2 + numeric)
        pairs = pairs[starts_of_runs(pairs)]
        with_any, with_number = pairs[starts_of_runs(pairs >> 1)] >> 1, pairs[pairs & 1 == 1] >> 1
        keys = np.sort(events.code[numeric].astype(np.int64) << 32 | events.value[numeric].view(np.uint32))
        firsts = np.flatnonzero(starts_of_runs(keys))
        counts, keys = np.diff(firsts, append=len(keys)), keys[firsts]
        edges = np.flatnonzero(starts_of_runs(keys >> 32))
        values = np.split(keys.astype(np.uint32).view(np.float32), edges[1:])
        histograms = zip(names[keys[edges] >> 32], values, np.split(counts, edges[1:]), strict=False)
        return cls(
            len(timeline),
            counted(with_any % max(len(names), 1)),
            counted(with_number % max(len(names), 1)),
            counted(events.code),
            {name: [(values, counts)] for name, values, counts in histograms},
        )

    @classmethod
    def total(cls, parts: Iterable["Census"]) -> "Census":
        whole = cls()
        for part in parts:
            whole.people += part.people
            whole.patients.update(part.patients)
            whole.measured.update(part.measured)
            whole.events.update(part.events)
            for name, histograms in part.values.items():
                held = whole.values.setdefault(name, [])
                held += histograms
                if len(held) > 16 and sum(len(values) for values, _ in held[1:]) > len(held[0][0]):
                    held[:] = [_merged(held)]
        return whole

    def common(self, share: float = 0.0, most: int | None = None, domains: Iterable[Domain] = Domain) -> list[str]:
        """The codes of at least `share` of the people, commonest first.

        A rarer one than ten people's could identify them.
        """
        least = max(SMALLEST_COUNT, share * self.people)
        prefixes = tuple(f"{domain.name}:" for domain in domains)
        names = [name for name, patients in self.patients.items() if patients >= least and name.startswith(prefixes)]
        return sorted(names, key=lambda name: (-self.patients[name], name))[:most]

    def is_numeric(self, name: str) -> bool:
        return self.measured[name] >= SMALLEST_COUNT

    def quantiles(self, name: str, shares: np.ndarray) -> np.ndarray:
        """The least values with these shares of a lab's results at or below them."""
        values, counts = _merged(self.values[name])
        reached = np.cumsum(counts)
        return values[np.searchsorted(reached, np.round(shares * reached[-1], 6))]


def _merged(histograms: list[Histogram]) -> Histogram:
    values, position = np.unique(np.concatenate([values for values, _ in histograms]), return_inverse=True)
    return values, np.bincount(position, np.concatenate([counts for _, counts in histograms])).astype(np.int64)
