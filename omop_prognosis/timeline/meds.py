"""Timelines as MEDS tables. MEDS has one time for a record, so that is the time when it became known."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from omop_prognosis.cdm.view import CdmView
from omop_prognosis.clock import NEVER, known_at
from omop_prognosis.contract.codes import Code, Domain
from omop_prognosis.contract.timeline import Timeline

MEDS_VERSION = "0.4.1"
EXTENSION_COLUMNS = ["stated_time", "bound", "value_concept_id"]
_STATIC = -NEVER  # in place of a time, so that it sorts first
_SAMPLE_SHIFT = 40  # bits enough for any time
_CODES = pa.schema(
    {
        "code": pa.string(),
        "description": pa.string(),
        "parent_codes": pa.list_(pa.string()),
        "concept_id": pa.int64(),
        "unit": pa.string(),
    }
)


class MedsCode(NamedTuple):
    """A MEDS code, and the record that it is made from. Its description begins with `title`."""

    name: str
    code: Code | None = None
    concept: int = 0
    title: str = ""


@dataclass(frozen=True)
class Shard:
    """The `rows` of some whole `subjects`, the `codes` in them, and how many are events of each `Domain`."""

    rows: pa.Table
    subjects: np.ndarray
    codes: list[MedsCode]
    events: np.ndarray


class _Rows(NamedTuple):
    sample: np.ndarray
    known: np.ndarray
    stated: np.ndarray
    code: np.ndarray  # a position in `codes`
    codes: list[MedsCode]


def to_shard(deaths: pd.Series, timeline: Timeline) -> Shard:
    """Of a timeline with one sample for each person. `deaths` has the time of each, by person_id."""
    events, subjects = timeline.events, timeline.samples["person_id"].to_numpy()
    # Among records of one moment, this is the order.
    before = [*_demographics(timeline), _visit_starts(timeline)]
    parts = [*before, _events(timeline), _visit_ends(timeline), _deaths(timeline, deaths)]
    sample, known = np.concatenate([part.sample for part in parts]), np.concatenate([part.known for part in parts])
    order = np.argsort((sample.astype(np.int64) << _SAMPLE_SHIFT) + known, kind="stable")
    codes: list[MedsCode] = []
    numbers = []
    for part in parts:
        numbers.append(part.code.astype(np.int32) + len(codes))
        codes += part.codes
    first = sum(len(part.sample) for part in before)

    def of_events(column: np.ndarray, blank: float) -> np.ndarray:
        whole = np.full(len(order), blank, column.dtype)
        whole[first : first + len(column)] = column
        return whole.take(order)

    def times(seconds: np.ndarray) -> pa.Array:
        seconds = seconds.take(order)
        return pa.array(seconds * 1_000_000, pa.timestamp("us"), mask=seconds == _STATIC)

    value, answer = of_events(events.value, np.nan), of_events(events.value_concept, 0)
    rows = {
        "subject_id": subjects.take(sample.take(order)),
        "time": times(known),
        "code": pa.DictionaryArray.from_arrays(np.concatenate(numbers).take(order), [code.name for code in codes]),
        "numeric_value": pa.array(value, mask=np.isnan(value)),
        "stated_time": times(np.concatenate([part.stated for part in parts])),
        "bound": of_events(events.bound, 0),
        "value_concept_id": pa.array(answer, mask=answer == 0),
    }
    return Shard(pa.table(rows), subjects, codes, np.bincount(timeline.domains(), minlength=len(Domain)))


def _coded(
    sample: np.ndarray, known: np.ndarray, stated: np.ndarray, keys: np.ndarray, code_of: Callable[[int], MedsCode]
) -> _Rows:
    number, distinct = pd.factorize(keys)
    return _Rows(sample, known, stated, number, list(map(code_of, distinct.tolist())))


def _demographics(timeline: Timeline) -> Iterable[_Rows]:
    def static(fact: str) -> _Rows:
        concepts = timeline.samples[fact].to_numpy()
        stated = np.flatnonzero(concepts)
        never, title = np.full(len(stated), _STATIC), f"{fact.title()}: "
        return _coded(
            stated, never, never, concepts[stated], lambda one: MedsCode(f"{fact.upper()}:{one}", None, one, title)
        )

    yield from map(static, ("gender", "race", "ethnicity"))
    birth = timeline.samples["birth"].to_numpy()
    yield _lone_code(np.arange(len(birth)), birth, MedsCode("MEDS_BIRTH", title="Birth"))


def _lone_code(sample: np.ndarray, time: np.ndarray, code: MedsCode) -> _Rows:
    return _coded(sample, time, time, np.zeros(len(time), np.int8), lambda _: code)


def _deaths(timeline: Timeline, deaths: pd.Series) -> _Rows:
    time = deaths.reindex(timeline.samples["person_id"], fill_value=NEVER).to_numpy(np.int64)
    dead = np.flatnonzero(time <= timeline.samples["cutoff_time"].to_numpy())
    return _lone_code(dead, time[dead], MedsCode("MEDS_DEATH", title="Death"))


def _visit_starts(timeline: Timeline) -> _Rows:
    visits = timeline.visits
    known = known_at(visits.start, np.where)
    return _coded(visits.sample, known, visits.start, visits.concept, lambda one: MedsCode(f"VISIT:{one}", None, one))


def _visit_ends(timeline: Timeline) -> _Rows:
    """As rows of their own, since a length of stay on the row of its start would tell the future."""
    ended = timeline.visits.take(timeline.visits.end < NEVER)
    return _coded(
        ended.sample,
        ended.end,
        ended.end,
        ended.concept,
        lambda one: MedsCode(f"VISIT_END:{one}", None, one, "End of "),
    )


def _events(timeline: Timeline) -> _Rows:
    """An answer without a number is part of the code, or a tool would take "on dialysis: no" for dialysis."""
    events, fields = timeline.events, timeline.codes[["domain", "concept", "lab", "unit"]].to_numpy(object)
    answered = np.flatnonzero((events.value_concept > 0) & np.isnan(events.value))
    answer, answers = pd.factorize(events.value_concept[answered])
    keys = events.code.astype(np.int64)
    keys[answered] += (answer + 1) * len(fields)

    def code_of(key: int) -> MedsCode:
        answer, row = divmod(key, len(fields))
        domain, concept, lab, unit = fields[row]
        code = Code(Domain(domain), concept, lab, unit, int(answers[answer - 1]) if answer else 0)
        return MedsCode(code.name, code, concept)

    return _coded(events.sample, events.known, events.time, keys, code_of)


def code_metadata(codes: Iterable[MedsCode], cdm: CdmView) -> pa.Table:
    """The table for `metadata/codes.parquet`, described by the CDM's own vocabulary."""
    listed = sorted(codes, key=lambda one: one.name)
    ids = {one.concept for one in listed}.union(*((one.code.unit, one.code.answer) for one in listed if one.code))
    concept = cdm.tables.raw("concept")
    found = cdm.engine.fetch(concept.filter(cdm.matches(concept.concept_id, ids - {0}))).to_pylist()
    names = {row["concept_id"]: row["concept_name"] for row in found}
    links = {
        row["concept_id"]: [f"{row['vocabulary_id']}/{row['concept_code']}"]
        for row in found
        if row["vocabulary_id"] and row["concept_code"]
    }

    def name_of(concept: int) -> str:
        return names.get(concept) or f"concept {concept}"

    def described(one: MedsCode) -> dict[str, object]:
        code = one.code or Code(Domain.VISIT)
        subject = code.lab or (name_of(one.concept) if one.concept else "visit" * one.name.startswith("VISIT"))
        unit = name_of(code.unit) if code.unit > 0 else None
        return {
            "code": one.name,
            "description": one.title + subject + (f": {name_of(code.answer)}" if code.answer else ""),
            "parent_codes": links.get(one.concept, []),
            "concept_id": one.concept or None,
            "unit": cdm.labs[code.lab].unit if code.lab and not code.unit else unit,
        }

    return pa.Table.from_pylist(list(map(described, listed)), _CODES)
