"""Reference values are from R's survival 3.8.12 and cmprsk 2.2.12, and statsmodels 0.15, on `competing_risks()`."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from omop_prognosis.tabular import HorizonGrid, TrainingData
from omop_prognosis_tabular.linear import standard_scores
from omop_prognosis_tabular.partial_likelihood import PartialLikelihood
from omop_prognosis_tabular.regression import Lasso, Logistic
from omop_prognosis_tabular.survival import Cox, FineGray
from omop_prognosis_tabular.trees import RandomForest, Xgboost

NEW = np.array([[50, 0, 1], [60, 1, 0], [80, 1, -1.5]], np.float32)
PAIRS = np.arange(600) // 2


def competing_risks(size=600):
    """Two causes and censoring, with many ties. RandomState's numbers are the same in every release of NumPy."""
    random = np.random.RandomState(0)
    table = np.column_stack([random.normal(60, 10, size), random.rand(size) < 0.4, random.normal(size=size)])
    table = table.round(2).astype(np.float32)
    effects = np.array([[0.03, 0.5, -0.6], [0.07, -0.3, 0], [0, 0, 0]])
    times = random.exponential([700, 600, 900], (size, 3)) / np.exp((table - [60, 0, 0]) @ effects.T)
    labels = op.Labels(np.ceil(times.min(axis=1) / 5) * 5, times.argmin(axis=1) == 0, times.argmin(axis=1) == 1)
    return TrainingData(table, labels, HorizonGrid([180, 365], [-1.5, -1]), np.arange(size))


def with_columns(data, *columns):
    return replace(data, covariates=np.column_stack([data.covariates, *columns]).astype(np.float32), cache={})


def without_competing(data):
    return replace(data, labels=replace(data.labels, competing=np.zeros(len(data.people), bool)))


def fitted(model, data, candidate=0):
    """The fit as it is read back, its coefficients with their standard errors, and its notes."""
    fit = json.loads(json.dumps(model.fit_estimator(data, model.search_space_for(data, 0)[candidate], 0, None)))
    names = [f"x{at}" for at in range(data.covariates.shape[1])]
    table = pd.DataFrame(model.coefficients_of(fit, names), columns=["term", "coefficient", "low", "high", "ratio"])
    table = table.set_index("term").assign(error=lambda rows: (rows["high"] - rows["low"]) / 3.919928)
    return fit, table, " ".join(model.notes_on(fit, names))


def test_cause_specific_models_match_coxph_and_its_multi_state_survfit():
    fit, table, notes = fitted(Cox(), data := competing_risks())
    wanted = [0.034336761, 0.4378218, -0.8000901, 0.077898829, -0.02349777, -0.06534865]
    np.testing.assert_allclose(table["coefficient"], wanted, atol=1e-6)
    wanted = [0.008042779, 0.1500771, 0.0829779, 0.008111366, 0.15472818, 0.08596491]
    np.testing.assert_allclose(table["error"], wanted, rtol=4e-3)
    assert (table.index[3], set(table["ratio"]), notes) == (
        "x0 for the competing event",
        {"cause-specific hazard ratio"},
        "",
    )
    wanted = [[0.06307153, 0.1322757], [0.24997362, 0.4237294], [0.58264117, 0.6016265]]  # with Breslow's ties
    np.testing.assert_allclose(Cox().predict_risks(fit, NEW, data.grid), wanted, rtol=0.012)


def test_with_no_competing_event_cox_matches_survfit():
    fit, table, _ = fitted(Cox(), data := without_competing(competing_risks()))
    assert table["ratio"].tolist() == ["hazard ratio"] * 3
    wanted = [[0.06657734, 0.1494465], [0.28460536, 0.5447316], [0.89030349, 0.9944408]]
    np.testing.assert_allclose(Cox().predict_risks(fit, NEW, data.grid), wanted, rtol=5e-4)


def test_several_samples_of_a_person_get_coxphs_clustered_errors():
    _, table, _ = fitted(Cox(), replace(competing_risks(), people=PAIRS))
    np.testing.assert_allclose(table["error"][:3], [0.007445079, 0.148497007, 0.081831238], rtol=4e-3)


