import json
import os
import re
import shutil
import stat
import subprocess
import sys
from datetime import date

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from cdms import FEW_EPOCHS, Clinic, study
from conftest import QUICK, command, rewrite, shared
from hub_server import TOKEN, revision, running_hub
from omop_prognosis.testing import TinyCdm
from stored_risks import STORED

pytestmark = pytest.mark.slow

KEY = ["person_id", "model", "horizon"]


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "hf_home") as server:
        yield server


def assert_same_risks(found, wanted):
    both = found.merge(wanted, on=KEY)
    assert len(both) == len(wanted) > 0
    np.testing.assert_allclose(both["risk_x"], both["risk_y"], atol=1e-5)


def test_push_then_load_by_id_gives_the_same_risks(hub, every_model, hospital, tmp_path):
    model = shutil.copytree(every_model.path / "models/ensemble", tmp_path / "ensemble")
    for stray in ("predictions.json", "training_args.bin"):
        (model / stray).write_text("not for the hub")
    listed = command("push", model, "ward/ckd", "--dry-run", env=hub.env).stdout.split()[4:]
    assert not hub.requests
    command("push", model, "ward/ckd", env=hub.env)
    repo = hub.repos["ward/ckd"]
    assert repo["private"]
    assert sorted(repo["files"]) == listed
    assert not any(b"not for the hub" in data or TOKEN.encode() in data for data in repo["files"].values())
    assert b"not a medical device" in repo["files"]["README.md"]

    command("predict", "ward/ckd", "--cdm", hospital, "--out", tmp_path / "risks.parquet", env=hub.env)
    assert_same_risks(pd.read_parquet(tmp_path / "risks.parquet"), every_model.predictions.query("model == 'ensemble'"))
    assert stat.S_IMODE((tmp_path / "risks.parquet").stat().st_mode) == 0o600

    command("push", every_model.path / "models/kfre", "ward/ckd", env=hub.env)
    assert sorted(repo["files"]) == ["README.md", "bundle.json", "study.toml"]


def test_push_refuses_a_public_repo_a_bad_token_and_a_dropped_connection(hub, every_model):
    model = every_model.path / "models/lasso"
    hub.repos["ward/open"] = {"private": False, "files": {}}
    assert "public repo" in command("push", model, "ward/open", env=hub.env, fails=True).stderr
    assert [path for _, path in hub.requests] == ["/api/repos/create", "/api/models/ward/open"]
    command("push", model, "ward/open", "--public", env=hub.env)
    assert hub.repos["ward/open"]["files"]

    refused = command("push", model, "ward/new", env=hub.env | {"HF_TOKEN": "hf_secret"}, fails=True).stderr
    assert "refused the token" in refused
    assert "hf_secret" not in refused
    hub.drop = "/commit"
    assert "try again" in command("push", model, "ward/new", env=hub.env, fails=True).stderr
    assert not hub.repos["ward/new"]["files"]


def test_the_papers_form_loads_from_the_hub_with_stock_transformers_alone(hub, every_model):
    command("push", every_model.path / "models/proq-bert-paper", "ward/paper", env=hub.env)
    program = """
import sys
sys.modules["omop_prognosis"] = None
from transformers import AutoModelForSequenceClassification, AutoTokenizer
text = "[CLS] [MALE] [SEP] [AGE_70] [LAB] LAB:egfr [Q1]"
inputs = AutoTokenizer.from_pretrained("ward/paper")(text, return_tensors="pt")
model = AutoModelForSequenceClassification.from_pretrained("ward/paper")
print(type(model).__name__, model.config.id2label[1], list(model(**inputs).logits.shape), 1 in inputs["input_ids"])
"""
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | hub.env, capture_output=True, text=True)
    assert done.stdout.strip() == "BertForSequenceClassification event by day 1460 [1, 2] False", done.stderr


