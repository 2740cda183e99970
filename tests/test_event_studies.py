"""Cohorts and outcomes that a study file builds from events. The expected days were counted on a calendar."""

import pandas as pd
import pytest

import omop_prognosis as op
from conftest import ROOT
from omop_prognosis.testing import TinyCdm, check_cohort, check_outcome

DRUG, HEART_FAILURE, DIABETES = 1308216, 319835, 201826
LESS, MORE = 4171756, 4172704
SETS = {"drug": op.ConceptSet(ids=[DRUG])}
ON_THE_DRUG = {"use": "event", "concept_set": "drug"}
HIGH_POTASSIUM = {"use": "event", "lab": "potassium", "above": 5.5}


def study(cohort=ON_THE_DRUG, outcome=HIGH_POTASSIUM):
    keys = {"name": "events", "horizons": [30], "models": ["lasso"], "concept_sets": {"drug": [DRUG]}}
    return op.load_study(keys | {"cohort": cohort, "outcome": outcome})


def starters(people, day="2020-03-01"):
    cdm = TinyCdm()
    for person in people:
        cdm.person(person, observed=("2010-01-01", "2020-12-31")).record("drug_exposure", person, DRUG, day)
    return cdm


def entries(samples):
    assert (samples["index_time"] == samples["cutoff_time"]).all()
    assert set(samples["index_time"].dt.strftime("%T")) == {"23:59:59"}
    return list(zip(samples["person_id"], samples["index_time"].dt.strftime("%F"), strict=True))


def endings(labels):
    return {row.person_id: (row.days, row.status) for row in labels.itertuples()}


def test_new_users_are_chosen_from_what_is_known_that_day(tmp_path):
    cdm = starters(range(1, 8))
    for day in ("2020-03-01 09:00", "2020-03-31", "2020-05-01"):  # the same day, 30 days on, and 31 more
        cdm.record("drug_exposure", 1, DRUG, day)
    cdm.lab(2, "potassium", "2020-02-20", 6).lab(3, "potassium", "2020-02-19", 6).lab(3, "potassium", "2020-03-02", 6)
    cdm.lab(4, "potassium", "2020-03-01 22:00", 6)
    cdm.visit(5, "2020-02-25", "2020-03-05").condition(5, HEART_FAILURE, "2020-02-25")  # not yet coded
    cdm.visit(6, "2020-02-25", "2020-03-01").condition(6, HEART_FAILURE, "2020-02-25")
    cdm.person(8, observed=("2020-01-31", "2020-12-31")).person(9, observed=("2020-02-01", "2020-12-31"))
    cdm.person(10, born=2002, month_of_birth=3, day_of_birth=1).person(11, born=2002, month_of_birth=3, day_of_birth=2)
    cdm.person(12, born=1930)
    for person in range(8, 13):
        cdm.record("drug_exposure", person, DRUG, "2020-03-01")
    for person in range(1, 13):
        cdm.condition(person, DIABETES, "2020-03-02" if person == 7 else "2015-01-01")
    rules = {
        "washout_days": 30,
        "min_age": 18,
        "max_age": 80,
        "require": [{"concept_set": "diabetes"}],
        "exclude": [{"lab": "potassium", "above": 5.5, "days": 10}, {"concept_set": "heart_failure"}],
    }
    found = check_cohort(study(ON_THE_DRUG | rules).cohort, cdm.write(tmp_path), SETS)
    assert entries(found) == [(1, "2020-03-01"), (1, "2020-05-01"), *((one, "2020-03-01") for one in (3, 5, 8, 10))]


def test_only_the_first_event_is_a_candidate_and_a_diagnosis_waits_for_discharge(tmp_path):
    cdm = TinyCdm().person(1).person(2).person(3).visit(1, "2020-02-25", "2020-03-05 11:00")
    for person, day in ((1, "2020-02-25"), (1, "2020-06-01"), (2, "2000-02-01"), (2, "2020-06-01"), (3, "2021-01-01")):
        cdm.condition(person, HEART_FAILURE, day)
    rules = {"first_only": True, "prior_observation_days": 365, "end": "2020-12-31"}
    chosen = study({"use": "event", "concept_set": "heart_failure"} | rules, {"use": "death"})
    assert entries(op.cohort(chosen, cdm.write(tmp_path / "cdm"), tmp_path / "out")) == [(1, "2020-03-05")]


