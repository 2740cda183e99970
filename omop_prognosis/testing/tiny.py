"""Builds a CDM a row at a time."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any, Self

from omop_prognosis.cdm.concept_sets import built_in
from omop_prognosis.cdm.labs import FEMALE, LABS, MALE, UNITS
from omop_prognosis.cdm.schema import EVENT_TABLES


def _when(stem: str, when: object) -> dict[str, Any]:
    text = "" if when is None else str(when)
    return {f"{stem}_date": text[:10], f"{stem}_datetime": text if len(text) > 10 else None}


class TinyCdm:
    """Times are ISO text, with or without a time of day. Further keywords are columns under their CDM names."""

    def __init__(self) -> None:
        self.tables: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def add(self, table: str, **columns: Any) -> Self:
        self.tables[table].append(columns)
        return self

    def person(
        self,
        person_id: int,
        born: int = 1950,
        female: bool = False,
        observed: tuple[str, str] = ("2000-01-01", "2030-12-31"),
        **columns: Any,
    ) -> Self:
        self.add(
            "person", person_id=person_id, gender_concept_id=FEMALE if female else MALE, year_of_birth=born, **columns
        )
        start, end = observed
        return self.add(
            "observation_period",
            person_id=person_id,
            observation_period_start_date=start,
            observation_period_end_date=end,
        )

    def record(self, table: str, person_id: int, concept: int, when: object, **columns: Any) -> Self:
        layout = EVENT_TABLES[table]
        return self.add(table, person_id=person_id, **{layout.concept: concept}, **_when(layout.when, when), **columns)

    def condition(self, person_id: int, concept: int, when: object, **columns: Any) -> Self:
        return self.record("condition_occurrence", person_id, concept, when, **columns)

    def lab(
        self, person_id: int, name: str, when: object, value: object, unit: str | None = "standard", **columns: Any
    ) -> Self:
        """A catalogue lab, such as `creatinine`, in a unit such as `umol/L`."""
        unit_id = UNITS[LABS[name].unit if unit == "standard" else unit]["ids"][0] if unit else None
        concept = built_in()[name].ids[0]
        return self.record(
            "measurement", person_id, concept, when, value_as_number=value, unit_concept_id=unit_id, **columns
        )

    def visit(self, person_id: int, start: object, end: object, concept: int = 9201, **columns: Any) -> Self:
        columns.setdefault("visit_occurrence_id", len(self.tables["visit_occurrence"]) + 1)
        return self.record("visit_occurrence", person_id, concept, start, **_when("visit_end", end), **columns)

    def death(self, person_id: int, when: object) -> Self:
        return self.add("death", person_id=person_id, **_when("death", when))

    def write(self, folder: str | Path) -> Path:
        """As CSV files."""
        path = Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        for name, rows in self.tables.items():
            with (path / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, list({column: None for row in rows for column in row}))
                writer.writeheader()
                writer.writerows(rows)
        return path