def test_patients_are_recognised_from_a_hub_id_although_no_id_was_sent(hub, tmp_path):
    home = Clinic(600).write(tmp_path / "home")
    plan = study(models=["proq-bert"], seed=1, **{"options.proq-bert": FEW_EPOCHS})
    encoder = op.pretrain(plan, home, tmp_path / "encoder")
    labels, seen = op.Run(encoder).labels, pd.read_parquet(encoder / "patients/pretraining.parquet")["person_id"]
    assert set(labels["split"][labels["person_id"].isin(seen)]) == {"train", "validation"}
    command("push", encoder, "ward/encoder", env=hub.env)
    assert not any("patients" in name for name in hub.repos["ward/encoder"]["files"])

    (tmp_path / "study.toml").write_text(op.load_study(plan, {"seed": 0, "split.test": 0.4}).to_toml())
    arguments = ["--cdm", home, "--out", tmp_path / "run", "--set", "options.proq-bert.encoder=ward/encoder"]
    command("run", tmp_path / "study.toml", *arguments, env=hub.env)
    tested = op.Run(tmp_path / "run").labels.query("split == 'test'")["person_id"]
    assert len(tested) > 30
    assert not tested.isin(seen).any()
    assert f"ward/encoder@{revision(hub.repos['ward/encoder']['files'])}" in (tmp_path / "run/study.toml").read_text()

    command("push", tmp_path / "run/models/proq-bert", "ward/model", env=hub.env)
    command("validate", "ward/model", "--cdm", home, "--out", tmp_path / "again", env=hub.env)
    assert (
        not op.Run(tmp_path / "again")
        .labels["person_id"]
        .isin(labels["person_id"][~labels["person_id"].isin(tested)])
        .any()
    )


def test_a_hub_id_never_serves_an_earlier_push_unasked_and_outputs_name_the_commit(hub, tmp_path):
    cdm = Clinic(300).write(tmp_path / "cdm")
    commits, arguments = [], ["--cdm", cdm, "--out", tmp_path / "risks.csv"]
    for horizon in (300, 400):
        run = op.run(study(horizons=[horizon]), cdm, tmp_path / str(horizon))
        command("push", run.path / "models/last-egfr", "ward/ckd", env=hub.env)
        commits.append(f"ward/ckd@{revision(hub.repos['ward/ckd']['files'])}")
    for name, wanted in (("ward/ckd", [400, commits[1]]), (commits[0], [300, commits[0]])):
        command("predict", name, *arguments, env=hub.env)
        assert pd.read_csv(tmp_path / "risks.csv")[["horizon", "revision"]].iloc[0].tolist() == wanted
    expired = hub.env | {"HF_TOKEN": "hf_expired"}
    assert "refused the token" in command("predict", "ward/ckd", *arguments, env=expired, fails=True).stderr
    command("validate", commits[0], "--cdm", cdm, "--out", tmp_path / "again", env=hub.env)
    assert all(commits[0] in (tmp_path / "again" / name).read_text() for name in ("report.html", "run.json"))