def test_readmission(tmp_path):
    cdm = TinyCdm()
    stays = {
        1: [("2020-03-01 10:00", "2020-03-05 09:00"), ("2020-04-04 20:00", "2020-04-04 23:00")],
        2: [("2020-03-01", "2020-03-05 09:00"), ("2020-03-05 15:00", "2020-03-09")],  # a transfer
        3: [("2020-03-01", "2020-03-05"), ("2020-03-06", "2020-03-09")],  # a night at home
        4: [("2020-03-01", "2020-03-05 09:00")],
        5: [("2020-03-01", "2020-03-05")],
        6: [("2020-03-01", None)],
    }
    for person, own in stays.items():
        cdm.person(person, observed=("2010-01-01", "2020-04-30"))
        for start, end in own:
            cdm.visit(person, start, end)
    cdm.death(4, "2020-03-05 09:00").death(5, "2020-03-15").visit(5, "2020-03-08", "2020-03-08", concept=9203)
    cdm.visit(6, "2020-03-20", "2020-03-20", concept=9202)
    cdm.person(7).visit(7, "2020-03-01", "2020-03-05", visit_type_concept_id=32220)  # still a patient
    folder, chosen = cdm.write(tmp_path / "cdm"), op.load_study(ROOT / "examples/readmission.toml")
    labels = op.cohort(chosen, folder, tmp_path / "out")
    assert list(zip(entries(labels), labels["days"], labels["status"], strict=True)) == [
        ((1, "2020-03-05"), 30, "event"),
        ((1, "2020-04-04"), 26, "censored"),
        ((2, "2020-03-09"), 52, "censored"),
        ((3, "2020-03-05"), 1, "event"),
        ((3, "2020-03-09"), 52, "censored"),
        ((5, "2020-03-05"), 10, "competing"),
    ]
    assert set(check_cohort(chosen.cohort, folder)["person_id"]) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("threshold", "people"),
    [({"above": 1.1}, [2, 3]), ({"at_least": 1.1, "below": 2}, [1, 2]), ({"at_most": 1.1}, [1, 6])],
)
def test_a_bound_counts_only_where_it_proves_its_side(threshold, people, tmp_path):
    cdm = starters(range(1, 8)).lab(1, "creatinine", "2020-03-02", 97.24, "umol/L")  # 1.1 mg/dL exactly
    results = {2: (1.2, None), 3: (1.1, MORE), 4: (1.0, MORE), 5: (3, LESS), 6: (1.1, LESS), 7: (900, None)}
    for person, (value, operator) in results.items():
        cdm.lab(person, "creatinine", "2020-03-02", value, operator_concept_id=operator)
    chosen = study(outcome={"use": "event", "lab": "creatinine"} | threshold)
    labels = op.cohort(chosen, cdm.write(tmp_path / "cdm"), tmp_path / "out")
    assert labels.query("status == 'event'")["person_id"].tolist() == people


@pytest.mark.parametrize("prior", ["exclude", "allow"])
def test_time_at_risk_starts_and_ends(prior, tmp_path):
    cdm = starters(range(1, 7))
    for person, day in ((1, "03-07"), (1, "03-08"), (2, "03-01"), (2, "03-21"), (3, "03-21"), (4, "03-11")):
        cdm.lab(person, "potassium", f"2020-{day} 08:00", 6)
    cdm.condition(3, DIABETES, "2019-01-01").condition(3, DIABETES, "2020-03-04").condition(4, DIABETES, "2020-03-11")
    cdm.visit(5, "2020-03-10", "2020-03-15").condition(5, HEART_FAILURE, "2020-03-10").death(6, "2020-03-03")
    others = [{"concept_set": "diabetes", "status": "competing"}, {"concept_set": "heart_failure", "status": "event"}]
    keys = {"prior": prior, "risk_start_days": 7, "other_endings": others, "death": "censored"}
    indexes = dict.fromkeys(range(1, 7), "2020-03-01 23:59:59")
    found = check_outcome(study(outcome=HIGH_POTASSIUM | keys).outcome, cdm.write(tmp_path), indexes)
    wanted = {1: (7, "event"), 3: (3, "competing"), 4: (10, "event"), 5: (14, "event"), 6: (2, "censored")}
    assert endings(found) == wanted | ({2: (20, "event")} if prior == "allow" else {})


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("cohort", {"stay": "admission"}, "exactly one of"),
        ("cohort", {"above": 5}, "`above` needs `lab`"),
        ("cohort", {"min_age": 60, "max_age": 50}, "must not be above"),
        ("cohort", {"exclude": [{"concept_set": "esrd", "day": 3}]}, "unknown key 'day'"),
        ("outcome", {"below": 3}, "must pass both"),
        ("outcome", {"at_least": 6}, "at most one of"),
        ("outcome", {"other_endings": [{"lab": "potassium", "above": 5.5, "status": "censored"}]}, "repeats"),
    ],
)
def test_contradictory_options_are_refused(kind, keys, message):
    with pytest.raises(op.UserError, match=message):
        getattr(study(**{kind: {"cohort": ON_THE_DRUG, "outcome": HIGH_POTASSIUM}[kind] | keys}), kind)


def test_the_hyperkalaemia_example_agrees_with_the_raw_tables(hospital, tmp_path):
    keys = {"models": ["lasso"], "resamples": 20, "split.folds": 2, "features.max_codes": 10, "features.max_labs": 10}
    chosen = op.load_study(ROOT / "examples/hyperkalaemia.toml", keys | {"options.lasso.candidates": 1})
    done = op.run(chosen, hospital, tmp_path)
    results = pd.read_parquet(hospital / "measurement.parquet").query("measurement_concept_id == 3023103")
    pairs = done.labels.reset_index().merge(results.query("value_as_number > 5"), on="person_id")
    pairs["after"] = (pd.to_datetime(pairs["measurement_date"]) - pairs["index_time"].dt.normalize()).dt.days
    assert not pairs["after"].between(-90, 0).any()
    first = pairs.query("after > 0").groupby("index")["after"].min()
    assert len(first) > 50
    assert done.labels.query("status == 'event'")["days"].to_dict() == first.to_dict()
    assert op.load_model(tmp_path / "models/lasso").study.cohort == chosen.cohort
