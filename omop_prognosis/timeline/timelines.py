"""The core's `Timelines`, over a store of records."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from omop_prognosis.arrays import starts_of_runs
from omop_prognosis.cdm.view import CdmView
from omop_prognosis.clock import NEVER, known_at
from omop_prognosis.contract.census import Census
from omop_prognosis.contract.timeline import SAMPLE_COLUMNS, Timeline, Window
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.timeline.block import Block
from omop_prognosis.timeline.census import BatchCounts, census_of
from omop_prognosis.timeline.derived import derived_census_of, derived_counts
from omop_prognosis.timeline.store import Store
from omop_prognosis.timeline.truncation import Truncation

Result = TypeVar("Result")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that it loses no bit


@dataclass(frozen=True, eq=False, repr=False)
class StoredTimelines(Timelines):
    """Its base class documents what plugins may use."""

    _store: Store
    samples: pd.DataFrame
    lookback: float | None

    @classmethod
    def from_store(cls, store: Store, samples: pd.DataFrame, lookback: float | None) -> Self:
        """The timelines of `samples`, whose index holds their ids."""
        return cls(store, _in_order(samples.assign(sample_id=samples.index)), lookback)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, samples=self.samples.iloc[rows].reset_index(drop=True))

    def within(self, lookback: float | None) -> Self:
        return replace(self, lookback=lookback)

    def earlier(self, rows: np.ndarray, cutoffs: np.ndarray, lead: np.ndarray | int = 0) -> Self:
        samples = self.samples.iloc[rows]
        moved = np.minimum(cutoffs, samples["cutoff_time"].to_numpy())
        return replace(self, samples=_in_order(samples.assign(index_time=moved - lead, cutoff_time=moved)))

    def at_last_record(self) -> Self:
        """Each cutoff moved back to the last record, which is the time that ages and recencies count from."""
        return self.earlier(np.arange(len(self)), np.concatenate([np.zeros(0, np.int64), *self.map(_last_times)]))

    def without(self, codes: Sequence[Sequence[str]], typical: Mapping[str, float] | None = None) -> Self:
        typical = typical or {}
        hidden = [{name: typical.get(name, np.nan) for name in names} for names in codes]
        return replace(self, samples=self.samples.assign(hidden=pd.Series(hidden, dtype=object)))

    def map(self, function: Callable[[Timeline], Result], window: Window = Window()) -> Iterator[Result]:
        store = self._store
        sets = {name: store.cdm.concepts.ids(name) for name in window.concept_sets}
        truncation = Truncation(self.lookback, window, sets, store.ancestors if window.ancestors else None)
        person = np.searchsorted(store.person_ids, self.samples["person_id"].to_numpy())
        by_block = self.samples.assign(person=person).groupby(store.block_of[person])
        job = partial(_apply, function, truncation)
        for results in store.map(job, {int(block): samples for block, samples in by_block}):
            yield from results

    @cached_property
    def census(self) -> Census:
        return census_of(self._latest().map(BatchCounts.from_timeline))

    @cached_property
    def derived_census(self) -> Census:
        latest = self._latest()
        return derived_census_of(latest.map(derived_counts, Window(ancestors=True)), len(latest))

    def _latest(self) -> Self:
        return self.take(~self.samples["person_id"].duplicated(keep="last").to_numpy())

    @property
    def cdm(self) -> CdmView:
        """Where the records came from."""
        return self._store.cdm

    @property
    def ancestors(self) -> Mapping[int, tuple[int, ...]]:
        """Of every concept that the CDM's records have."""
        return self._store.ancestors

    def fingerprint(self) -> str:
        """Changes whenever any record that a model could see does, but not with who else was read into the store."""
        return f"{sum(self.within(None).map(_digest)) % 2**64:016x}"


def _in_order(samples: pd.DataFrame) -> pd.DataFrame:
    return samples[SAMPLE_COLUMNS].sort_values(["person_id", "cutoff_time"], kind="stable").reset_index(drop=True)


def _apply(function: Callable[[Timeline], Any], truncation: Truncation, block: Block, samples: pd.DataFrame) -> list:
    return [function(timeline) for timeline in truncation.timelines(block, samples)]


def _last_times(timeline: Timeline) -> np.ndarray:
    last, events, visits = timeline.samples["birth"].to_numpy(copy=True), timeline.events, timeline.visits
    candidates = events.take(np.flatnonzero(np.roll(starts_of_runs(events.sample), -1) | (events.delay != 0)))
    np.maximum.at(last, candidates.sample, candidates.known)
    np.maximum.at(last, visits.sample, np.where(visits.end < NEVER, visits.end, known_at(visits.start, np.where)))
    return last


def _digest(timeline: Timeline) -> int:
    """A sum of hashes of rows, which is the same however the samples are divided into batches."""
    samples, events, visits = timeline.samples, timeline.events, timeline.visits
    owners = pd.util.hash_pandas_object(samples, index=False).to_numpy()
    stays = _row_hashes(owners[visits.sample], visits.start, visits.end, visits.kind, visits.concept)
    records = _row_hashes(
        owners[events.sample],
        pd.util.hash_array(timeline.codes["name"].to_numpy(object))[events.code],
        np.append(stays, np.uint64(0))[events.visit],
        events.value.astype(np.float32, copy=False).view(np.uint32),
        *(events.time, events.delay, events.bound, events.value_concept),
    )
    return sum(int(hashes.sum()) for hashes in (owners, stays, records))


def _row_hashes(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    for column in others:
        first = first * _MULTIPLIER + column.astype(np.uint64)
    return pd.util.hash_array(first)
