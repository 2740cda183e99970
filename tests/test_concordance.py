"""The C-index and the smooth calibration curve, against other implementations and a published value."""

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from cdms import report_of
from conftest import shared
from omop_prognosis.evaluation.bootstrap import Resamples
from omop_prognosis.evaluation.concordance import concordance_kernel
from omop_prognosis.evaluation.smooth_calibration import SmoothCalibration
from test_evaluation import assessed, kaplan_meier, world


def tied_world(count, seed):
    labels, risk = world(count, seed)
    return op.Labels(np.ceil(labels.days * 10), labels.event, labels.competing), risk.round(1)


def test_the_c_index_matches_other_implementations():
    labels, risk = world(600, 11)
    found = assessed(labels, {"a": risk}).metrics.set_index("metric")["value"]["c_index"]
    assert found == pytest.approx(op.concordance_index(labels, risk, 1))
    assert found == pytest.approx(0.72200634)  # `cindex` of the R package pec 2025.6.24, with marginal censoring
    alone = op.Labels(labels.days, labels.event, np.zeros(600, bool))
    assert op.concordance_index(alone, risk, 1) == pytest.approx(0.72359067)  # Uno's, in scikit-survival 0.28
    assert op.concordance_index(*tied_world(600, 11), 10, "harrell") == pytest.approx(0.72305882)  # lifelines 0.30


@pytest.mark.parametrize("horizon", [1, 2, 7, 20])
def test_the_c_index_is_its_sum_over_pairs_with_ties_in_time_and_risk(horizon):
    labels, risk = tied_world(300, 1)
    days, ended = labels.days, labels.event | labels.competing
    inverse = 1 / kaplan_meier(days - 0.5 * ended, ~ended)(np.minimum(days, horizon) - 0.5)
    later = (days > days[:, None]) | (days == days[:, None]) & ~labels.event
    weights = (labels.case(horizon) * inverse)[:, None] * np.where(later, inverse[:, None], labels.competing * inverse)
    wanted = np.average((np.sign(risk[:, None] - risk) + 1) / 2, weights=weights)
    assert op.concordance_index(labels, risk, horizon) == pytest.approx(wanted)


@pytest.mark.parametrize("drop", [False, True])
def test_a_resampled_c_index_equals_that_of_the_same_patients_repeated(drop):
    labels, risk = tied_world(300, 2)
    labels = op.Labels(labels.days, labels.event, labels.competing, drop)
    resamples = Resamples.from_people(np.arange(300), 20, 0)
    rows = np.repeat(np.arange(300), resamples.counts[:, 7] * (labels.known(8) | (not drop)))
    (found,) = resamples.estimate(labels, 8, [[concordance_kernel(labels, 8, risk)]])
    assert found["c_index"][7] == pytest.approx(op.concordance_index(labels.take(rows), risk[rows], 8))


def test_the_c_index_refuses_bad_input_and_is_nan_without_events():
    labels, risk = world(50, 0)
    assert np.isnan(op.concordance_index(labels, risk, 1e-9))
    with pytest.raises(op.UserError, match="'wolbers' or 'harrell'; got 'uno'"):
        op.concordance_index(labels, risk, 1, "uno")
    with pytest.raises(op.UserError, match="one risk for each"):
        op.concordance_index(labels, risk[1:], 1)


@pytest.mark.slow
def test_in_leicester_kfre_has_its_published_harrells_c_and_the_regressions_stand_beside_it(tmp_path):
    """Major et al., PLoS Med 2019;16:e1002955, at five years, over both sites and with death censoring."""
    predictors = [{"name": "age", "per": 10}, "sex", {"name": "egfr", "per": 5}, {"name": "uacr", "log": True}]
    keys = {"horizons": [1825], "resamples": 20, "features": {"use": "named", "predictors": predictors}}
    study = op.load_study(shared("data/ckd-leicester.toml"), keys)
    run = op.run(study, shared("data/ckd_leicester"), tmp_path, models=["cox", "fine-gray", "kfre"])
    rows = run.predictions.query("model == 'kfre'").merge(run.labels)
    assert len(rows) == 29_745
    assert 0.909 <= op.concordance_index(op.Labels.of(rows), rows["risk"], 1825, "harrell") <= 0.938

    found = run.metrics.query("split == 'external'").set_index(["metric", "model"])
    assert found["value"]["c_index"].between(0.9, 0.93).sum() == 3
    assert found["high"]["observed_expected", "kfre"] < 1  # it takes no account of death
    assert found["value"]["observed_expected"][["cox", "fine-gray"]].between(0.9, 1.1).all()
    report, terms = report_of(run), pd.read_csv(tmp_path / "tables/coefficients.csv").set_index(["model", "term"])
    assert "Reclassification against kfre" in report
    assert "The predictors of cox and fine-gray were these: age, per 10; male; eGFR" in report
    for model, ratio in (("cox", "Cause-specific"), ("fine-gray", "Subdistribution")):
        # Each interval is on the same side of no effect as the equation's own coefficient.
        assert np.sign(terms.loc[model][["low", "high"]][:4]).sum(axis=1).tolist() == [-2, 2, -2, 2]
        age = np.exp(terms["coefficient"][model, "age, per 10"])
        assert f"{model} Term {ratio} hazard ratio Coefficient age, per 10 {age:.2f} (" in report


def test_the_smooth_calibration_curve_matches_statsmodels():
    """From version 0.15: a weighted binomial GLM on SciPy's natural spline, with errors clustered by person."""
    labels, risk = world(600, 11)
    found = SmoothCalibration.fit(risk, labels, np.arange(600) // 2, 1).observed(np.array([0.05, 0.2, 0.6]))
    wanted = [[0.07120, 0.18722, 0.60618], [0.03334, 0.14583, 0.47713], [0.14556, 0.23710, 0.72194]]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_there_is_no_smooth_curve_where_none_can_be_fitted():
    (labels, risk), people = world(600, 11), np.arange(600)
    assert SmoothCalibration.fit(risk, labels, people, 0.002) is None
    assert SmoothCalibration.fit(np.full(600, 0.2), labels, people, 1) is None
    assert SmoothCalibration.fit(risk / 2 + 0.5 * labels.case(1), labels, people, 1) is None
