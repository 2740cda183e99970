"""What a run says of itself, against what it did."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from cdms import CREATININE, FEW_EPOCHS, UACR, Clinic, exact, report_of, study
from conftest import command
from omop_prognosis.testing import TinyCdm

KIDNEY_MODELS = ["last-egfr", "kfre", "kfre-8", "logistic"]


def with_labs(clinic):
    """KFRE can score two in three, and nobody has the further labs of `kfre-8`."""
    return clinic.lab(UACR, (clinic.hazard * 1e5).round(), clinic.ids % 3 > 0).lab(CREATININE, 70 / clinic.egfr)


@pytest.fixture(scope="module")
def kidney_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kidney")
    cdm = with_labs(Clinic(4000, rate=0.15, deaths=0.05, losses=0.1)).write(folder / "cdm")
    plan = study(horizons=[730], models=KIDNEY_MODELS, split={"use": "time", "date": "2018-04-01"})
    return op.run(plan, cdm, folder / "run")


def test_declaring_that_a_cohort_looks_ahead_changes_no_label_and_adds_a_caveat(tmp_path):
    clinic = Clinic(400)
    cdm = clinic.cohort(2, 0, clinic.ids % 7 == 0).write(tmp_path / "cdm")
    run = op.run(study(**{"cohort.uses_later_records": True}), cdm, tmp_path / "run")
    pd.testing.assert_frame_equal(run.labels, op.cohort(study(), cdm, tmp_path / "plain"))
    assert "The cohort looks ahead" in report_of(run)


@pytest.mark.parametrize(
    "split", [{"use": "random"}, {"use": "site", "development": [2]}, {"use": "time", "date": "2017-09-01"}]
)
@pytest.mark.slow
def test_validation_leaves_out_the_development_patients_of_a_database_that_has_grown(split, tmp_path):
    clinic = Clinic(900)
    cdm = clinic.write(tmp_path / "cdm")
    clinic.tables["person"] = clinic.tables["person"][clinic.ids <= 700]
    run = op.run(study(split=split), clinic.write(tmp_path / "earlier"), tmp_path / "run")
    again = op.validate(run.path / "models/last-egfr", cdm, tmp_path / "again")
    unseen = run.labels.query("split in ('test', 'external')")["person_id"]
    assert set(again.labels["person_id"]) & set(run.labels["person_id"]) == set(unseen)
    assert "come from the same database" in report_of(again)


def test_validation_refuses_its_own_patients_and_takes_another_hospitals_with_the_same_ids(tmp_path):
    home, away = (Clinic(500, seed).write(tmp_path / str(seed)) for seed in (0, 1))
    run = op.run(study(split={"use": "cv", "folds": 2}), home, tmp_path / "run")
    with pytest.raises(op.UserError, match="patients that the model was developed on"):
        op.validate(run.path, home, tmp_path / "refused")
    again = op.validate(run.path, away, tmp_path / "again", recalibrate=True)
    assert len(again.labels) == 500
    text = report_of(again)
    assert "Table 1 compares the external and recalibration patients." in text
    assert "cross-validat" not in text.lower()
    once_more = op.validate(again.path, away, tmp_path / "once_more")
    assert set(once_more.labels["person_id"]) == set(again.labels.query("split == 'external'")["person_id"])
    assert "Table 1 compares" not in report_of(once_more)


@pytest.mark.parametrize("split", [{"use": "cv", "folds": 2}, {"use": "random"}])
@pytest.mark.slow
def test_a_borrowed_encoders_patients_are_never_tested(split, tmp_path):
    cdm = Clinic(500).write(tmp_path / "cdm")
    plan = study(models=["proq-bert"], seed=3, **{"options.proq-bert": FEW_EPOCHS})
    encoder = op.pretrain(plan, cdm, tmp_path / "my encoder")
    seen = pd.read_parquet(encoder / "patients/pretraining.parquet")["person_id"]
    borrowing = {"options.proq-bert": {"encoder": str(encoder), "hidden": 64}, "split": split, "seed": 0}
    borrowing = op.load_study(plan, borrowing | {"repeats": 2})
    drawn = op.cohort(borrowing, cdm, tmp_path / "labels").query("split == 'test'")["person_id"]
    run = op.run(borrowing, cdm, tmp_path / "run")
    assert set(run.predictions.query("split == 'test'")["person_id"]) == set(drawn) - set(seen)
    assert f"pre-trained on {drawn.isin(seen).sum()} of the patients drawn for testing" in report_of(run)
    assert not pd.read_parquet(run.path / "patients/repeats.parquet")["person_id"].isin(seen).any()
    assert "hidden 16" in report_of(run)
    assert not any(b"my encoder" in path.read_bytes() for path in run.path.rglob("*.*") if path.is_file())

    encoder.rename(tmp_path / "replaced")
    op.pretrain(op.load_study(plan, {"options.proq-bert.pretrain_epochs": 1}), cdm, encoder)
    with pytest.raises(op.UserError, match="other settings or data"):
        op.run(borrowing, cdm, tmp_path / "run")


def test_patients_with_no_care_site_are_not_external(tmp_path):
    clinic = Clinic(300)
    clinic.tables["person"].loc[:99, "care_site_id"] = [pd.NA, 0] * 50
    labels = op.cohort(
        study(split={"use": "site", "development": [1]}), clinic.write(tmp_path / "cdm"), tmp_path / "out"
    )
    assert (labels["split"] == "external").tolist() == (clinic.tables["person"]["care_site_id"].fillna(0) == 2).tolist()


def test_the_order_of_overrides_does_not_matter():
    overrides = [
        "split.development=[2]",
        "split.use=site",
        "outcome.use=cohort-table",
        "outcome.cohort_definition_id=2",
    ]
    (resolved,) = {op.load_study("ckd-demo", order).to_toml() for order in itertools.permutations(overrides)}
    assert re.search(r"development = \[\s*2", resolved)


def test_sicker_patients_are_validated_and_one_models_lack_stops_no_other(kidney_run, tmp_path):
    cdm = Clinic(400, 1, egfr=15).write(tmp_path / "cdm")  # it has neither creatinine nor uACR
    again = op.validate(kidney_run.path, cdm, tmp_path / "again")
    assert "last-egfr" in set(again.predictions["model"])
    assert "kfre" not in set(again.predictions["model"])
    assert re.search(r"covers only \d+% of the common inputs of kfre-8, so it gives no risks", report_of(again))
    assert "put down to other patients" in report_of(again)
    lacking = op.predict(kidney_run.path, cdm).unscored.query("model == 'kfre'")
    assert lacking["reason"].tolist() == ["this CDM lacks the model's inputs"] * 400


def test_a_wrong_unit_stops_a_model(kidney_run, tmp_path):
    clinic = Clinic(300, 1, rate=0.15)
    cdm = clinic.lab(UACR, clinic.hazard * 1e5 / 8.84).write(tmp_path / "cdm")  # mg/mmol, labelled as mg/g
    with pytest.raises(op.UserError, match="in another unit: LAB:uacr"):
        op.predict(kidney_run.path / "models/kfre", cdm)
    sicker = Clinic(300, 1, rate=0.15, egfr=16)
    cdm = sicker.lab(UACR, sicker.hazard * 1e5 * 8.84).write(tmp_path / "sicker")  # as large a shift, beside a low eGFR
    assert len(op.predict(kidney_run.path / "models/kfre", cdm).risks) == 300


def test_the_report_says_what_was_compared_and_when(kidney_run):
    text, index = report_of(kidney_run), kidney_run.labels["index_time"]
    assert "is the best of 2 models, by ROC-AUC at 730 days" in text
    assert "unscored: kfre. kfre-8 scored nobody." in text
    assert f"Index dates ran from {index.min():%B %Y} to {index.max():%B %Y}." in text
    assert "on or after 1 April 2018 were the test set" in text
    assert "Death was a competing event" in text
    assert "The risks from kfre and kfre-8 were not recalibrated." in text
    cards = {name: (kidney_run.path / "models" / name / "README.md").read_text() for name in KIDNEY_MODELS}
    assert [name for name, card in cards.items() if "weights were fitted" in card] == ["logistic"]


def test_net_benefit_is_at_common_thresholds_on_common_patients(kidney_run):
    rows = kidney_run.predictions.query("split == 'test'").pivot(index="person_id", columns="model", values="risk")
    rows = rows.dropna().assign(**{"treat all": 1.0})
    labels = op.Labels.of(kidney_run.labels.set_index("person_id").loc[rows.index])
    found = pd.read_csv(kidney_run.path / "patients/thresholds.csv").query("metric == 'net_benefit'")
    assert len(found) == 4 * 6
    for row in found.itertuples():
        gain = np.where(labels.case(730), 1, -row.threshold / (1 - row.threshold)) * (rows[row.model] >= row.threshold)
        assert row.value == pytest.approx(np.average(gain, weights=labels.ipcw_weights(730)), abs=1e-7)


def test_a_study_that_drops_the_censored_shows_the_numbers_analysed(tmp_path):
    clinic = Clinic(700, losses=0.6)
    cdm = clinic.cohort(1, 30, clinic.ids % 2 == 0).write(tmp_path / "cdm")
    run = op.run(study(censored="drop", **{"split.test": 0.3}), cdm, tmp_path / "run")
    known = run.labels[op.Labels.of(run.labels).known(365)]
    public = run.metrics.query("split == 'test'").set_index("metric")["value"]
    tested = known.query("split == 'test'")["person_id"]
    assert public[["patients", "samples"]].tolist() == [tested.nunique(), len(tested)]
    assert f"That left {known['person_id'].nunique()} patients, with about" in report_of(run)
    assert "are dropped at that horizon" in report_of(run)


def test_calibration_is_not_called_sound_on_few_events(tmp_path):
    run = op.run(study(resamples=200), Clinic(600).write(tmp_path / "cdm"), tmp_path / "run")
    assert f"too few events to judge calibration: {exact(run, 'events').item():.0f}," in report_of(run)


def test_the_equations_use_the_cohorts_source_of_egfr_and_empty_outcome_sets_are_named(tmp_path):
    clinic = Clinic(600, egfr=35)
    clinic.lab(CREATININE, 2.5).lab(UACR, 100.0).tables["person"][["year_of_birth", "gender_concept_id"]] = (
        1950,
        op.MALE,
    )
    outcomes = clinic.tables["cohort"].query("cohort_definition_id == 2").set_index("subject_id")["cohort_start_date"]
    had = np.isin(clinic.ids, outcomes.index)
    clinic.condition(193782, had, (outcomes.reindex(clinic.ids) - clinic.entry).dt.days.fillna(0).to_numpy())
    keys = {"horizons": [730], "resamples": 20, "cohort": {"persistence_days": 0, "egfr": "recomputed"}}
    run = op.run(op.load_study("ckd", keys), clinic.write(tmp_path / "cdm"), tmp_path / "run", models=["kfre"])
    assert run.predictions["risk"].std() < 0.1 * run.predictions["risk"].mean()  # they differ only in reported eGFR
    assert exact(run, "roc_auc", "train").item() < 0.6
    listed = re.search("match no usable record here: (.*?)\\.", report_of(run))[1]
    assert "kidney_transplant_procedure" in listed
    assert "esrd" not in listed


def test_a_stray_quotation_mark_is_not_taken_for_a_full_disk(tmp_path):
    cdm = TinyCdm().person(1).lab(1, "egfr", "2020-01-01", 40).write(tmp_path / "quota")
    with (cdm / "measurement.csv").open("a") as file:
        file.write('1,1619025,"2020-01-02"x,,40,720870\n')
    message = command("cohort", "ckd", "--cdm", cdm, "--out", tmp_path / "out", fails=True).stderr
    assert re.search(r"measurement.csv, line 3.*quotation mark", message)