@pytest.mark.parametrize("drop_censored", [False, True])
def test_fine_gray_matches_finegray_and_crr(drop_censored):
    data = competing_risks()
    fit, table, _ = fitted(FineGray(), replace(data, labels=replace(data.labels, drop_censored=drop_censored)))
    np.testing.assert_allclose(table["coefficient"], [0.005801267, 0.3702817, -0.70408130], atol=1e-6)
    np.testing.assert_allclose(table["error"], [0.006793199, 0.1499154, 0.08116615], rtol=4e-3)
    wanted = [[0.08364961, 0.1451269], [0.23743598, 0.3852628], [0.58324600, 0.7921761]]
    np.testing.assert_allclose(FineGray().predict_risks(fit, NEW, data.grid), wanted, rtol=5e-4)
    crr = [[0.005728586, 0.006767004], [0.3684377, 0.1491874], [-0.7008517, 0.08062503]]  # with Breslow's ties
    np.testing.assert_allclose(table[["coefficient", "error"]], crr, rtol=0.015)


def test_logistic_matches_a_glm_with_clustered_errors():
    data = competing_risks()
    data = replace(data, labels=replace(data.labels, competing=~data.labels.event), people=PAIRS)
    _, table, _ = fitted(Logistic(), data)
    wanted = [[0.009007, 0.008582], [0.488843, 0.191989], [-0.830835, 0.109027]]
    np.testing.assert_allclose(table[["coefficient", "error"]], wanted, rtol=0.01)
    assert fitted(Logistic(), with_columns(data, data.covariates[:, 0] * 2))[1].empty


@pytest.mark.parametrize(("model", "candidate"), [(Logistic(), 0), (Lasso(), -1), (FineGray(), 0)])
def test_a_coefficient_is_the_effect_of_one_unit_even_for_a_rare_yes(model, candidate):
    """A yes that 2% have lies over six standard deviations out, where scores are cut off."""
    data = competing_risks(3000)
    rare = np.isin(data.people, [*np.flatnonzero(data.labels.case(180))[:25], *range(2980, 3000)])
    fit, table, _ = fitted(model, with_columns(data, rare), candidate)
    rows = np.array([60, 0, 0, 0], np.float32) + np.vstack([np.zeros(4), np.eye(4)])
    risk = model.predict_risks(fit, rows, data.grid)[:, -1]
    linear = np.log(-np.log1p(-risk)) if isinstance(model, FineGray) else op.log_odds(risk)
    np.testing.assert_allclose(table["coefficient"], linear[1:] - linear[0], atol=1e-5)
    assert table["low"].isna().all() == isinstance(model, Lasso)


@pytest.mark.parametrize("model", [Cox(), FineGray()])
def test_mean_risk_is_the_cumulative_incidence_and_not_one_minus_kaplan_meier(model):
    data = competing_risks(6000)
    risks = model.predict_risks(fitted(model, data)[0], data.covariates, data.grid)
    observed = [np.average(data.labels.case(day), weights=data.labels.ipcw_weights(day)) for day in (180, 365)]
    np.testing.assert_allclose(risks.mean(axis=0), observed, atol=0.005)
    assert (np.diff(risks) > 0).all()


@pytest.mark.parametrize("model", [Cox(), FineGray()])
def test_hundreds_of_columns_and_few_events_get_a_lasso_at_its_optimum(model):
    data = competing_risks(250)
    data = with_columns(data, data.covariates[:, 2], np.random.default_rng(0).poisson(0.3, (250, 300)))
    fit, table, notes = fitted(model, data, candidate=2)
    assert table["coefficient"].abs().idxmax() == "x2"
    assert "x3" not in table.index  # a copy of x2
    assert table["low"].isna().all()
    assert "of 304 terms" in notes
    found, scores = np.array(fit["event"]["coefficients"]), standard_scores(fit, data.covariates)
    likelihood = model._likelihoods(data)["event"]
    pull = likelihood.evaluate(scores @ found)[1] @ scores / (fit["event"]["lasso"] * np.sqrt(likelihood.event.sum()))
    np.testing.assert_allclose(pull[found != 0], np.sign(found[found != 0]), atol=0.01)
    assert np.abs(pull).max() < 1.01
    assert 0 < np.count_nonzero(found) < 30


