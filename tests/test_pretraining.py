"""Forecasting, landmarks, the stages of fine-tuning, and encoders of the whole hospital."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import omop_prognosis as op
from cdms import EGFR, FEW_EPOCHS, Clinic, exact, study
from omop_prognosis.cli import app
from omop_prognosis.testing import TinyCdm, timelines_of
from omop_prognosis.training import IGNORED

QUICK_ENCODER = {"layers": 1, "hidden": 16, "pretrain_epochs": 1, "pretraining_samples": 500}


def with_history(size, **keys):
    clinic = Clinic(size, **keys)
    return clinic.lab(EGFR, clinic.egfr + 4, days=-300).lab(EGFR, clinic.egfr + 2, days=-100)


def task_of(timelines, labels=None, horizon=400):
    nobody, plan = np.zeros(len(timelines), bool), study(horizons=[horizon])
    parts = {"timelines": timelines, "pretraining": timelines.within(None), "labels": labels, "validation": nobody}
    return SimpleNamespace(study=plan, seed=0, horizons=plan.design.horizons, **parts)


def test_forecasts_are_of_what_became_known_after_each_cutoff(tmp_path):
    cdm, random, records = TinyCdm(), np.random.default_rng(0), {}
    for person in range(1, 61):
        cdm.person(person)
        days = np.sort(random.choice(300, 6, replace=False))
        times = pd.Timestamp("2020-01-01 12:00") + pd.to_timedelta(days, "D")
        records[person] = pd.Series(random.uniform(0.5, 3, 6).round(1), times)
        for time, value in records[person].items():
            cdm.lab(person, "creatinine", str(time), value)
    with timelines_of(cdm.write(tmp_path), dict.fromkeys(records, "2021-01-01")) as found:
        recipe = study().model("proq-bert").recipe(op.Registry())
        tokenizer = recipe.tokenizer.fit(found)
        timelines, columns = recipe.objective.examples(task_of(found), tokenizer, held_out=False)
    span, scale = pd.Timedelta(days=tokenizer.state["span"]), tokenizer.state["scales"]["LAB:creatinine"]
    assert len(timelines) == 60 * 5
    for sample, labels in zip(timelines.samples.itertuples(), columns["labels"], strict=True):
        cutoff, own = pd.Timestamp(sample.cutoff_time, unit="s"), records[sample.person_id]
        later = own[own.index > cutoff]
        interval = sum(later.index[0] - cutoff > share * span for share in (1 / 16, 1 / 4, 1))
        scores = np.interp(later[later.index <= cutoff + span], *scale)
        values = [scores[0], scores[-1], scores.mean()] if len(scores) else [IGNORED] * 3
        np.testing.assert_allclose(labels, [*([0] * interval + [1, IGNORED, IGNORED])[:3], *values], atol=1e-3)


def test_landmarks_are_within_time_at_risk_and_chosen_without_the_future(tmp_path):
    cdm, start = TinyCdm(), pd.Timestamp("2020-01-01 12:00")
    for person in (1, 2):
        cdm.person(person)
        for day in (-50, 0, 10, 25, 30, 45, 70, 200):
            cdm.lab(person, "egfr", str(start + pd.Timedelta(days=day)), 50)
    with timelines_of(cdm.write(tmp_path), dict.fromkeys((1, 2), "2021-01-01")) as whole:
        entry = whole.earlier(np.arange(2), np.full(2, int(start.timestamp())))
        task = task_of(entry, op.Labels(np.array([50.0, 100.0]), np.array([True, False]), np.zeros(2, bool)))
        task.pretraining = whole
        timelines, labels = op.landmarks(task, 1000)
    days = (timelines.samples["cutoff_time"] - start.timestamp()) / op.DAY
    assert list(zip(timelines.samples["person_id"], days, labels.days, labels.event, strict=True)) == [
        *((1, day, 50 - day, True) for day in (25, 45)),
        *((2, day, 100 - day, False) for day in (25, 45, 70)),
    ]


@pytest.mark.parametrize("misleading", [False, True])
def test_xgboost_keeps_landmarks_only_if_they_help(misleading, tmp_path):
    """Later results either tell the same story as those at entry, or the opposite one."""
    clinic = Clinic(500, rate=0.1, effect=1.5)
    for day in range(40, 1500, 120):
        clinic.lab(EGFR, (45**2 / clinic.egfr).round() if misleading else clinic.egfr, days=day)
    plan = study(models=["xgboost"], lookbacks=[30], options={"xgboost": {"candidates": 1}})
    run = op.run(plan, clinic.write(tmp_path / "cdm"), tmp_path / "run")
    (note,) = op.load_model(run.path / "models/xgboost").fitted.notes
    assert ("were dropped" in note) == misleading
    assert exact(run, "roc_auc").item() > 0.7


def test_a_stage_that_harms_is_undone(tmp_path):
    options = FEW_EPOCHS | {"learning_rate": 30}
    plan = study(models=["proq-bert"], options={"proq-bert": options})
    run = op.run(plan, Clinic(500, effect=1.5).write(tmp_path / "cdm"), tmp_path / "run")
    assert "'fine-tuning' did not help" in (run.path / "models/proq-bert/README.md").read_text()
    assert exact(run, "roc_auc").item() > 0.7  # that of the linear probe


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    return with_history(700).write(tmp_path_factory.mktemp("pretraining") / "cdm")


@pytest.mark.parametrize("split", ["random", "site"])
def test_an_encoder_of_the_whole_hospital_needs_no_outcome_and_costs_no_test_patient(split, cdm, tmp_path):
    bare = shutil.copytree(cdm, tmp_path / "bare", ignore=shutil.ignore_patterns("cohort*"))
    keys = [f"split.use={split}", *(f"options.proq-bert.{key}={value}" for key, value in QUICK_ENCODER.items())]
    arguments = ["pretrain", "--cdm", bare, "--out", (encoder := tmp_path / "encoder")]
    app([*map(str, arguments), *(word for key in keys for word in ("--set", key))], standalone_mode=False)
    assert [epoch["stage"] for epoch in json.loads((encoder / "training.json").read_text())["history"]] == [
        "pre-training"
    ]
    assert sorted(path.name for path in (encoder / "patients").glob("*.parquet")) == ["pretraining.parquet"]
    seen = set(pd.read_parquet(encoder / "patients/pretraining.parquet")["person_id"])
    shutil.rmtree(encoder / "patients")  # as it comes from a hub

    def labels(name, **keys):
        options = {"proq-bert": FEW_EPOCHS | {"encoder": str(encoder)}}
        return op.run(study(models=["proq-bert"], options=options, **keys), cdm, tmp_path / name).labels

    same = labels("same", split={"use": split})
    assert len(same) == 700
    assert seen == set(same.query("split in ('train', 'validation')")["person_id"])
    tested = labels("other", seed=1, split={"test": 0.5}).query("split == 'test'")["person_id"]
    assert len(tested) > 30 and not tested.isin(seen).any()


def test_such_an_encoder_embeds_everyone_at_their_last_record(tmp_path):
    clinic = with_history(200, deaths=0.3)
    cdm, plan = clinic.write(tmp_path / "cdm"), op.load_study("whole-hospital", {"options.proq-bert": QUICK_ENCODER})
    encoder = op.pretrain(plan, cdm, tmp_path / "encoder")
    found = op.embed(encoder, cdm)
    assert found["cutoff_time"].dt.normalize().tolist() == clinic.day(-3).tolist()
    assert np.stack(found["embedding"]).std(axis=0).min() > 0
    dead = clinic.tables["death"].query("death_date <= '2018-01-01'")["person_id"]
    then = op.embed(encoder, cdm, as_of="2018-01-01")
    assert len(dead) and set(then["person_id"]) == set(clinic.ids) - set(dead)
    assert then["cutoff_time"].max() < pd.Timestamp("2018-01-02")
    with pytest.raises(op.UserError, match="has no outcome"):
        op.run(plan, cdm, tmp_path / "run")


def test_the_default_size_suits_the_machine(monkeypatch):
    def sizes(name):
        return [op.load_study(name).model(model).resolved()["size"] for model in ("proq-bert-paper", "cehr-bert")]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (sizes("ckd"), sizes("ckd-paper")) == (["laptop"] * 2, ["paper"] * 2)
    small = op.load_study("ckd").model("proq-bert").shape
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert sizes("ckd") == ["paper"] * 2
    assert op.load_study("ckd").model("proq-bert").shape.hidden > small.hidden


@pytest.mark.slow
def test_proq_bert_reads_an_order_that_its_teacher_cannot_see(tmp_path):
    cdm = op.simulate(6000, tmp_path / "cdm", scenario="close-order")
    options = {"xgboost": {"candidates": 1}, "proq-bert": {"size": "laptop", "pretraining_samples": 4000}}
    plan = study(models=list(options), options=options, split={"test": 0.3}, features={"max_codes": 20})
    scores = exact(op.run(plan, cdm, tmp_path / "run"), "roc_auc").droplevel("horizon")
    assert scores["xgboost"] < 0.58 < 0.7 < scores["proq-bert"], scores


@pytest.mark.slow
def test_cehr_bert_finds_a_code_in_the_middle_of_a_record(tmp_path):
    clinic = Clinic(2000, rate=0.05, effect=0, deaths=0.1)
    for day in range(-350, 0, 35):
        clinic.condition(clinic.random.integers(100, 160, 2000), days=day)
    has = clinic.random.random(2000) < 0.3
    clinic.condition(77, has, days=-170).cohort(2, 100, has & (clinic.random.random(2000) < 0.5))
    plan = study(models=["cehr-bert"], horizons=[180, 365], options={"cehr-bert": {"size": "laptop"}})
    assert (exact(op.run(plan, clinic.write(tmp_path / "cdm"), tmp_path / "run"), "roc_auc") > 0.75).all()
