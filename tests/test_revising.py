"""A finished run takes more models, other thresholds and repeats, and is never lost on the way."""

import logging
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from cdms import EGFR, HEMOGLOBIN, Clinic, report_of, study
from omop_prognosis.cdm.view import open_cdm
from omop_prognosis.disclosure.metrics import publishable, publishable_stability
from omop_prognosis.evaluation.assess import assess
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.evaluation.stability import Repeat, metrics_by_repeat, stability
from omop_prognosis.pipeline.cohort import label_cohort
from omop_prognosis.pipeline.dataset import read_study_data
from omop_prognosis.pipeline.repeats import further_splits
from omop_prognosis.report.page import Reports
from omop_prognosis_tabular.ensemble import Ensemble

FIRST = {
    "models": ["cox", "last-egfr", "ensemble"],
    "split": {"use": "cv", "folds": 2},
    "features": {"use": "named", "predictors": ["age", "egfr"]},
    "thresholds": [0.1],
}
REVISED = FIRST | {"models": ["cox", "last-egfr", "logistic", "ensemble"], "thresholds": [0.2, 0.3], "reference": "cox"}


@pytest.fixture(scope="module", autouse=True)
def without_figures():
    """They take most of a small run's time, and the tutorial's test draws them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reports, "_picture", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    return Clinic(500).write(tmp_path_factory.mktemp("revising") / "cdm")


@pytest.fixture(scope="module")
def first(cdm, without_figures):
    return op.run(study(**FIRST), cdm, cdm.parent / "first").path


@pytest.fixture
def out(first, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    return Path(shutil.copytree(first, tmp_path / "run"))


def results_in(folder):
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not {"fits", "work"} & set(name.parts)}


def fitted_in(caplog):
    names = [message.split()[1].strip(",.") for message in caplog.messages if message.startswith("Fitting")]
    caplog.clear()
    return set(names)


def crash(*_):
    raise KeyboardInterrupt


def test_a_revision_that_is_cut_short_loses_nothing_and_ends_as_a_fresh_run_would(cdm, out, caplog, monkeypatch):
    (out / "models/ensemble/mine.txt").write_text("mine")
    before = results_in(out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("omop_prognosis.report.findings.Findings.summary", crash)
        op.run(study(**REVISED), cdm, out)
    assert fitted_in(caplog) == {"logistic", "ensemble"}
    assert results_in(out) == before

    def move(source, target, move=Path.replace):
        return crash() if target == out / "metrics.csv" else move(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", move)
        op.run(study(**REVISED), cdm, out)
    with pytest.raises(op.UserError, match="Let `run` finish"):
        op.predict(out, cdm)
    with pytest.raises(op.UserError, match="a change in `seed`"):
        op.run(study(**REVISED, seed=1), cdm, out)
    assert not fitted_in(caplog)

    revised, fresh = results_in(out), results_in(op.run(study(**REVISED), cdm, out.parent / "fresh").path)
    assert revised.pop(Path("models/ensemble/mine.txt")) == b"mine"
    assert set(revised) == set(fresh)
    # The copies of an ensemble's members keep the thresholds of their day, which nothing reads.
    assert [name for name in fresh if fresh[name] != revised[name] and "ensemble" not in name.parts] == []
    assert op.load_model(out / "models/ensemble").study.design.thresholds == (0.2, 0.3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"horizons": [400]}, "a change in `horizons`"),
        ({"options.cox.penalty": "lasso"}, "a change in the options of cox"),
        ({"models": ["cox", "logistic"]}, "lose last-egfr and ensemble.*--models cox,last-egfr,ensemble,logistic"),
        ({}, "a change in the data"),
    ],
)
def test_a_revision_is_refused_if_a_fit_would_be_stale_or_lost(cdm, out, change, message):
    source = cdm if change else Clinic(500).lab(EGFR, 20, np.arange(500) == 7).write(out.parent / "cdm")
    before = results_in(out)
    with pytest.raises(op.UserError, match=message):
        op.run(study(**REVISED | change), source, out)
    assert results_in(out) == before


class Pupil(Ensemble):
    """Like a sequence model, it pre-trains and learns from a teacher that the study need not list."""

    def requires(self, others):
        return ["cox"]

    @property
    def pretrains(self):
        return True

    def fit(self, task, folders):
        assert set(task.pretraining.samples["person_id"]) == set(task.timelines.samples["person_id"][~task.validation])
        return super().fit(task, folders)


class Pupils:
    @op.hookimpl
    def register_models(self):
        return {"pupil": Pupil}


def test_a_teacher_is_kept_and_each_repeat_pretrains_on_its_own_training_patients(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    clinic = Clinic(500).lab(HEMOGLOBIN, 12, days=20)  # after the cutoff, where only pre-training reads
    cdm = clinic.write(tmp_path / "cdm")
    plan = op.load_study(study(features=FIRST["features"], repeats=2), registry=op.Registry(Pupils()))
    for models, fitted in (([], {"last-egfr"}), (["pupil"], {"cox", "pupil"}), (["pupil", "cox"], set())):
        op.run(plan, cdm, tmp_path / "run", models=["last-egfr", *models])
        assert fitted_in(caplog) == fitted
    later = clinic.lab(HEMOGLOBIN, 9, days=21).write(tmp_path / "later")
    with pytest.raises(op.UserError, match="a change in the records of other dates that pupil learnt from"):
        op.run(plan, later, tmp_path / "run", models=["last-egfr", "pupil", "cox"])


def test_the_hash_of_a_cohorts_records_does_not_depend_on_the_batches(cdm, monkeypatch):
    def fingerprint():
        with open_cdm(cdm, None, study().catalogue) as view:
            timelines = read_study_data(label_cohort(study(), view), None).timelines()
            return timelines.fingerprint(), len(list(timelines.map(len)))

    whole, batches = fingerprint()
    monkeypatch.setattr("omop_prognosis.timeline.store.BLOCK_ROWS", 300)
    assert fingerprint()[0] == whole
    assert fingerprint()[1] > batches


def test_a_repeat_is_the_run_with_the_next_seed_and_can_be_taken_back(cdm, first, out, caplog):
    run = op.run(study(**FIRST, repeats=3), cdm, out)
    pd.testing.assert_frame_equal(run.predictions, op.Run(first).predictions)
    risks = pd.read_parquet(out / "patients/repeats.parquet").query("model == 'cox'")
    second = op.run(study(**FIRST | {"models": ["cox"], "seed": 1}), cdm, out.parent / "second")
    np.testing.assert_array_equal(risks.query("repeat == 2")["risk"], second.predictions["risk"])

    found = run.tables["stability"].query("model == 'cox'").set_index("metric")
    pairs = list(combinations(risks.pivot(index="person_id", columns="repeat", values="risk").to_numpy().T, 2))
    assert found["value"]["risk_change"] == pytest.approx(np.mean([abs(a - b) for a, b in pairs]))
    assert found["value"]["flag_change"] == pytest.approx(np.mean([(a >= 0.1) != (b >= 0.1) for a, b in pairs]))
    aucs = run.tables["repeats"].query("model == 'cox' and metric == 'roc_auc'")["value"]
    assert aucs.iloc[1] == pytest.approx(second.tables["metrics"].query("metric == 'roc_auc'")["value"].item())
    assert found.loc["roc_auc", ["value", "sd", "min", "max"]].tolist() == pytest.approx(
        aucs.agg(["mean", "std", "min", "max"]).tolist()
    )
    assert "The split and the training were done 3 times" in report_of(run)

    caplog.clear()
    op.run(study(**FIRST), cdm, out)
    assert not fitted_in(caplog)
    assert results_in(out) == results_in(first)


@pytest.mark.parametrize("split", [{"use": "site"}, {"use": "time", "date": "2018-01-01"}])
def test_a_repeat_keeps_the_patients_that_a_site_or_date_holds_out(cdm, split):
    with open_cdm(cdm, None, study().catalogue) as view:
        cohort = label_cohort(study(split=split, repeats=2, horizons=[180]), view)
        (again,) = (one.labels["split"] for one in further_splits(cohort, {}))
    held_out, before = "external" if split["use"] == "site" else "test", cohort.labels["split"]
    assert (again == held_out).equals(before == held_out)
    assert not again.equals(before)


def test_stability_counts_only_held_out_patients_and_hides_a_handful():
    design, ids = study(thresholds=[0.3, 0.5]).design, np.arange(400)
    labels = pd.DataFrame({"person_id": ids, "days": np.where(ids % 4, 999, 9), "split": "test"})
    labels["status"] = np.where(ids % 4, "censored", "event")
    risk = np.linspace(0.1, 0.45, 400)

    def repeat(risks, split):
        return Repeat(
            labels.assign(split=split), [Scores("a", 365, labels.index, risks[:, None], risks[:, None], [True])]
        )

    moved = np.where(ids < 100, 0.99, risk + np.where(ids >= 397, 0.1, 0.02))
    repeats = [repeat(risk, "test"), repeat(moved, np.where(ids < 100, "train", "test"))]
    metrics = publishable(assess(design, labels, labels[[]], repeats[0].scores)).metrics
    exact = stability(design, repeats, metrics_by_repeat(design, repeats))
    assert exact.query("metric == 'risk_change'")["value"].item() == pytest.approx((297 * 0.02 + 3 * 0.1) / 300)
    assert exact.query("threshold == 0.5")["value"].item() == pytest.approx(3 / 300)
    public = publishable_stability(exact, metrics.assign(suppressed=metrics["metric"] == "brier"))
    hidden = public[public[["value", "sd", "min", "max"]].isna().all(axis=1)].fillna({"threshold": 0})
    assert {("brier", 0), ("flag_change", 0.5)} == set(zip(hidden["metric"], hidden["threshold"], strict=True))
