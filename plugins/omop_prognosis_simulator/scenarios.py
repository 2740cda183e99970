"""Hospitals whose risk shows in only one way: in rare sibling codes, in answers, or in the order of two codes.

Everyone enters cohort 1, with a year of records before. Cohort 2 is the outcome, which has a constant hazard.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from omop_prognosis import FEMALE, MALE, UserError
from omop_prognosis.sources import EVENT_TABLES

HORIZON = 365
_BASE_HAZARD = 0.05 / HORIZON
_NOISE, _INGREDIENT, _PRODUCT, _QUESTION, _ANSWER, _ORDERED = (905_000_000 + 1_000_000 * kind for kind in range(6))
_INGREDIENTS, _PRODUCTS = 20, 1000
_TEST, _POSITIVE, _NEGATIVE = 706163, 9191, 9189


class _Hospital:
    def __init__(self, patients: int, seed: int) -> None:
        self.random, self.ids = np.random.default_rng(seed), np.arange(1, patients + 1)
        self.entry = np.datetime64("2016-01-01") + self.random.integers(1000, size=patients)
        self.rows: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def days_before(self, count: int) -> np.ndarray:
        return self.random.integers(1, 360, count)

    def record(self, table: str, who: np.ndarray, concept: Any, ago: np.ndarray | None = None, **columns: Any) -> None:
        layout, days = EVENT_TABLES[table], self.entry[who] - (self.days_before(len(who)) if ago is None else ago)
        columns |= {"person_id": self.ids[who], layout.concept: concept, f"{layout.when}_date": days}
        self.rows[table].append(pd.DataFrame(columns))


def _siblings(hospital: _Hospital) -> np.ndarray:
    """A quarter of people take each of 20 ingredients, as one of its 1,000 products. The first is harmful."""
    takes = hospital.random.random((len(hospital.ids), _INGREDIENTS)) < 0.25
    who, ingredient = np.nonzero(takes)
    hospital.record(
        "drug_exposure", who, _PRODUCT + ingredient * _PRODUCTS + hospital.random.integers(_PRODUCTS, size=len(who))
    )
    products = np.arange(_INGREDIENTS * _PRODUCTS)
    for ancestors in (_PRODUCT + products, _INGREDIENT + products // _PRODUCTS, _INGREDIENT + _INGREDIENTS):
        pairs = {"ancestor_concept_id": ancestors, "descendant_concept_id": _PRODUCT + products}
        hospital.rows["concept_ancestor"].append(pd.DataFrame(pairs))
    return np.where(takes[:, 0], 10.0, 1.0)


def _answers(hospital: _Hospital) -> np.ndarray:
    """Everyone has one test, and ten questions with three answers. The result and the first answer matter."""
    everyone = np.arange(len(hospital.ids))
    positive, answers = (
        hospital.random.random(len(everyone)) < 0.3,
        hospital.random.integers(3, size=(10, len(everyone))),
    )
    hospital.record("measurement", everyone, _TEST, value_as_concept_id=np.where(positive, _POSITIVE, _NEGATIVE))
    for question, given in enumerate(answers):
        hospital.record("observation", everyone, _QUESTION + question, value_as_concept_id=_ANSWER + given)
    return np.where(positive, 5.0, 1.0) * np.array([0.6, 1.3, 3.0])[answers[0]]


def _order(hospital: _Hospital) -> np.ndarray:
    """Everyone has two diagnoses a few weeks apart. Only which came first matters."""
    everyone, random = np.arange(len(hospital.ids)), hospital.random
    later = random.integers(1, 300, len(everyone))
    earlier, harmful = later + random.integers(1, 60, len(everyone)), random.random(len(everyone)) < 0.3
    hospital.record("condition_occurrence", everyone, _ORDERED, np.where(harmful, earlier, later))
    hospital.record("condition_occurrence", everyone, _ORDERED + 1, np.where(harmful, later, earlier))
    return np.where(harmful, 10.0, 1.0)


def _close_order(hospital: _Hospital) -> np.ndarray:
    """Everyone has two diagnoses a day apart, and each again up to twice later. Only which came first matters."""
    everyone, random = np.arange(len(hospital.ids)), hospital.random
    ago, harmful = random.integers(30, 360, len(everyone)), random.random(len(everyone)) < 0.3
    for code, is_second in enumerate((~harmful, harmful)):
        again = np.repeat(everyone, random.integers(3, size=len(everyone)))
        hospital.record("condition_occurrence", everyone, _ORDERED + code, ago - is_second)
        hospital.record("condition_occurrence", again, _ORDERED + code, random.integers(1, ago[again] - 1))
    return np.where(harmful, 10.0, 1.0)


def _write(
    hazard_ratios: Callable[[_Hospital], np.ndarray], patients: int, folder: Path, seed: int, habits: Sequence[str]
) -> None:
    if habits:
        raise UserError("--habits is only for the default scenario.")
    if patients > 1_000_000:
        raise UserError("This scenario takes up to 1,000,000 patients.")
    hospital = _Hospital(patients, seed)
    random, ids, entry = hospital.random, hospital.ids, hospital.entry
    hazard = _BASE_HAZARD * hazard_ratios(hospital)
    who, weights = np.repeat(np.arange(patients), random.poisson(12, patients)), 1 / np.arange(3, 303)
    hospital.record("condition_occurrence", who, _NOISE + random.choice(300, len(who), p=weights / weights.sum()))
    event, lost = (np.ceil(random.exponential(mean, patients)).astype(int) for mean in (1 / hazard, 1825))
    lost = lost.clip(max=1825)
    had = event <= lost
    tables = {
        "person": {
            "person_id": ids,
            "gender_concept_id": random.choice([MALE, FEMALE], patients),
            "year_of_birth": random.integers(1930, 1990, patients),
        },
        "observation_period": {
            "person_id": ids,
            "observation_period_start_date": entry - 365,
            "observation_period_end_date": entry + lost,
        },
        "cohort": {
            "cohort_definition_id": np.repeat([1, 2], [patients, had.sum()]),
            "subject_id": np.append(ids, ids[had]),
            "cohort_start_date": np.append(entry, (entry + event)[had]),
        },
        "truth": {"person_id": ids, "risk": -np.expm1(-hazard * HORIZON)},
    }
    folder.mkdir(parents=True, exist_ok=True)
    frames = {name: pd.concat(parts) for name, parts in hospital.rows.items()}
    for name, frame in (frames | {name: pd.DataFrame(columns) for name, columns in tables.items()}).items():
        frame.to_parquet(folder / f"{name}.parquet", index=False)


def siblings(patients: int, folder: Path, seed: int, habits: Sequence[str]) -> None:
    """The risk depends on one drug ingredient, of whose 1,000 products each is rare."""
    _write(_siblings, patients, folder, seed, habits)


def answers(patients: int, folder: Path, seed: int, habits: Sequence[str]) -> None:
    """The risk depends on a test's coded result and on the answer to a question, both of which everyone has."""
    _write(_answers, patients, folder, seed, habits)


def order(patients: int, folder: Path, seed: int, habits: Sequence[str]) -> None:
    """The risk depends on which of two diagnoses came first."""
    _write(_order, patients, folder, seed, habits)


def close_order(patients: int, folder: Path, seed: int, habits: Sequence[str]) -> None:
    """The risk depends on which of two recurring diagnoses came first, by a day. Their recency tells nothing."""
    _write(_close_order, patients, folder, seed, habits)
