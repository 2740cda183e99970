"""The list that `predict` writes for a clinic."""

import shutil
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from conftest import made_once
from omop_prognosis.cli import app
from omop_prognosis.testing import TinyCdm

ENTRY, CAUSE, LESSER_CAUSE, PROTECTIVE = 320128, 201826, 319835, 317009
NAMES = {ENTRY: "Hypertension", CAUSE: '=HYPERLINK("x")', LESSER_CAUSE: "Heart failure", PROTECTIVE: "Asthma"}
TODAY = "2020-01-11"


def make(root):
    cdm, random = TinyCdm(), np.random.default_rng(0)
    for concept, name in NAMES.items():
        cdm.add("concept", concept_id=concept, concept_name=name)
    for person in range(1, 601):
        cdm.person(person, int(random.integers(1930, 1990))).condition(person, ENTRY, "2020-01-01")
        has = {concept: random.random() < 0.4 for concept in (CAUSE, LESSER_CAUSE, PROTECTIVE)}
        for concept in filter(has.get, has):
            cdm.condition(person, concept, "2019-10-01")
        if random.logistic() < -2 + 3.5 * has[CAUSE] + 1.5 * has[LESSER_CAUSE] - 1.5 * has[PROTECTIVE]:
            cdm.death(person, date(2020, 1, 1) + timedelta(int(random.integers(1, 365))))
    study = {"name": "list", "horizons": [180, 365], "models": ["lasso", "logistic"], "resamples": 20}
    study |= {"cohort": {"use": "event", "concept_set": "hypertension"}, "outcome": {"use": "death"}}
    op.run(study, cdm.write(root / "cdm"), root / "run")


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    root = made_once("clinic", tmp_path_factory, make)
    return root / "run/models/lasso", root / "cdm"


def test_the_list_has_those_at_or_above_the_risk_with_the_reasons_that_explain_gives(clinic, tmp_path):
    out = tmp_path / "list.csv"
    risks = op.predict(*clinic, out, as_of=TODAY).risks.query("horizon == 180")
    threshold = risks["risk"].nlargest(230).iloc[-1]  # more people than are explained at once
    found = op.predict(*clinic, out, as_of=TODAY, threshold=threshold, horizon=180).flagged
    wanted = risks[risks["risk"] >= threshold].sort_values(["risk", "person_id"], ascending=[False, True])
    pd.testing.assert_frame_equal(found[wanted.columns], wanted.reset_index(drop=True))

    diagnoses = pd.read_csv(clinic[1] / "condition_occurrence.csv")
    has_cause = found["person_id"].isin(diagnoses.query(f"condition_concept_id == {CAUSE}")["person_id"])
    assert (found["reason_1"].eq(NAMES[CAUSE]).fillna(False) == has_cause).all()
    assert not found.filter(like="reason").isin(["Asthma"]).any(axis=None)

    written = pd.read_csv(out)
    assert written["person_id"].tolist() == found["person_id"].tolist()
    assert written["reason_1"][0] == f"'{NAMES[CAUSE]}"
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}

    top = op.predict(*clinic, as_of=TODAY, threshold=0.9, horizon=365).flagged.iloc[-1]
    drivers = op.explain(*clinic, int(top["person_id"]), tmp_path / "one.svg", as_of=TODAY).drivers
    assert (top["reason_1"], top["reason_2"]) == (NAMES[CAUSE], "Heart failure")
    assert [top["effect_1"], top["effect_2"]] == pytest.approx(drivers.nlargest(2).tolist())


def test_the_list_as_a_cohort_table_can_be_a_study_s_cohort(clinic, tmp_path):
    model, cdm = clinic
    out = tmp_path / "flagged.csv"
    shutil.copyfile(cdm / "person.csv", tmp_path / "other.csv")
    out.write_text("cohort_definition_id,subject_id,cohort_start_date,cohort_end_date\n1,1,2020-01-01,2020-01-01\n")
    for path in (out, tmp_path / "other.csv"):
        with pytest.raises(op.UserError, match="already holds"):
            op.predict(model, cdm, path, as_of=TODAY, threshold=0.5, horizon=365, cohort_id=9)
    out.unlink()
    risks = op.predict(model, cdm, out, as_of=TODAY, threshold=0.9, horizon=365, cohort_id=9).risks
    options = f"--as-of {TODAY} --threshold 0.5 --horizon 365 --cohort-id 9".split()
    app(["predict", str(model), "--cdm", str(cdm), "--out", str(out), *options], standalone_mode=False)
    table = pd.read_csv(out)
    assert set(table["subject_id"]) == set(risks.query("horizon == 365 and risk >= 0.5")["person_id"])
    assert table.drop(columns="subject_id").drop_duplicates().to_dict("records") == [
        {"cohort_definition_id": 9, "cohort_start_date": TODAY, "cohort_end_date": "2020-12-31"}
    ]
    shutil.copyfile(out, shutil.copytree(cdm, tmp_path / "cdm") / "cohort.csv")
    with op.open_cdm(tmp_path / "cdm") as view:
        assert set(view.fetch(view.cohort(9))["person_id"]) == set(table["subject_id"])


@pytest.mark.parametrize(
    ("day", "cohort_id", "last"), [(TODAY, None, "effect_3"), ("2019-01-01", 9, "cohort_end_date")]
)
def test_an_empty_list_keeps_its_columns(day, cohort_id, last, clinic, tmp_path):
    op.predict(*clinic, tmp_path / "list.parquet", as_of=day, threshold=1, horizon=365, cohort_id=cohort_id)
    written = pd.read_parquet(tmp_path / "list.parquet")
    assert (len(written), written.columns[-1]) == (0, last)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"threshold": 10}, "0.1 for 10%"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"as_of": None}, "Add --as-of"),
        ({"horizon": None}, "gives them at: 180, 365"),
        ({"horizon": 200}, "gives them at: 180, 365"),
        ({"threshold": None}, "Add --threshold"),
        ({"cohort_id": -1}, "whole number"),
    ],
)
def test_a_list_is_refused_if_its_meaning_is_in_doubt(keys, message, clinic):
    with pytest.raises(op.UserError, match=message):
        op.predict(*clinic, **({"as_of": TODAY, "threshold": 0.5, "horizon": 365} | keys))


def test_a_list_comes_from_one_model(clinic):
    with pytest.raises(op.UserError, match="lasso and logistic"):
        op.predict(clinic[0].parent.parent, clinic[1], as_of=TODAY, threshold=0.5, horizon=365)
