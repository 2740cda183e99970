"""ATLAS definitions: each attribute is carried out or refused, and looking ahead is judged on the safe side."""

import json

import pandas as pd
import pytest
from circe.api import cohort_expression_from_json
from circe.execution.lower import lower_criterion
from circe.execution.normalize import normalize_cohort

import omop_prognosis as op
from conftest import shared
from omop_prognosis.testing import TinyCdm
from omop_prognosis_ohdsi.additions import Additions
from omop_prognosis_ohdsi.definitions import CARRIED_OUT

STAY, FAILURE, CREATININE = 0, 1, 2
BEFORE = {"Start": {"Coeff": -1}, "End": {"Days": 0, "Coeff": 1}}


def definition(domain, attributes, **more):
    sets = [
        {"id": number, "name": "set", "expression": {"items": [{"concept": {"CONCEPT_ID": concept}}]}}
        for number, concept in enumerate([9201, 316139, 3016723])
    ]
    primary = {"CriteriaList": [{domain: attributes}], "ObservationWindow": {"PriorDays": 0, "PostDays": 0}}
    limit = {"Type": "All"}
    primary |= {"PrimaryCriteriaLimit": limit} | more.pop("primary", {})
    return {"ConceptSets": sets, "PrimaryCriteria": primary, "QualifiedLimit": limit, "ExpressionLimit": limit} | more


def cohort(*arguments, **more):
    return op.Registry().build("cohort", {"use": "atlas", "definition": json.dumps(definition(*arguments, **more))})


def entries(atlas, view):
    rows = view.fetch(atlas.entries(view))
    return sorted(zip(rows["person_id"], pd.to_datetime(rows["time"], unit="s").dt.strftime("%F"), strict=True))


def having(criterion, count=1, **windows):
    occurrence = {"Type": 2 if count else 0, "Count": count}
    return {"Type": "ALL", "CriteriaList": [{"Criteria": criterion, "Occurrence": occurrence, **windows}]}


def example_of(name):
    """A value for an attribute, by the form of its name, and any attribute that it depends on."""
    concepts = [{"CONCEPT_ID": 1}]
    forms = {
        "Exclude": True,
        "First": True,
        "Abnormal": True,
        "CodesetId": 1,
        "SourceConcept": 1,
        "CS": {"CodesetId": 1},
        "Date": {"Op": "gt", "Value": "2020-01-01"},
        "Period": {"StartDate": "2020-01-01"},
        "Adjustment": {"StartOffset": 1, "EndOffset": 1},
        "Criteria": having({"Death": {}}, StartWindow=BEFORE),
    }
    forms |= dict.fromkeys(
        ("Type", "Gender", "Concept", "Status", "Modifier", "Operator", "Unit", "Qualifier"), concepts
    )
    value = next((value for ending, value in forms.items() if name.endswith(ending)), {"Op": "gt", "Value": 1})
    return value, {name.removesuffix("Exclude"): concepts} if name.endswith("Exclude") else {}


@pytest.mark.parametrize("domain", CARRIED_OUT)
def test_every_listed_attribute_changes_what_the_engine_does(domain):
    def plan(attributes):
        Additions(given := definition(domain, attributes))
        (criterion,) = normalize_cohort(cohort_expression_from_json(json.dumps(given))).primary.criteria
        return lower_criterion(criterion, criterion_index=0), criterion.correlated_criteria

    examples = {name: example_of(name) for name in CARRIED_OUT[domain]}
    assert [name for name, (value, base) in examples.items() if plan(base | {name: value}) == plan(base)] == []


@pytest.mark.parametrize(
    ("domain", "attributes", "name"),
    [
        ("DrugEra", {"AgeAtStart": {"Op": "gt", "Value": 18}}, "DrugEra.AgeAtStart"),
        ("Measurement", {"InventedNextYear": 0}, "Measurement.InventedNextYear"),
        ("Specimen", {}, "Specimen"),
        (
            "Death",
            {"CorrelatedCriteria": having({"ObservationPeriod": {"PeriodLength": 1}})},
            "ObservationPeriod.PeriodLength",
        ),
    ],
)
def test_any_other_attribute_is_refused_by_name(domain, attributes, name):
    with pytest.raises(op.UserError, match=f"uses {name}, which"):
        cohort(domain, attributes | {"ProviderSpecialty": [], "Unset": None})


