"""Reads a measurement's number and bound, and converts the catalogue's labs to one unit each."""

from functools import cached_property

import ibis
import pyarrow as pa

from omop_prognosis.cdm.concepts import Concepts
from omop_prognosis.cdm.engine import Engine
from omop_prognosis.cdm.labs import LABS, UNITS
from omop_prognosis.errors import UserError

UNKNOWN_SCALE = -1
LAB_NUMBERS = {name: number for number, name in enumerate(LABS, 1)}
_OPERATORS = {4171756: -2, 4171754: -1, 4171755: 1, 4172704: 2}
_SIGNS = {"<=": -1, "≤": -1, "<": -2, ">=": 1, "≥": 1, ">": 2}
# ≤ and ≥ stand outside brackets, because a database in SQL_ASCII sees each as three characters.
_NUMBER = r"^\s*(?:[<>]|≤|≥)?=?\s*(-?[0-9]{0,30}\.?[0-9]{1,30}([eE][-+]?[0-9]{1,2})?)(\s+[a-zA-Zµ%].*|\s*%?)$"
_SIGN = r"^\s*((?:[<>]|≤|≥)=?)\s*-?\.?[0-9]"
_HUGE = 1e30


def with_results(rows: ibis.Table) -> ibis.Table:
    """Adds `value`, `bound` (-2 for <, -1 for <=, 0 for exact, 1 for >=, 2 for >) and `text`."""
    text = ibis.coalesce(rows.value_text, rows.value_source_value)
    number = rows.value_as_number
    parsed = text.re_search(_NUMBER).ifelse(text.re_extract(_NUMBER, 1).nullif(""), ibis.null("string"))
    value = ibis.coalesce((number.abs() < _HUGE).ifelse(number, ibis.null("float64")), parsed.cast("float64"))
    sign = text.re_extract(_SIGN, 1).cases(*_SIGNS.items(), else_=0)
    # Most text starts with a digit, and the comparison spares it the pattern.
    written = (text.isnull() | text.substr(0, 1).isin(list("0123456789"))).ifelse(0, sign)
    bound = rows.operator_concept_id.cases(*_OPERATORS.items(), else_=written)
    return rows.mutate(value=value, bound=bound.cast("int16"), text=text)


def _unit_id(name: str) -> int:
    for unit, facts in UNITS.items():
        if name.lower() in (unit.lower(), *facts.get("spellings", ())):
            return facts["ids"][0]
    raise UserError(f"The site file names the unit '{name}'. Choose from: {', '.join(UNITS)}.")


class Converter:
    def __init__(self, engine: Engine, concepts: Concepts) -> None:
        self._engine, self._concepts = engine, concepts
        if unknown := set(engine.site.default_units) - set(LABS):
            raise UserError(f"`default_units` names the lab '{min(unknown)}'. Choose from: {', '.join(LABS)}.")

    @cached_property
    def _members(self) -> ibis.Table:
        """For each concept of a catalogue lab: the lab, its range, and what to take for a missing unit."""
        members: dict[int, dict[str, float]] = {}
        for name, lab in LABS.items():
            default = self._engine.site.default_units.get(name)
            by_size = None if default else lab.above or lab.below
            facts = {
                "lab_source": LAB_NUMBERS[name],
                "lab": LAB_NUMBERS[lab.counts_as or name],
                "least": lab.keep[0] - 1e-9,
                "most": lab.keep[1] + 1e-9,
                "default_unit": _unit_id(default or lab.unit) if default or not lab.needs_unit else UNKNOWN_SCALE,
                "above": float(lab.above[0]) if by_size and lab.above else _HUGE,
                "below": float(lab.below[0]) if by_size and lab.below else -_HUGE,
                "unit_by_size": _unit_id(by_size[1]) if by_size else UNKNOWN_SCALE,
            }
            members |= {concept: {"member": concept, **facts} for concept in self._concepts.ids(name)}
        return self._engine.upload(pa.Table.from_pylist(list(members.values())))

    @cached_property
    def _factors(self) -> ibis.Table:
        local = {unit: _unit_id(name) for unit, name in self._engine.site.local_units.items()}
        rows = [
            {
                "of_lab": LAB_NUMBERS[name],
                "of_unit": unit,
                "factor": float(factor),
                "shift": lab.shift.get(key, 0) + 0.0,
            }
            for name, lab in LABS.items()
            for key, factor in ({lab.unit: 1} | lab.factors).items()
            for unit in {*UNITS[key]["ids"], *(unit for unit, meant in local.items() if meant == _unit_id(key))}
        ]
        return self._engine.upload(pa.Table.from_pylist(rows))

    def convert(self, rows: ibis.Table) -> ibis.Table:
        """Adds `lab` (its number, or null), `unit` (0 once converted) and `impossible`, and converts `value`."""
        rows = self._engine.settle(rows).left_join(self._members, ibis._.concept == self._members.member)
        spellings = [
            (spelling, facts["ids"][0])
            for unit, facts in UNITS.items()
            for spelling in (unit.lower(), *facts.get("spellings", ()))
        ]
        written = rows.unit_source_value.strip().lower().cases(*spellings)
        sized = ((rows.value > rows.above) | (rows.value <= rows.below)).ifelse(rows.unit_by_size, rows.default_unit)
        inferred = rows.lab.isnull().ifelse(0, ibis.coalesce(written, sized, rows.default_unit))
        rows = rows.mutate(unit=ibis.coalesce(rows.unit_concept_id.nullif(0), inferred).cast("int64"))
        factors = self._factors
        rows = rows.left_join(factors, [rows.lab_source == factors.of_lab, rows.unit == factors.of_unit])
        converted = rows.value * rows.factor + rows["shift"]
        impossible = (converted < rows.least) | (converted > rows.most)
        return rows.mutate(
            value=impossible.ifelse(ibis.null("float64"), ibis.coalesce(converted, rows.value)),
            unit=(rows.factor.notnull() | rows.value.isnull()).ifelse(0, rows.unit),
            impossible=impossible.fill_null(False),
        )
