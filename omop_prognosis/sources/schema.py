"""The columns that are read from each table, whatever the CDM version."""

from dataclasses import dataclass
from enum import Enum

from omop_prognosis.contract.codes import Domain
from omop_prognosis.errors import UserError


class Kind(Enum):
    """What a column holds. Engines deliver the last three as text or floats, and the others as 64-bit integers."""

    INTEGER = "a whole number that fits 64 bits"
    KEY = "a whole number"  # a visit id only links rows, so it may be longer
    DATE = "a date such as 2020-03-31"
    DATETIME = "a time such as 2020-03-31 14:05:00"
    NUMBER = "a number"
    TEXT = "text"


# Those that can be coded at discharge. Codes for states, such as dependence on dialysis, go to the observation table.
BILLED = (Domain.CONDITION, Domain.PROCEDURE, Domain.OBSERVATION)


@dataclass(frozen=True)
class EventTable:
    """The layout of a CDM table of records.

    Attributes:
        domain: Its domain.
        concept: The name of its concept column.
        when: The stem of its _date and _datetime columns.
    """

    domain: Domain
    concept: str
    when: str


EVENT_TABLES = {
    "condition_occurrence": EventTable(Domain.CONDITION, "condition_concept_id", "condition_start"),
    "drug_exposure": EventTable(Domain.DRUG, "drug_concept_id", "drug_exposure_start"),
    "procedure_occurrence": EventTable(Domain.PROCEDURE, "procedure_concept_id", "procedure"),
    "measurement": EventTable(Domain.LAB, "measurement_concept_id", "measurement"),
    "observation": EventTable(Domain.OBSERVATION, "observation_concept_id", "observation"),
    "device_exposure": EventTable(Domain.DEVICE, "device_concept_id", "device_exposure_start"),
    "visit_detail": EventTable(Domain.WARD, "visit_detail_concept_id", "visit_detail_start"),
    "visit_occurrence": EventTable(Domain.VISIT, "visit_concept_id", "visit_start"),
}
"""The tables of records, by name."""
TABLE_OF = {table.domain: name for name, table in EVENT_TABLES.items()}
VOCABULARY_TABLES = ("concept", "concept_ancestor", "concept_relationship")
"""The vocabulary tables that the core reads."""

PERSON_IDS = ("person_id", "subject_id")

# A required column may be one of several, written a|b.
_REQUIRED = {
    "person": "person_id year_of_birth|birth_datetime",
    "observation_period": "person_id observation_period_start_date observation_period_end_date",
    "death": "person_id death_date|death_datetime",
    "cohort": "subject_id cohort_definition_id cohort_start_date",
    "concept": "concept_id concept_name",
    "concept_ancestor": "ancestor_concept_id descendant_concept_id",
    "concept_relationship": "concept_id_1 concept_id_2 relationship_id",
} | {name: f"person_id {t.concept} {t.when}_date|{t.when}_datetime" for name, t in EVENT_TABLES.items()}
_STATUS = "condition_status_concept_id condition_status_source_value"
_RESULT = "value_as_number value_as_concept_id unit_concept_id unit_source_value value_source_value"
_OPTIONAL = dict.fromkeys(EVENT_TABLES, "visit_occurrence_id") | {
    "person": "gender_concept_id month_of_birth day_of_birth race_concept_id ethnicity_concept_id care_site_id "
    "death_datetime sex_at_birth_concept_id",
    "condition_occurrence": f"visit_occurrence_id {_STATUS}",
    "observation": f"visit_occurrence_id {_RESULT}",
    "measurement": f"visit_occurrence_id measurement_time operator_concept_id {_RESULT}",
    "visit_occurrence": "visit_occurrence_id visit_end_date visit_end_datetime care_site_id discharge_to_concept_id "
    "discharged_to_concept_id visit_type_concept_id",
    "concept": "vocabulary_id concept_code",
    "concept_relationship": "invalid_reason",
}
TABLES = tuple(_REQUIRED)
"""Every table that the core reads."""

