"""The sorted records of a range of patients, and the one place where they are cut at a cutoff."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pandas as pd

from omop_prognosis.cdm.measurements import UNKNOWN_SCALE
from omop_prognosis.cdm.schema import Domain
from omop_prognosis.clock import DAY, NEVER
from omop_prognosis.labs import LABS
from omop_prognosis.timeline.arrays import offsets_of, ranges, sort_order, starts_of_runs
from omop_prognosis.timeline.batch import SAMPLE_COLUMNS, Events, Timeline, Visits, Window

BLOCK_ROWS = 250_000  # small enough for the processor's cache, and to pack a sort key with its row number
OPEN = 2**31 - 1  # the delay of a visit that has not ended
NO_VISIT = -(2**63) + 1
_PERSON_SHIFT = 40  # bits enough for any time
_LAB_NAMES = list(LABS)
_DOMAIN_NAMES = [domain.name for domain in Domain]
Arrays = dict[str, np.ndarray]


def sort_rows(rows: Arrays) -> Arrays:
    """From the engine's rows, in any order, to a block's arrays."""
    kind, kinds = pd.factorize(rows["concept"] * len(Domain) + rows["domain"])
    unit, units = pd.factorize(rows["unit"])
    code, pairs = pd.factorize(kind * len(units) + unit)
    concepts, domains = np.divmod(kinds[pairs // max(len(units), 1)], len(Domain))
    units = units[pairs % max(len(units), 1)]
    by_code = np.lexsort([units, concepts, domains])
    code = np.argsort(by_code).astype(np.int32)[code]

    person, time = rows["person"], rows["time"]
    order = sort_order([person, time, code], [rows["value"], rows["bound"], rows["visit_id"], rows["delay"]])
    block = {name: rows[name][order] for name in ("person", "time", "delay", "value", "bound")}
    visit_ids = rows["visit_id"][order]
    is_visit = rows["domain"][order] == Domain.VISIT
    return block | {
        "code": code[order],
        "visit": _visit_rows(block["person"], visit_ids, is_visit),
        "concepts": concepts[by_code],
        "domains": domains[by_code].astype(np.int8),
        "units": units[by_code],
    }


def _visit_rows(person: np.ndarray, visit_id: np.ndarray, is_visit: np.ndarray) -> np.ndarray:
    """For each record, the row of its own person's visit, or -1."""
    number, ids = pd.factorize(visit_id)
    key = person.astype(np.int64) * len(ids) + number
    rows = np.flatnonzero(is_visit & (visit_id != NO_VISIT))
    index = pd.Index(key[rows])
    once = ~index.duplicated()
    return np.append(rows[once], -1).astype(np.int32)[index[once].get_indexer(key)]


@lru_cache(1 << 17)
def _code_name(domain: int, concept: int, unit: int) -> str:
    name = f"{_DOMAIN_NAMES[domain]}:{_LAB_NAMES[-concept - 1] if concept < 0 and domain == Domain.LAB else concept}"
    return f"{name}/{'no-unit' if unit == UNKNOWN_SCALE else unit}" if unit else name


@dataclass(frozen=True)
class Cutter:
    lookback: float | None
    window: Window
    concept_sets: Mapping[str, list[int]]

    def timelines(self, block: Arrays, samples: pd.DataFrame) -> Iterator[Timeline]:
        """Batches of `samples`, whose column `person` numbers them as the block does."""
        parts = (block[name].tolist() for name in ("domains", "concepts", "units"))
        names = [_code_name(*code) for code in zip(*parts, strict=True)]
        codes = pd.DataFrame(
            {"name": pd.Series(names, dtype=object), "domain": block["domains"], "concept": block["concepts"]}
        )
        person = samples["person"].to_numpy(np.int64)
        key = (block["person"].astype(np.int64) << _PERSON_SHIFT) + block["time"]
        first = np.searchsorted(block["person"], person.astype(block["person"].dtype))
        lengths = np.searchsorted(key, (person << _PERSON_SHIFT) + samples["cutoff_time"].to_numpy(), "right") - first
        batch = offsets_of(lengths + 1)[:-1] // (4 * BLOCK_ROWS)
        edges = [*np.flatnonzero(starts_of_runs(batch)), len(samples)]
        for start, stop in pairwise(edges):
            yield self._cut(block, codes, samples.iloc[start:stop], first[start:stop], lengths[start:stop])

    def _cut(
        self, block: Arrays, codes: pd.DataFrame, samples: pd.DataFrame, first: np.ndarray, lengths: np.ndarray
    ) -> Timeline:
        rows = ranges(first, lengths)
        sample = np.repeat(np.arange(len(samples), dtype=np.int32), lengths)
        cutoff = np.repeat(samples["cutoff_time"].to_numpy(), lengths)
        time, code, delay = block["time"][rows], block["code"][rows], block["delay"][rows]
        known = np.where(delay == OPEN, NEVER, time + delay)
        is_visit = (block["domains"] == Domain.VISIT)[code]
        is_event = ~is_visit & (known <= cutoff)
        if self.lookback is not None:
            opening = cutoff - round(self.lookback * DAY)
            always = np.isin(block["domains"], self.window.lifetime)[code]
            is_event &= always | (time > opening)
            is_visit &= always | (known > opening)
        if "hidden" in samples:
            position = {name: number for number, name in enumerate(codes["name"])}
            hidden = [
                row * len(codes) + position[name]
                for row, names in enumerate(samples["hidden"])
                for name in names
                if name in position
            ]
            is_event &= ~np.isin(sample.astype(np.int64) * len(codes) + code, hidden)

        at = np.flatnonzero(is_visit)
        end = np.where(known[at] <= cutoff[at], known[at], NEVER)
        visits = Visits(sample[at], time[at], end, block["units"][code[at]], block["concepts"][code[at]])
        visit_number = np.full(len(rows) + 1, -1, np.int32)
        visit_number[at] = np.arange(len(at))

        at = np.flatnonzero(is_event)
        source, sample = rows[at], sample[at]
        linked = block["visit"][source]
        in_reach = (linked >= 0) & (linked < (first + lengths)[sample])
        visit = visit_number[np.where(in_reach, at + (linked - source), -1)]
        events = Events(sample, time[at], code[at], block["value"][source], block["bound"][source], visit)
        return Timeline(samples[SAMPLE_COLUMNS].reset_index(drop=True), events, visits, codes, self.concept_sets)
