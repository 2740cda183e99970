"""Models see coded results, ancestors and rare codes, and screening invents nothing."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from cdms import Clinic, study
from omop_prognosis.testing import TinyCdm, check_feature_set, check_tokenizer, timelines_of

INGREDIENT, CLASS, TEST = 50, 60, 706163
SMALL = {"xgboost": {"candidates": 1}, "lasso": {"candidates": 2}, "proq-bert": {"pretraining_samples": 2000}}


@pytest.fixture(scope="module")
def pharmacy(tmp_path_factory):
    """Twenty people each take their own product of one ingredient, and two in three of thirty test positive."""
    cdm = TinyCdm()
    for person in range(1, 31):
        cdm.person(person).record(
            "measurement", person, TEST, "2020-01-01", value_as_concept_id=9191 - 2 * (person % 3 == 0)
        )
        for day in ("2019-06-01", "2020-02-20")[: (person <= 20) + (person <= 5)]:
            cdm.record("drug_exposure", person, 1000 + person, day)
        for ancestor in (INGREDIENT, CLASS, 1000 + person):
            cdm.add("concept_ancestor", ancestor_concept_id=ancestor, descendant_concept_id=1000 + person)
    cdm.record("drug_exposure", 30, INGREDIENT, "2020-01-01").record("drug_exposure", 29, 1001, "2020-03-02")
    cdm.add("concept_ancestor", ancestor_concept_id=CLASS, descendant_concept_id=INGREDIENT)
    with timelines_of(
        cdm.write(tmp_path_factory.mktemp("pharmacy")), dict.fromkeys(range(1, 31), "2020-03-01")
    ) as found:
        yield found


def test_derived_codes_count_descendants_and_answers_once_each(pharmacy):
    census = pharmacy.derived_census
    assert {name: census.patients[name] for name in census.common()} == {
        f"DRUG:{INGREDIENT}+": 21,
        f"LAB:{TEST}=9191": 20,
        f"LAB:{TEST}=9189": 10,
    }
    table = check_feature_set(op.load_study("ckd").features, pharmacy)
    assert table[f"DRUG:{INGREDIENT}+ count"].tolist() == [2] * 5 + [1] * 15 + [0] * 9 + [1]


def test_sparse_covariates_count_over_windows(pharmacy):
    features = op.load_study("ckd").features
    offered = features.sparse_covariates(features.fit(pharmacy), pharmacy)
    table = pd.DataFrame(features.sparse_table(list(offered.values()), pharmacy).toarray(), columns=list(offered))
    assert [table[f"DRUG:{INGREDIENT}+ count in {days} days"].sum() for days in (30, 180, 365)] == [5, 6, 26]
    assert [table[f"LAB:{TEST} count in {days} days"].sum() for days in (30, 180)] == [0, 30]


def test_the_series_tokenizer_gives_derived_codes_a_position(pharmacy, tmp_path):
    tokenizer = op.Registry().build("tokenizer", {"use": "proq-series"})
    check_tokenizer(tokenizer, pharmacy, tmp_path)
    fitted = tokenizer.load(tmp_path)
    first = fitted.convert_ids_to_tokens(fitted.dataset(pharmacy)[0]["input_ids"])
    assert first[3:] == ["[UNK]", f"LAB:{TEST}", f"DRUG:{INGREDIENT}+", f"LAB:{TEST}=9191"]


def test_screening_keeps_a_rare_cause_and_no_rare_noise(tmp_path):
    clinic = Clinic(1500, rate=0.1, effect=0)
    for concept in range(1, 301):
        has = clinic.random.random(1500) < 0.04
        clinic.condition(concept, has)
    plan = study(models=["lasso"], features={"max_codes": 0}, options={"lasso": SMALL["lasso"]})
    run = op.run(plan, clinic.cohort(2, 100, has).write(tmp_path / "cdm"), tmp_path / "run")
    screened = json.loads((run.path / "models/lasso/tabular.json").read_text())["screened"]
    assert {code for code, _days in screened.values()} == {"CONDITION:300"}
    risks = op.predict(run, tmp_path / "cdm").risks["risk"]
    assert risks[has].min() > 0.5 > risks[~has].max()


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["siblings", "answers"])
def test_models_reach_most_of_the_true_risks_auc(scenario, tmp_path):
    cdm = op.simulate(4000, tmp_path / "cdm", scenario=scenario)
    plan = study(models=list(SMALL), options=SMALL, split={"test": 0.3}, features={"max_codes": 40})
    run = op.run(plan, cdm, tmp_path / "run")
    tested = run.labels.query("split == 'test'").merge(pd.read_parquet(cdm / "truth.parquet"))
    labels = op.Labels.of(tested)
    assert op.observed_expected_ratio(labels, tested["risk"], 365) == pytest.approx(1, abs=0.15)
    found = run.metrics.query("split == 'test' and metric == 'roc_auc'")["value"]
    assert np.all(found - 0.5 > 0.8 * (op.cumulative_dynamic_auc(labels, tested["risk"], 365) - 0.5))
    if scenario == "siblings":
        flat = shutil.copytree(cdm, tmp_path / "flat", ignore=shutil.ignore_patterns("concept_ancestor*"))
        with pytest.raises(op.UserError, match="concept_ancestor"):
            op.predict(run, flat)
