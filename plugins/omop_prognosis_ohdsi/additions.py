"""Attributes that ohdsi-circepy passes over, restated as ones that it carries out on columns that we add."""

import operator
from datetime import date

import ibis
from ibis import _

from omop_prognosis import Cdm, UserError, day_start, start_of
from omop_prognosis_ohdsi.definitions import Part, in_use, parts_of

_OF_THE_RANGE = ("RangeLowRatio", "RangeHighRatio", "Abnormal")
_ABNORMAL = [4155142, 4155143]  # the answers "abnormally low" and "abnormally high", as in Circe's own SQL
_COMPARISONS = {"lt": "lt", "lte": "le", "eq": "eq", "!eq": "ne", "gt": "gt", "gte": "ge"}
_FIRST_CODESET = 1_000_000


def _within(value: ibis.Column, bounds: Part) -> ibis.Column:
    if bounds["Op"] in ("bt", "!bt"):
        return value.between(bounds["Value"], bounds["Extent"]) == (bounds["Op"] == "bt")
    if bounds["Op"] not in _COMPARISONS:
        raise UserError(f"The ATLAS definition compares a ratio by '{bounds['Op']}', which is not known.")
    return getattr(operator, _COMPARISONS[bounds["Op"]])(value, bounds["Value"])


class Additions:
    """It rewrites the definition that it is given.

    A test against a measurement's range becomes a mark in `value_as_string`. A period of the user's own becomes a row
    of `dose_era`. Definitions may use neither themselves.
    """

    def __init__(self, definition: Part) -> None:
        self.ranges: list[Part] = []
        self.periods: list[Part] = []
        for kind, part in parts_of(definition):
            if kind == "correlated" and part.get("EndWindow") and part["EndWindow"].get("UseEventEnd") is None:
                part["EndWindow"]["UseEventEnd"] = True  # Circe's default, where ohdsi-circepy would take the start
        for criterion in [part for kind, part in parts_of(definition) if kind == "criterion"]:
            attributes = in_use(next(iter(criterion.values())))
            if tests := {name: attributes.pop(name) for name in _OF_THE_RANGE if name in attributes}:
                criterion["Measurement"] = attributes | {
                    "ValueAsString": {"Op": "contains", "Text": self._mark(len(self.ranges))}
                }
                self.ranges.append(tests)
            elif "UserDefinedPeriod" in attributes:
                self.periods.append(attributes.pop("UserDefinedPeriod") | {"First": attributes.pop("First", False)})
                criterion.clear()
                criterion["DoseEra"] = attributes | {"CodesetId": _FIRST_CODESET + len(self.periods)}

    @staticmethod
    def _mark(number: int) -> str:
        return f"<{number}>"

    @property
    def codesets(self) -> list[tuple[int, int]]:
        """Further rows for the engine's table of concept sets."""
        return [(_FIRST_CODESET + number, number) for number in range(1, len(self.periods) + 1)]

    def marked(self, rows: ibis.Table) -> ibis.Table:
        """Measurements, with the marks of the tests that each passes."""
        value, marks = rows.value_as_number, ibis.literal("")
        for number, tests in enumerate(self.ranges):
            passes = [
                _within(value / limit.nullif(0), tests[name])
                for name, limit in (("RangeLowRatio", rows.range_low), ("RangeHighRatio", rows.range_high))
                if name in tests
            ]
            if "Abnormal" in tests:
                passes.append(
                    (value < rows.range_low) | (value > rows.range_high) | rows.value_as_concept_id.isin(_ABNORMAL)
                )
            marks += ibis.coalesce(ibis.and_(*passes), False).ifelse(self._mark(number), "")
        return rows.mutate(value_as_string=marks)

    def own_periods(self, cdm: Cdm) -> ibis.Table:
        """A row for each observation period that holds the user's dates, which stand in for its own."""
        found = []
        for number, period in enumerate(self.periods, 1):
            rows = cdm.periods.mutate(first=_.start.min().over(group_by="person_id"))
            rows = rows.filter(_.start == _["first"]) if period["First"] else rows
            days = {
                key: start_of(date.fromisoformat(period[key])) for key in ("StartDate", "EndDate") if period.get(key)
            }
            for day in days.values():
                rows = rows.filter(_.start <= day, _.end >= day)
            start, end = (
                ibis.literal(days[key], "int64") if key in days else day_start(own)
                for key, own in (("StartDate", rows.start), ("EndDate", rows.end))
            )
            ids = {"dose_era_id": rows.start, "drug_concept_id": ibis.literal(number, "int64")}
            found.append(rows.select("person_id", dose_era_start_date=start, dose_era_end_date=end, **ids))
        return ibis.union(*found)
