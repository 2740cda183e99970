import json
import os
import subprocess
import sys
import tomllib

import pandas as pd
import pytest

import omop_prognosis as op
from conftest import ROOT, command
from omop_prognosis.testing import TinyCdm


def python(*arguments, **env):
    done = subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(target, *projects):
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", target, *projects)
    return {"PYTHONPATH": str(target)}


def test_light_commands_load_nothing_heavy(hospital, tmp_path):
    def loaded(*arguments, fails=False):
        lines = command(*arguments, fails=fails, env={"PYTHONPROFILEIMPORTTIME": 1}).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    for modules in (loaded("--help"), loaded("plugins"), loaded("run", "cdk", "--cdm", "x", "--out", "y", fails=True)):
        assert "typer" in modules
        assert not modules & {"ibis", "numpy", "torch"}
    assert not loaded("cohort", "ckd", "--cdm", hospital, "--out", tmp_path) & {"torch", "transformers", "xgboost"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["horizon=[1]"], "unknown key 'horizon'; the keys are: .*horizons"),
        (["horizons=[-1]"], r"horizons.0: Input should be greater than 0 \(got -1\)"),
        (["cohort.treshold=45"], "unknown key 'treshold'; the keys are: .*threshold"),
        (["options.xgboost.depth=2"], "unknown key 'depth'; the keys are: .*search"),
        (["options.xgbost.search=quick"], "No model is named 'xgbost'. Choose from: .*xgboost"),
        (["split.use=time"], "`date` and use"),
        (["horizons"], "--set takes key=value"),
        (["format=5"], "Install a newer release"),
    ],
)
def test_a_mistake_in_a_study_names_the_right_keys(overrides, message):
    with pytest.raises(op.UserError, match=message):
        op.load_study("ckd", overrides).to_toml(["xgboost"])


def test_a_study_file_extends_another_and_resolves_to_itself(tmp_path):
    (tmp_path / "mine.toml").write_text('\ufeffextends = "ckd"\nhorizons = [730, 365]\ncohort.threshold = 45\n')
    study = op.load_study(tmp_path / "mine.toml", ["split.use=time", "split.date=2018-01-01"])
    resolved = study.to_toml(["xgboost", "proq-bert"])
    (tmp_path / "resolved.toml").write_text(resolved)
    assert op.load_study(tmp_path / "resolved.toml").to_toml(["xgboost", "proq-bert"]) == resolved
    keys = tomllib.loads(resolved)
    assert (keys["name"], keys["horizons"], keys["cohort"]["threshold"], keys["cohort"]["persistence_days"]) == (
        "mine",
        [365, 730],
        45,
        90,
    )


