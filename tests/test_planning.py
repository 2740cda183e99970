"""What `check` says of a study before it is run."""

import json

import pytest

import omop_prognosis as op
from conftest import ROOT
from omop_prognosis.commands.check import as_text
from omop_prognosis.testing import TinyCdm

READMISSION = ROOT / "examples/readmission.toml"
SMALL = {"models": ["lasso"], "features.max_codes": 10, "features.max_labs": 2, "options.lasso.candidates": 1}


@pytest.mark.parametrize(
    ("risk", "parameters", "cox_snell", "people"),
    [
        (0.174, 24, 0.288, 662),  # the binary example in pmsampsize's manual, where optimism decides
        (0.47, 30, 0.1845, 1308),  # where shrinkage does, as pmsampsize gives it
        (0.5, 1, 0.1125, 385),  # and where the overall risk does
    ],
)
def test_riley_sample_size_is_that_of_pmsampsize(risk, parameters, cox_snell, people):
    greatest = 1 - risk ** (2 * risk) * (1 - risk) ** (2 - 2 * risk)
    assert op.riley_sample_size(risk, parameters, cox_snell / greatest) == people


def test_riley_sample_size_refuses_a_percentage():
    with pytest.raises(op.UserError, match="between 0 and 1"):
        op.riley_sample_size(17.4, 24)


def test_check_plans_the_readmission_example(hospital, tmp_path):
    study = op.load_study(READMISSION, SMALL)
    found = json.loads(json.dumps(op.check(study, hospital, op.Site(scratch=str(tmp_path / "scratch")))))
    assert not list((tmp_path / "scratch").iterdir())
    labels = op.cohort(study, hospital, tmp_path / "cohort")
    for row in found["study"]["splits"]:
        own = labels[labels["split"] == row["split"]]
        ended = own.query("days <= 30")["status"].value_counts()
        assert (row["people"], row["samples"]) == (own["person_id"].nunique(), len(own))
        assert [row[key] for key in ("events", "competing", "censored")] == [
            ended.get(status, 0) for status in ("event", "competing", "censored")
        ]
    assert [row["split"] for row in found["study"]["splits"]] == ["train", "validation", "test"]
    assert found["run_time"]["seconds"] > found["run_time"]["models"]["lasso"] > 0
    page = " ".join(as_text(found).split())
    assert "add --set split.use=cv" in page
    assert "below that minimum" in page
    found["run_time"] = {"seconds": 11_000, "models": {"slow": 10_000, "quick": 2, "ensemble": None}}
    assert "about 3 hours on this machine. slow takes about 3 hours. That leaves out ensemble." in as_text(found)


def test_censored_people_add_nothing_to_the_sample_size(tmp_path):
    """A fifth are lost on day 1. Of the other 600, 120 die by day 30, so the risk is 20%."""
    cdm = TinyCdm()
    for person in range(1, 751):
        cdm.person(person, 1930 + person % 50, observed=("2019-01-01", "2020-01-02" if person > 600 else "2021-01-01"))
        cdm.condition(person, 201826, "2020-01-01")
        if person <= 120:
            cdm.death(person, "2020-01-20")
    keys = {"cohort": {"use": "event", "concept_set": "diabetes"}, "outcome": {"use": "death"}}
    study = op.load_study({"name": "lost", "horizons": [30], "split": {"use": "cv"}} | keys, SMALL)
    found = op.check(study, cdm.write(tmp_path))["study"]
    (size,) = found["sample_size"]
    assert (size["risk"], size["effective_people"]) == (pytest.approx(0.2), 600)
    assert size["people_needed"] == op.riley_sample_size(0.2, found["parameters"])
    most = size["parameters_supported"]
    assert op.riley_sample_size(0.2, most) <= 600 < op.riley_sample_size(0.2, most + 1)
    assert found["advice"] == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cohort.washout": 3}, "unknown key 'washout'"),
        ({"outcome.prio": "allow"}, "unknown key 'prio'"),
        ({"features.max_code": 3}, "unknown key 'max_code'"),
        ({"models": ["laso"]}, "No model is named 'laso'"),
        ({"options.lasso.candidate": 3}, "unknown key 'candidate'"),
        ({"options.logistic.serch": "quick"}, "unknown key 'serch'"),
        ({"models": ["ensemble"], "options.ensemble.members": ["lasso", "xgbost"]}, "No model is named 'xgbost'"),
        ({"models": ["proq-bert"], "options.proq-bert.tokenizer.max_lenght": 9}, "unknown key 'max_lenght'"),
    ],
)
def test_a_misspelt_option_fails_before_the_data_are_opened(keys, message, tmp_path):
    with pytest.raises(op.UserError, match=message):
        op.check(op.load_study(READMISSION, keys), tmp_path / "absent")


@pytest.mark.parametrize(("key", "message"), [("lab", "No lab is named"), ("concept_set", "No concept set is named")])
def test_a_misspelt_name_is_an_error_and_not_a_finding(key, message, tmp_path):
    cdm = TinyCdm().person(1).visit(1, "2020-01-01", "2020-01-03").write(tmp_path)
    with pytest.raises(op.UserError, match=message):
        op.check(op.load_study(READMISSION, {"cohort.exclude": [{key: "potasium"}]}), cdm)