def test_ranges_and_periods_of_the_users_own(tmp_path):
    cdm = TinyCdm()
    for person, (value, high) in enumerate([(4.8, 1.2), (0.9, 1.2), (0.2, 1.2), (9, 0), (9, None)]):
        cdm.person(person, observed=(f"201{person}-06-01", "2020-12-31"))
        cdm.lab(person, "creatinine", "2018-03-01", value, range_low=0.6, range_high=high)
    wanted = [
        ({"RangeHighRatio": {"Op": "gte", "Value": 3}}, [0]),
        ({"RangeLowRatio": {"Op": "!bt", "Value": 1, "Extent": 10}, "Abnormal": True}, [2, 3]),
    ]
    with op.open_cdm(cdm.write(tmp_path)) as view:
        for attributes, people in wanted:
            found = entries(cohort("Measurement", {"CodesetId": CREATININE, **attributes}), view)
            assert found == [(person, "2018-03-01") for person in people]
        fixed = cohort("ObservationPeriod", {"UserDefinedPeriod": {"StartDate": "2012-01-01", "EndDate": "2012-01-01"}})
        assert entries(fixed, view) == [(0, "2012-01-01"), (1, "2012-01-01")]
        assert not fixed.looks_ahead


def stay_with(criterion=None, count=1, **windows):
    rule = having(criterion or {"ConditionOccurrence": {"CodesetId": FAILURE}}, count, **windows)
    return "VisitOccurrence", {"CodesetId": STAY, "CorrelatedCriteria": rule}


FORMS = {
    "earlier": (*stay_with(StartWindow=BEFORE), False),
    "never earlier": (*stay_with(count=0, StartWindow=BEFORE), False),
    "later": (*stay_with(StartWindow=BEFORE | {"End": {"Days": 30, "Coeff": 1}}), True),
    "by discharge": (*stay_with(StartWindow=BEFORE | {"UseIndexEnd": True}), True),
    "a long stay": ("VisitOccurrence", {"VisitLength": {"Op": "gt", "Value": 10}}, True),
    "dated back": ("ConditionOccurrence", {"DateAdjustment": {"StartOffset": -30, "EndOffset": 0}}, True),
    "still going": (
        *stay_with(
            {"VisitOccurrence": {}},
            StartWindow=BEFORE,
            EndWindow={"Start": {"Days": 9, "Coeff": 1}, "End": {"Coeff": 1}},
        ),
        True,
    ),
    "observed until": (
        "ObservationPeriod",
        {"UserDefinedPeriod": {"StartDate": "2018-01-01", "EndDate": "2019-01-01"}},
        True,
    ),
}


@pytest.mark.slow
def test_a_definition_looks_ahead_just_when_cutting_the_cdm_back_changes_its_entries(tmp_path):
    def until(last):
        cdm = TinyCdm()
        for person, diagnosed in enumerate(["2017-01-01", "2018-03-18", "2019-01-01"]):
            cdm.person(person, observed=("2010-01-01", last)).visit(person, "2018-03-01", min("2018-03-20", last))
            if diagnosed <= last:
                cdm.condition(person, 316139, diagnosed)
        return op.open_cdm(cdm.write(tmp_path / last))

    with until("2020-12-31") as whole, until("2018-03-02") as cut:
        for name, (domain, attributes, looks_ahead) in FORMS.items():
            atlas = cohort(domain, attributes)
            changes = [entry for entry in entries(atlas, whole) if entry[1] <= "2018-03-02"] != entries(atlas, cut)
            assert (atlas.looks_ahead, changes) == (looks_ahead, looks_ahead), name


@pytest.mark.parametrize(
    ("case", "wanted"), [("atlas-fixed-date-ignored", "2016-01-01"), ("atlas-lab-range-ignored", "2018-03-01")]
)
def test_the_outside_cases(case, wanted, tmp_path):
    folder = shared(f"cases/inputs/{case}")
    labels = op.cohort(folder / "study.toml", folder / "cdm", tmp_path)
    assert [(row.person_id, f"{row.index_time:%F}") for row in labels.itertuples()] == [(1, wanted)]