# OHDSI's cohort engine reads tables as the CDM defines them. Each is listed, as NAME + AS_GIVEN, by its start date.
AS_GIVEN = "_as_given"
_LINKS = "provider_id care_site_id visit_occurrence_id visit_detail_id"
_VALUES = "value_as_number value_as_concept_id unit_concept_id"
_AS_GIVEN = {
    "person": "year_of_birth gender_concept_id race_concept_id ethnicity_concept_id",
    "death": "death_date cause_concept_id cause_source_concept_id death_type_concept_id",
    "condition_occurrence": f"condition_start_date condition_end_date {_STATUS}",
    "drug_exposure": "drug_exposure_start_date drug_exposure_end_date days_supply refills quantity route_concept_id",
    "procedure_occurrence": "procedure_date quantity modifier_concept_id",
    "measurement": f"measurement_date {_VALUES} operator_concept_id range_low range_high",
    "observation": f"observation_date {_VALUES} qualifier_concept_id",
    "device_exposure": "device_exposure_start_date device_exposure_end_date quantity",
    "visit_occurrence": "visit_start_date visit_end_date",
    "visit_detail": "visit_detail_start_date visit_detail_end_date",
    "condition_era": "condition_era_start_date condition_era_end_date condition_concept_id condition_occurrence_count",
    "drug_era": "drug_era_start_date drug_era_end_date drug_concept_id drug_exposure_count gap_days",
}
for _name, _listed in _AS_GIVEN.items():
    _REQUIRED[_name + AS_GIVEN] = f"person_id {_listed.split()[0]}"
    _OPTIONAL[_name + AS_GIVEN] = f"{_listed} {_name}_id"
    if _name in EVENT_TABLES:
        _stem = EVENT_TABLES[_name].concept.removesuffix("concept_id")
        _OPTIONAL[_name + AS_GIVEN] += f" {_LINKS} {_stem}concept_id {_stem}source_concept_id {_stem}type_concept_id"
        _OPTIONAL[_name + AS_GIVEN] += f" {EVENT_TABLES[_name].when}_datetime"
COPIED_TABLES = tuple(dict.fromkeys([*TABLES, *_AS_GIVEN]))


def is_read(table: str) -> bool:
    """Whether the core reads a table of this name."""
    return table in _REQUIRED


def kind_of(column: str) -> Kind:
    """What the CDM column of this name holds."""
    if column.endswith(("_source_value", "_name", "_time", "_reason", "_code", "relationship_id", "vocabulary_id")):
        return Kind.TEXT
    by_name = dict.fromkeys(("value_as_number", "quantity", "range_low", "range_high", "days_supply"), Kind.NUMBER)
    by_name |= dict.fromkeys(("visit_occurrence_id", "visit_detail_id"), Kind.KEY)
    by_ending = {"date": Kind.DATE, "datetime": Kind.DATETIME}
    return by_name.get(column) or by_ending.get(column.rsplit("_", 1)[-1], Kind.INTEGER)


def column_kinds(table: str) -> dict[str, Kind]:
    """The columns that the core reads from a table.

    Args:
        table: A name that `Engine.table` is asked for.

    Returns:
        What each holds, by name.
    """
    names = f"{_REQUIRED[table].replace('|', ' ')} {_OPTIONAL.get(table, '')}"
    return {name: kind_of(name) for name in names.split()}


def normalised_name(name: str) -> str:
    """Fold letter case, quotes and spaces out of a name.

    Args:
        name: A table's or column's name in a source.

    Returns:
        The name as the CDM spells it.
    """
    return "_".join(name.strip().strip('"').lower().split())


def match_columns(table: str, header: list[str], where: object) -> dict[str, int]:
    """Find the columns that the core reads. A required one that is absent is a `UserError`.

    Args:
        table: The CDM table.
        header: The source's column names.
        where: What to call the source in an error.

    Returns:
        The position in `header` of each, by its name in the CDM.
    """
    names = [normalised_name(name) for name in header]
    for choices in _REQUIRED[table].split():
        if not set(choices.split("|")) & set(names):
            raise UserError(f"{where} has no column {choices.replace('|', ' or ')}, which `{table}` needs. Add it.")
    if twice := [name for name in column_kinds(table) if names.count(name) > 1]:
        raise UserError(f"{where} has two columns named {twice[0]}. Remove one.")
    return {name: names.index(name) for name in column_kinds(table) if name in names}


def float_ids_error(where: str, column: str) -> UserError:
    """For a server that holds one of PERSON_IDS as floats."""
    return UserError(f"{where} holds {column} as floats, which merge large ids. Store it as BIGINT.")


def copied_columns(table: str, header: list[str]) -> dict[str, str]:
    """The source's name for each column that the core or OHDSI's cohort engine reads. The table's key is first."""
    forms = [form for form in (table, table + AS_GIVEN) if is_read(form)]
    match_columns(forms[0], header, f"`{table}` in the source")
    stored = {normalised_name(name): name for name in header}
    return {name: stored[name] for form in forms for name in column_kinds(form) if name in stored}


def column_types(table: str) -> dict[str, str]:
    """The Ibis type in which an engine delivers each column of a table."""
    by_kind = {Kind.NUMBER: "float64", Kind.TEXT: "string"}
    types = {column: by_kind.get(kind, "int64") for column, kind in column_kinds(table).items()}
    return types | {"value_text": "string"} if "value_as_number" in types else types