def test_a_broken_or_clashing_plugin_is_named_and_stops_only_its_users(hospital, tmp_path):
    sources = {
        "broken": "raise RuntimeError('no licence')",
        "rival": "import omop_prognosis as op\n@op.hookimpl\ndef register_models():\n    return {'xgboost': 'x:Y'}",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: acme-{name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[omop_prognosis]\n{name} = {name}\n")
    env, place = {"PYTHONPATH": tmp_path}, ["--cdm", hospital, "--out", tmp_path / "out"]
    assert "broken (package acme-broken): RuntimeError: no licence" in command("plugins", env=env).stdout
    assert "acme-broken" in command("cohort", "sepsis", *place, env=env, fails=True).stderr
    clash = command("run", "ckd", *place, "--models", "xgboost", env=env, fails=True).stderr
    assert "acme-rival" in clash
    assert "omop_prognosis_tabular" in clash
    command("cohort", "ckd", *place, env=env)


@pytest.mark.slow
def test_new_plugins_install_and_pass_their_own_tests(tmp_path):
    names = {"cohort": "heart-attack", "outcome": "heart-failure", "model": "extra-trees"}
    for kind, name in names.items():
        command("new-plugin", name, "--kind", kind, cwd=tmp_path)
    folders = [tmp_path / name for name in names.values()]
    env = install(tmp_path / "installed", *folders)
    assert "3 passed" in python("-m", "pytest", "--rootdir", tmp_path, *folders, **env)
    listed = command("plugins", env=env).stdout
    assert [listed.count(name) for name in names.values()] == [2, 1, 1]


@pytest.mark.slow
def test_the_example_plugin_installs_and_runs_a_study(tmp_path):
    env = install(tmp_path / "installed", ROOT / "examples/aki-plugin")
    assert "1 passed" in python(
        "-m", "pytest", "-p", "no:cacheprovider", ROOT / "examples/aki-plugin", "-o", "addopts=", **env
    )
    command("run", "aki", "--cdm", op.simulate(4000, tmp_path / "cdm"), "--out", tmp_path / "run", env=env)
    assert op.Run(tmp_path / "run").predictions["person_id"].nunique() > 100


@pytest.mark.slow
def test_the_python_example_and_the_study_file(hospital, tmp_path):
    python(ROOT / "examples/python_api.py", tmp_path)
    assert pd.read_parquet(tmp_path / "risks.parquet")["cutoff_time"].max() < pd.Timestamp("2021-07-01")
    assert "problem" not in op.check(ROOT / "examples/death.toml", hospital)["study"]


def atlas_definition(concept, days_after=0):
    window = {"Start": {"Coeff": -1}, "End": {"Days": days_after, "Coeff": 1}}
    no_asthma = {
        "Criteria": {"ConditionOccurrence": {"CodesetId": 1}},
        "StartWindow": window,
        "Occurrence": {"Type": 0, "Count": 0},
    }
    return {
        "ConceptSets": [
            {
                "id": number,
                "name": "set",
                "expression": {"items": [{"concept": {"CONCEPT_ID": member}, "includeDescendants": True}]},
            }
            for number, member in enumerate([concept, 317009])
        ],
        "PrimaryCriteria": {
            "CriteriaList": [{"ConditionOccurrence": {"CodesetId": 0}}],
            "ObservationWindow": {"PriorDays": 365, "PostDays": 0},
            "PrimaryCriteriaLimit": {"Type": "First"},
        },
        "InclusionRules": [{"name": "no asthma", "expression": {"Type": "ALL", "CriteriaList": [no_asthma]}}],
    }


def test_atlas_definitions_as_cohort_and_outcome(tmp_path):
    pytest.importorskip("circe")
    cdm = TinyCdm().add("concept_ancestor", ancestor_concept_id=201820, descendant_concept_id=201826)
    for person, start in {1: "2010-01-01", 2: "2010-01-01", 3: "2014-12-01", 4: "2010-01-01"}.items():
        cdm.person(person, observed=(start, "2015-12-31")).condition(person, 201826, "2015-01-01")
    cdm.condition(1, 201826, "2015-03-01").condition(1, 193782, "2015-02-01").condition(2, 317009, "2012-01-01")
    cdm.condition(2, 201826, None).condition(99, 201826, "2015-01-01")
    for name, definition in {
        "who": atlas_definition(201820),
        "what": atlas_definition(193782),
        "ahead": atlas_definition(1, 30),
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(definition))
    (tmp_path / "study.toml").write_text(
        'horizons = [90]\nmodels = ["lasso"]\ncohort = { use = "atlas", file = "who.json" }\noutcome = { use = '
        '"atlas", file = "what.json" }'
    )
    labels = op.cohort(tmp_path / "study.toml", cdm.write(tmp_path / "cdm"), tmp_path / "out")
    assert labels[["person_id", "days", "status"]].to_numpy().tolist() == [[1, 31, "event"], [4, 364, "censored"]]
    counts = (tmp_path / "out/patients/rows.csv").read_text()
    assert "condition_occurrence (for ATLAS),kept,7\n" in counts
    assert "condition_occurrence (for ATLAS),dropped: no date,1\n" in counts
    assert 'or was dropped from it",1\n' in counts
    (tmp_path / "who.json").unlink()
    assert not op.load_study(tmp_path / "out/study.toml").cohort.looks_ahead  # the definition travels with the study
    assert op.Registry().build("cohort", {"use": "atlas", "file": str(tmp_path / "ahead.json")}).looks_ahead