def test_a_term_with_few_or_no_events_has_no_limits_and_gives_nobody_a_risk_of_zero():
    data = competing_risks()
    cases, others = np.flatnonzero(data.labels.case(365)), np.flatnonzero(~data.labels.event)
    none, few = np.isin(data.people, others[:30]), np.isin(data.people, [*cases[:3], *others[30:60]])
    data = with_columns(data, none, few, data.covariates[:, 1] + none)
    fit, table, notes = fitted(FineGray(), replace(data, covariates=data.covariates[:, :5], cache={}))
    assert table["low"].isna().tolist() == [False] * 3 + [True] * 2
    assert -3 < table["coefficient"]["x3"] < -0.5
    assert notes == "These terms rest on too few events to have limits: x3; x4."
    assert [term["error"] for term in fit["event"]["terms"][3:]] == [None, None]
    assert "follow from the others" in fitted(FineGray(), data)[2]


def test_a_predictor_that_orders_the_events_perfectly_has_no_limits():
    data = without_competing(competing_risks(200))
    data = replace(data, labels=replace(data.labels, days=data.labels.days + np.arange(200) / 100))
    data = with_columns(data, -data.labels.days.clip(max=400))
    fit, table, _ = fitted(Cox(), data)
    assert np.isnan(table["low"]["x3"])
    assert np.isfinite(Cox().predict_risks(fit, data.covariates, data.grid)).all()


def test_the_baseline_holds_no_event_time_and_no_small_count():
    data = competing_risks(150)
    days, competing = data.labels.days + 0.123, data.labels.competing & (data.labels.days < 300)

    def baselines(deaths):
        labels = op.Labels(days, data.labels.event, competing & (np.cumsum(competing) <= deaths))
        return fitted(Cox(), replace(data, labels=labels, cache={}))[0]

    few, more = baselines(2), baselines(8)
    knots = few["event"]["days"]
    assert {180, 365} < set(knots) and not set(knots) & set(days)
    assert np.histogram(days[data.labels.event], knots)[0].min() >= 10
    assert few["competing"]["days"] == [0, 365] and not few["competing"]["terms"]
    assert few["competing"]["cumulative_hazard"] == more["competing"]["cumulative_hazard"]


def test_the_information_is_the_curvature_of_the_likelihood():
    data = competing_risks(200)
    labels, table, at = data.labels, data.covariates - np.array([60, 0, 0]), np.array([0.02, 0.3, -0.5])
    likelihood = PartialLikelihood(labels.days, labels.case(365), labels.competing, labels.ipcw_weights(365))
    scores = [likelihood.evaluate(table @ (at + step))[1] @ table for step in (np.zeros(3), *np.eye(3) * 1e-7)]
    information, residuals = likelihood.information(table, at)
    np.testing.assert_allclose(information, (scores[0] - np.array(scores[1:])) / 1e-7, rtol=1e-3)
    np.testing.assert_allclose(residuals.sum(axis=0), scores[0])


def test_xgboost_gets_each_of_its_parameters_and_searches_the_rest():
    given = {"max_depth": 3, "max_leaves": 5, "grow_policy": "lossguide", "min_child_weight": 2, "gamma": 0.25}
    given |= {"subsample": 0.5, "colsample_bytree": 0.75, "colsample_bylevel": 0.875, "colsample_bynode": 0.625}
    boosting = {"learning_rate": 0.125, "reg_lambda": 3, "reg_alpha": 0.5, "max_delta_step": 1}
    for model, options in ((Xgboost, given | boosting), (RandomForest, given)):
        model = model(n_estimators=7, **options)
        (settings,) = model.search_space(0)
        fit = model.fit_estimator(competing_risks(), settings, 0, None)
        used = json.loads(fit.save_config())["learner"]["gradient_booster"]["tree_train_param"]
        assert {key: used[key] for key in options} == {key: str(value) for key, value in options.items()}
        assert len(fit.get_dump()) == 7
        assert model.final_settings(settings, [fit]) == settings
    assert Xgboost().search_space(0) == Xgboost().quick_candidates()
    assert [settings["max_depth"] for settings in Xgboost(learning_rate=0.1).search_space(0)] == [4, 2, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use": "xgboost", "max_dept": 3}, "unknown key 'max_dept'.*max_depth"),
        ({"use": "xgboost", "subsample": 2}, "subsample"),
        ({"use": "random-forest", "learning_rate": 0.1}, "unknown key 'learning_rate'"),
        ({"use": "cox", "penalty": "ridge"}, "'auto', 'none' or 'lasso'"),
    ],
)
def test_a_wrong_option_is_an_error(options, message):
    with pytest.raises(op.UserError, match=message):
        op.Registry().build("model", options)
