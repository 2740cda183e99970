import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from cdms import CREATININE, EGFR, UACR, Clinic, exact, study
from conftest import made_once
from omop_prognosis.testing import TinyCdm, check_feature_set, timelines_of

DIABETES = 201826
PREDICTORS = [{"name": "age", "per": 10}, "sex", {"name": "egfr", "log": True}, "uacr", {"concept_set": "diabetes"}]


def named(*predictors, **options):
    return op.Registry().build("feature set", {"use": "named", "predictors": list(predictors), **options})


def clinic_of(size, seed=0):
    """Only the eGFR matters. A fifth lack a uACR, five people have asthma, and everyone enters twice."""
    clinic = Clinic(size, seed, deaths=0.15, losses=0.1)
    clinic.lab(UACR, clinic.random.lognormal(3, 1, size).round(), clinic.ids % 5 > 0).cohort(1, 20)
    return clinic.condition(DIABETES, clinic.ids % 3 == 0).condition(317009, clinic.ids <= 5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    features = {"use": "named", "predictors": [*PREDICTORS, {"concept_set": "asthma"}]}
    plan = study(models=["cox", "fine-gray", "logistic"], horizons=[180, 365], features=features)

    def make(folder):
        op.run(plan, clinic_of(1200).write(folder / "cdm"), folder / "run")

    return op.Run(made_once("named", tmp_path_factory, make) / "run")


def test_each_kind_of_predictor(tmp_path):
    cdm = TinyCdm().person(1, born=1960, female=True).person(2, born=1960).person(3)
    cdm.lab(1, "egfr", "2020-01-01", 50).lab(1, "creatinine", "2020-01-01", 3).lab(1, "creatinine", "2020-06-20", 1.2)
    for value in (20, 30, 70):
        cdm.lab(2, "egfr", "2020-06-01", value)
    cdm.lab(2, "creatinine", "2020-06-01", 1).lab(2, "egfr", "2020-07-02", 5).lab(3, "egfr", "2015-01-01", 9)
    cdm.lab(1, "uacr", "2020-01-01", 10, "mg/mmol").lab(2, "uacr", "2020-01-01", "<3")
    cdm.condition(1, DIABETES, "2001-01-01").condition(2, DIABETES, "2020-06-25").condition(3, DIABETES, "2020-07-05")
    features = named(
        *PREDICTORS[:2],
        *("egfr", {"name": "egfr", "statistic": "first", "per": 5}, {"name": "egfr", "days": 20}),
        *({"name": "uacr", "log": True}, {"concept_set": "diabetes"}, {"concept_set": "diabetes", "days": 30}),
    )
    with timelines_of(cdm.write(tmp_path), dict.fromkeys((1, 2, 3), "2020-07-01"), 365) as timelines:
        table = check_feature_set(features, timelines)
        reported = check_feature_set(named("egfr", egfr="reported"), timelines)
    recomputed = 142 * (1.2 / 0.7) ** -1.2 * 0.9938**60 * 1.012  # CKD-EPI 2021, for a woman of 60
    wanted = {
        "age per 10": [6, 6, 7],
        "male": [0, 1, 1],
        "LAB:egfr last": [recomputed, 30, np.nan],
        "LAB:egfr first per 5": [10, 6, np.nan],
        "LAB:egfr last in 20 days": [recomputed, np.nan, np.nan],
        "LAB:uacr log of last": [np.log(88.4), np.log(3), np.nan],
        "diabetes": [1, 1, 0],
        "diabetes in 30 days": [0, 1, 0],
    }
    pd.testing.assert_frame_equal(table, pd.DataFrame(wanted, dtype=float), rtol=1e-3)
    assert reported["LAB:egfr last"][0] == 50


def test_a_zero_under_a_logarithm_is_low_and_not_missing(tmp_path):
    cdm = TinyCdm()
    for person in range(41):
        cdm.person(person).lab(person, "uacr", "2020-01-01", person * 1.0123)
    with timelines_of(cdm.write(tmp_path), dict.fromkeys(range(41), "2020-07-01")) as timelines:
        values = np.exp(check_feature_set(named({"name": "uacr", "log": True}), timelines).iloc[:, 0])
    np.testing.assert_allclose(values, [10, *np.arange(1, 41) * 1.0123], rtol=1e-5)


@pytest.mark.parametrize(
    ("predictors", "message"),
    [
        ([], "at least 1"),
        (["age", "age"], "'age' is listed twice"),
        ([{"name": "sex", "log": True}], "`log` does not apply to sex"),
        ([{"name": "uacr", "logg": True}], "unknown key 'logg'"),
        ([{"name": "uacr", "concept_set": "diabetes"}], "either `name` or `concept_set`"),
        (["log(uacr)"], "give a logarithm as"),
    ],
)
def test_a_wrong_list_is_an_error(predictors, message):
    with pytest.raises(op.UserError, match=message):
        named(*predictors)


def test_a_misspelt_or_absent_lab_is_an_error(tmp_path):
    cdm = Clinic(200).write(tmp_path / "cdm")
    with pytest.raises(op.UserError, match="'egrf'"):
        op.check(study(features={"use": "named", "predictors": ["egrf"]}), cdm)
    with pytest.raises(op.UserError, match="No training patient has a value for the predictor 'LAB:uacr last'"):
        op.run(study(models=["cox"], features={"use": "named", "predictors": ["age", "uacr"]}), cdm, tmp_path / "run")


def test_cox_finds_the_true_hazard_ratio_and_says_what_it_left_out(run):
    fitted = op.load_model(run.path / "models/cox").fitted
    table = pd.DataFrame(fitted.coefficients).set_index("term")
    terms = ["age per 10", "male", "LAB:egfr log of last", "LAB:uacr last", "diabetes", "LAB:uacr last missing"]
    assert table.index[:6].tolist() == terms
    assert table["low"]["LAB:egfr log of last"] < -1 / 0.3 < table["high"]["LAB:egfr log of last"] < -2
    assert "too few patients differ from the rest: asthma." in fitted.notes[0]
    assert fitted.inputs == {"LAB:egfr", "LAB:creatinine", "LAB:uacr", f"CONDITION:{DIABETES}"}
    assert (exact(run, "roc_auc") > 0.7).all()


def test_the_feature_table_is_private_and_keyed_by_sample(run):
    path = run.path / "patients/features.parquet"
    table, clinic = pd.read_parquet(path), clinic_of(1200)
    keys = ["person_id", "cutoff_time", "split"]
    assert len(table.merge(run.labels, on=keys)) == len(table) == len(run.labels) > 1200
    np.testing.assert_allclose(table["LAB:egfr log of last"], np.log(clinic.egfr[table["person_id"] - 1]), rtol=1e-6)
    assert table["LAB:uacr last"].isna().equals(table["person_id"] % 5 == 0)
    assert path.stat().st_mode & 0o077 == 0


def test_a_site_with_only_creatinine_is_scored_and_gets_the_models_columns(run, tmp_path):
    clinic = clinic_of(300, seed=1)
    rows = clinic.tables["measurement"]
    clinic.tables["measurement"] = rows[rows["measurement_concept_id"] != EGFR]
    cdm = clinic.lab(CREATININE, (65 / clinic.egfr).round(2)).write(tmp_path / "cdm")
    found = op.validate(run.path / "models/fine-gray", cdm, tmp_path / "out")
    assert exact(found, "roc_auc", "external").iloc[-1] > 0.65
    ours, theirs = (pd.read_parquet(one.path / "patients/features.parquet") for one in (run, found))
    assert theirs.columns.equals(ours.columns) and theirs["LAB:egfr log of last"].notna().all()
