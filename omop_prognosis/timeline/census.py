"""Counts of codes and of lab values. They add up exactly, so batches and engines never change a fitted quantile."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pandas as pd

from omop_prognosis.cdm.schema import Domain
from omop_prognosis.privacy import SMALLEST_COUNT
from omop_prognosis.timeline.arrays import offsets_of, starts_of_runs
from omop_prognosis.timeline.batch import Timeline

_VALUE_BITS = 32


@dataclass(frozen=True)
class Tally:
    """One batch's part of a census."""

    people: int
    names: np.ndarray
    counts: np.ndarray  # by name: patients, patients with a number, and events
    results: np.ndarray  # each distinct result: its place in `names`, packed above the bits of its value
    repeats: np.ndarray

    @classmethod
    def of(cls, timeline: Timeline) -> "Tally":
        events, names = timeline.events, timeline.codes["name"].to_numpy()
        numeric, bits = ~np.isnan(events.value), len(names).bit_length()
        width = np.int32 if len(timeline) << bits < 2**30 else np.int64  # 32 bits sort faster
        pairs: np.ndarray = events.sample.astype(width)
        pairs = np.sort((pairs << bits | events.code) << 1 | numeric)
        pairs = pairs[starts_of_runs(pairs)]
        codes = pairs >> 1 & (1 << bits) - 1
        counted = codes[starts_of_runs(pairs >> 1)], codes[pairs & 1 == 1], events.code
        counts = np.column_stack([np.bincount(codes, minlength=len(names)) for codes in counted])
        results = np.sort((events.code.astype(np.int64) << _VALUE_BITS | events.value.view(np.uint32))[numeric])
        firsts = np.flatnonzero(starts_of_runs(results))
        return cls(len(timeline), names, counts, results[firsts], np.diff(firsts, append=len(results)))

    @classmethod
    def total(cls, parts: list["Tally"]) -> "Tally":
        place, names = pd.factorize(np.concatenate([part.names for part in parts]))
        counts = np.column_stack([np.bincount(place, each) for each in np.vstack([part.counts for part in parts]).T])
        moves = np.split(place, offsets_of(np.array([len(part.names) for part in parts]))[1:-1])
        moved = [
            move[part.results >> _VALUE_BITS] << _VALUE_BITS | part.results.astype(np.uint32)
            for move, part in zip(moves, parts, strict=True)
        ]
        result, results = pd.factorize(np.concatenate(moved), sort=True)
        repeats = np.bincount(result, np.concatenate([part.repeats for part in parts])).astype(np.int64)
        return cls(sum(part.people for part in parts), names, counts.astype(np.int64), results, repeats)

    def __len__(self) -> int:
        return len(self.names) + len(self.results)


@dataclass(frozen=True)
class Census:
    people: int = 0
    patients: Counter[str] = field(default_factory=Counter)  # by code name
    measured: Counter[str] = field(default_factory=Counter)  # patients with a number
    events: Counter[str] = field(default_factory=Counter)
    values: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # and how often each occurs

    @classmethod
    def of(cls, tallies: Iterable[Tally]) -> "Census":
        held: list[Tally] = []
        for tally in tallies:
            held.append(tally)
            if len(held) > 16 and sum(map(len, held[1:])) > len(held[0]):  # so that the sums take linear time
                held = [Tally.total(held)]
        if not held:
            return cls()
        whole = Tally.total(held)
        patients, measured, events = [
            Counter(dict(zip(whole.names[counts > 0], counts[counts > 0].tolist(), strict=True)))
            for counts in whole.counts.T
        ]
        code, values = whole.results >> _VALUE_BITS, whole.results.astype(np.uint32).view(np.float32)
        edges = [*np.flatnonzero(starts_of_runs(code)), len(code)]
        histograms = {whole.names[code[at]]: (values[at:stop], whole.repeats[at:stop]) for at, stop in pairwise(edges)}
        return cls(whole.people, patients, measured, events, histograms)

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
        values, repeats = self.values[name]
        order = np.argsort(values)
        reached = np.cumsum(repeats[order])
        return values[order[np.searchsorted(reached, np.round(shares * reached[-1], 6))]]