@pytest.mark.parametrize("name", ["ensemble", "proq-bert"])
def test_a_damaged_or_swapped_file_is_refused_by_name(name, every_model, tmp_path):
    model = shutil.copytree(every_model.path / "models" / name, tmp_path / "model")
    manifest = op.load_model(model).manifest
    assert {"omop-prognosis", "torch", "xgboost"} <= set(manifest.versions)
    for file in manifest.files:
        whole = (model / file).read_bytes()
        for damaged in (whole[: len(whole) // 2], whole[:-9] + b"\1" * 9):
            (model / file).write_bytes(damaged)
            for step in (op.load_model, lambda model: op.push(model, "ward/ckd", dry_run=True)):
                with pytest.raises(op.UserError, match=re.escape(f"{file} is damaged")):
                    step(model)
        (model / file).write_bytes(whole.replace(b"\n", b"\r\n") if file.endswith(".toml") else whole)
    assert op.load_model(model).name == name  # Git's line ends are no damage


def test_a_bundle_of_format_1_is_checked_as_far_as_can_be_and_sends_no_local_path(hub, tmp_path):
    model = shutil.copytree(STORED[0] / "models/proq-bert", tmp_path / "model")
    text = (model / "study.toml").read_text()
    (model / "study.toml").write_text(
        text.replace("[options.proq-bert]", '[options.proq-bert]\nencoder = "/home/me/mine"')
    )
    assert "exact values" in command("push", model, "ward/old", "--public", env=hub.env, fails=True).stderr
    command("push", model, "ward/old", env=hub.env)
    assert b'encoder = "(a local folder)"' in hub.repos["ward/old"]["files"]["study.toml"]
    for file in ("model.safetensors", "config.json"):
        os.truncate(model / file, 200)
        with pytest.raises(op.UserError, match=f"{file} is damaged"):
            op.load_model(model)


def test_a_newer_format_or_a_missing_plugin_says_what_to_install(every_model, tmp_path):
    model = shutil.copytree(every_model.path / "models/lasso", tmp_path / "lasso")
    manifest = json.loads((model / "bundle.json").read_text())
    for change, message in (
        ({"format": manifest["format"] + 1, "novelty": 1}, "Install a newer release"),
        ({"packages": {"cohort/sepsis": "acme-sepsis"}}, "Install the package acme-sepsis"),
        ({"files": ["../../secret.json"]}, "lacks"),
    ):
        (model / "bundle.json").write_text(json.dumps(manifest | change))
        with pytest.raises(op.UserError, match=message):
            op.load_model(model)


def in_si_units(name, frame):
    if name == "measurement":
        changes = [(3016723, 8840, 8749, 88.4), (3013682, 8840, 8753, 1 / 2.801), (3004501, 8840, 8753, 1 / 18.016)]
        for concept, unit, si_unit, factor in [*changes, (3020460, 8840, 8751, 10), (3024561, 8713, 8636, 10)]:
            rows = ((frame["measurement_concept_id"] == concept) & (frame["unit_concept_id"] == unit)).fillna(False)
            frame.loc[rows, "value_as_number"] *= factor
            frame.loc[rows, "unit_concept_id"] = si_unit
    return frame


@pytest.mark.parametrize("source", ["simulated", "data/covid_montefiore"])
def test_a_pushed_covid_model_gives_the_same_risks_in_si_units(source, hub, hospital, covid_run, tmp_path):
    cdm, run = hospital, covid_run
    if source != "simulated":
        cdm = shared(source)
        run = op.run(
            op.load_study("covid", {"split.development": [1], "split.folds": 2}),
            cdm,
            tmp_path / "run",
            models=["xgboost"],
        )
    command("push", run.path / "models/xgboost", "ward/covid", env=hub.env)
    converted = rewrite(cdm, tmp_path / "si", in_si_units)
    command("validate", "ward/covid", "--cdm", converted, "--out", tmp_path / "out", env=hub.env)
    found = op.Run(tmp_path / "out")
    assert set(found.predictions["split"]) == {"external"}
    assert_same_risks(found.predictions, run.predictions.query("model == 'xgboost' and split == 'external'"))
    assert pd.read_csv(tmp_path / "out/coverage.csv")["finding"].tolist() == ["unknown-token share"]


def test_validate_reports_what_the_site_lacks_and_a_site_file_mends_it(covid_run, hospital, tmp_path):
    def change(name, frame):
        if name == "measurement":
            frame.loc[frame["measurement_concept_id"] == 3013682, "measurement_concept_id"] = 2_000_000_007
            frame.loc[frame["measurement_concept_id"] == 3020460, "value_as_number"] /= 10
        return frame.head(0) if name == "concept_ancestor" else frame

    cdm, model = rewrite(hospital, tmp_path / "cdm", change), covid_run.path / "models/lasso"
    for site, wanted in ((None, {"missing", "shifted"}), (op.Site(local_codes={"bun": [2_000_000_007]}), {"shifted"})):
        findings = pd.read_csv(
            op.validate(model, cdm, tmp_path / str(len(wanted)), site).path / "coverage.csv"
        ).dropna()
        assert dict(zip(findings["finding"], findings["input"], strict=True)) == {
            finding: {"missing": "LAB:bun", "shifted": "LAB:crp"}[finding] for finding in wanted
        }
    bare = rewrite(
        hospital,
        tmp_path / "bare",
        lambda name, frame: frame[frame["value_as_number"].isna()] if name == "measurement" else frame,
    )
    for step in (op.validate, op.predict):
        with pytest.raises(op.UserError, match="covers only 0%"):
            step(model, bare, tmp_path / "refused.csv")


def test_validating_a_run_leads_with_the_model_that_it_chose(covid_run, partner, tmp_path):
    def headline(run):
        return re.search(r"\S+ is the best of 2 models", (run.path / "report.html").read_text())[0]

    assert headline(op.validate(covid_run.path, partner, tmp_path)) == headline(covid_run)


def test_recalibration_is_judged_on_other_patients(every_model, tmp_path):
    model = shutil.copytree(every_model.path / "models/last-egfr", tmp_path / "model")
    manifest = json.loads((model / "bundle.json").read_text())
    for curve in manifest["calibration"]["sigmoid"]:
        curve["intercept"] += 2
    (model / "bundle.json").write_text(json.dumps(manifest))
    cdm = op.simulate(3000, tmp_path / "cdm", seed=5)
    run = op.validate(model, cdm, tmp_path / "out", recalibrate=True)
    assert run.labels["split"].value_counts(normalize=True).to_dict() == pytest.approx(
        {"external": 0.5, "validation": 0.5}, abs=0.05
    )
    ratio = run.metrics.query("split == 'external' and horizon == 1460 and metric == 'observed_expected'")[
        "value"
    ].item()
    assert 0.6 < ratio < 1.6
    assert_same_risks(op.predict(run.path, cdm).risks, run.predictions)
    assert json.loads((model / "bundle.json").read_text()) == manifest


def test_predict_as_of_scores_the_latest_cutoff_and_gives_everyone_else_a_reason(hospital, tmp_path):
    plan = op.load_study("ckd-monitor", QUICK | {"horizons": [365, 1460], "models": ["last-egfr", "kfre"]})
    run = op.run(plan, hospital, tmp_path / "run")
    cdm = TinyCdm()
    for person in range(1, 9):
        cdm.person(person).lab(person, "egfr", "2018-01-01", 40).lab(
            person, "egfr", "2018-06-01", 70 if person == 6 else 40
        )
    cdm.lab(1, "egfr", "2020-05-01", 25).lab(1, "egfr", "2020-07-01", 5).death(
        1, "2020-08-01"
    )  # the last two are to come
    cdm.death(3, "2020-01-01").condition(4, 193782, "2019-01-01").lab(5, "egfr", "2020-05-01", 12)
    cdm.lab(7, "egfr", "2020-04-01", 12).death(7, "2020-05-01")
    cdm.lab(8, "egfr", "2019-04-01", 12).lab(8, "egfr", "2019-08-01", 12).death(8, "2020-05-01")
    del cdm.tables["observation_period"]
    found = op.predict(
        run.path / "models/last-egfr", cdm.write(tmp_path / "cdm"), tmp_path / "risks.csv", as_of=date(2020, 6, 1)
    )
    scored = [(row.person_id, str(row.cutoff_time.date()), row.horizon) for row in found.risks.itertuples()]
    assert scored == [(1, "2020-05-01", 365), (1, "2020-05-01", 1460)]
    assert pd.read_csv(tmp_path / "risks.unscored.csv").set_index("person_id")["reason"].to_dict() == {
        2: "their newest record by the cutoff is over a year old",
        3: "follow-up had already ended: death",
        4: "follow-up had already ended: ESRD, dialysis or transplant",
        5: "eGFR below 15 on the index day",
        6: "does not meet the rule of entry: eGFR below 60 for 90 days",
        7: "follow-up had already ended: death",
        8: "follow-up had already ended: death",
    }
    assert pd.read_csv(tmp_path / "risks.csv").columns.tolist() == [
        *run.predictions.columns.drop("split"),
        "window_end",
        "input_age_days",
    ]
    assert op.predict(run.path / "models/kfre", tmp_path / "cdm").risks.empty  # it only ranks at these horizons
    assert op.predict(run.path, tmp_path / "cdm", tmp_path / "none.parquet", as_of="2001-01-01").risks.empty
    with pytest.raises(op.UserError, match="already holds something other"):
        op.predict(run.path, tmp_path / "cdm", tmp_path / "cdm/person.csv")
