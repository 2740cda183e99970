"""Decisions at thresholds of risk: the study's keys, the estimates, and what of them may be shared."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn import metrics

import omop_prognosis as op
from omop_prognosis.disclosure.counts import nothing_hidden
from omop_prognosis.disclosure.curves import rounded_at_risk, rounded_share
from omop_prognosis.disclosure.metrics import publishable
from omop_prognosis.evaluation.assess import assess
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.report.curve_points import risk_groups
from test_evaluation import world

KIDNEY = {"730": (0.1, 0.4), "1825": (0.03, 0.05)}


def assessed(labels, risks, own=0.3, **keys):
    """Each model gives the same risks at every horizon."""
    status = np.select([labels.event, labels.competing], ["event", "competing"], "censored")
    table = pd.DataFrame({"person_id": range(len(labels)), "days": labels.days, "status": status, "split": "test"})
    design = op.load_study("ckd", {"horizons": [1], "models": list(risks), "resamples": 20} | keys).design
    wide = {name: np.tile(risk[:, None], len(design.horizons)) for name, risk in risks.items()}
    scores = [Scores(name, 1, table.index, one, 0 * one + own, [True] * one.shape[1]) for name, one in wide.items()]
    return assess(design, table, table[[]], scores)


def noisy(risk, spread, seed):
    return expit(logit(risk) + np.random.default_rng(seed).normal(0, spread, len(risk)))


def test_the_kidney_studies_have_thresholds_that_follow_their_horizons_and_models(tmp_path):
    for name in ("ckd", "ckd-monitor"):
        assert (op.load_study(name).design.thresholds, op.load_study(name).design.reference) == (KIDNEY, "kfre")
    shorter = op.load_study(op.load_study("ckd"), {"horizons": [365, 730], "models": ["lasso"]}).design
    assert (shorter.thresholds_at(365), shorter.thresholds_at(730), shorter.reference) == ((), (0.1, 0.4), None)
    assert len(op.load_study("ckd", {"horizons": [365]}).design.thresholds_at(365)) == 6
    assert op.load_study("ckd", ["thresholds=[0.2, 0.1]"]).design.thresholds_at(180) == (0.1, 0.2)
    assert op.load_study("ckd", {"thresholds": {730.0: [0.2]}}).design.thresholds == KIDNEY | {"730": (0.2,)}
    (tmp_path / "study.toml").write_text(op.load_study("ckd").with_design(horizons=(730,), models=("lasso",)).to_toml())
    assert op.load_study(tmp_path / "study.toml").design.thresholds == {"730": (0.1, 0.4)}


def test_a_description_is_not_inherited_for_another_outcome():
    assert op.load_study("ckd", ["outcome.decline=0.4"]).design.description.startswith("Kidney failure")
    assert not op.load_study("ckd", ["outcome.use=death"]).design.description
    assert op.load_study("ckd", ["description=Death.", "outcome.use=death"]).design.description == "Death."


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["thresholds=[3, 5]"], "risks between 0 and 1"),
        (["thresholds=0.1"], "give a list"),
        (["thresholds=[nan]"], "risks between 0 and 1"),
        (["thresholds.730=[1.0]"], "risks between 0 and 1"),
        (["thresholds.1826=[0.1]", "horizons=[730]"], "names the horizon '1826'; the horizons are: 730"),
        (["reference=kfer", "models=['kfre']"], "`reference` is 'kfer'; the models are: kfre"),
    ],
)
def test_bad_thresholds_get_one_clear_error(overrides, message):
    with pytest.raises(op.UserError, match=message):
        op.load_study("ckd", overrides)


def test_every_metric_at_a_threshold_matches_scikit_learn_on_the_common_patients():
    labels, risk = world(1500, 0)
    risks = {"new": risk.round(1), "old": np.where(np.arange(1500) % 4, noisy(risk, 1, 0), np.nan)}
    found = assessed(labels, risks, thresholds=[0.1, 0.3], reference="old").thresholds
    assert set(found.query("metric == 'nri_events'")[["model", "reference"]].sum(axis=1)) == {"newold"}
    common = ~np.isnan(risks["old"])
    case, weights = labels.take(common).case(1), labels.take(common).ipcw_weights(1)
    for threshold, rows in found.groupby("threshold"):
        new, old = (risks[name][common] >= threshold for name in ("new", "old"))
        tables = [
            metrics.confusion_matrix(old, new, sample_weight=weights * side, normalize="all") for side in (case, ~case)
        ]
        benefits = [op.net_benefit(labels.take(common), one[common], 1, threshold) for one in risks.values()]
        wanted = {
            "flagged": new.mean(),
            "sensitivity": metrics.recall_score(case, new, sample_weight=weights),
            "specificity": metrics.recall_score(~case, ~new, sample_weight=weights),
            "ppv": metrics.precision_score(case, new, sample_weight=weights),
            "net_benefit": np.average(new * np.where(case, 1, threshold / (threshold - 1)), weights=weights),
            "events_up": tables[0][0, 1],
            "events_down": tables[0][1, 0],
            "non_events_up": tables[1][0, 1],
            "non_events_down": tables[1][1, 0],
            "nri_events": tables[0][0, 1] - tables[0][1, 0],
            "nri_non_events": tables[1][1, 0] - tables[1][0, 1],
            "net_benefit_difference": benefits[0] - benefits[1],
        }
        assert rows.query("model == 'new'").set_index("metric")["value"].to_dict() == pytest.approx(wanted)


def test_a_model_that_scores_few_is_judged_alone_but_does_not_shrink_a_comparison():
    labels, risk = world(600, 0)
    few = np.where(np.arange(600) % 3, np.nan, risk)
    for risks, model, patients in (({"few": few}, "few", 200), ({"few": few, "all": risk}, "all", 600)):
        found = assessed(labels, risks, thresholds=[0.1]).thresholds
        assert set(found["model"]) == {model, "treat all"}
        assert found.query("metric == 'patients'")["value"].item() == patients


def counts_given_back(public):
    """What a reader of the shareable tables works out, where nobody is censored, each with its place and kind."""
    sizes = public.metrics.pivot_table(index="horizon", columns="metric", values="value")
    tables = [public.thresholds, public.metrics.assign(threshold=-1)]
    values = pd.concat(tables).pivot_table(index=["horizon", "model", "threshold"], columns="metric", values="value")
    for (horizon, model, threshold), row in values.iterrows():
        patients, events = sizes.loc[horizon, ["patients", "events"]]
        others = patients - events
        found = {
            "flagged": np.array([row["flagged"], 1 - row["flagged"]]) * patients,
            "cases": np.array([row["sensitivity"], 1 - row["sensitivity"]]) * events,
            "non-cases": np.array([row["specificity"], 1 - row["specificity"]]) * others,
            "moved": row.reindex(["events_up", "events_down", "non_events_up", "non_events_down"]).to_numpy()
            * [events, events, others, others],
        }
        if threshold < 0:
            found["flagged"] = found["cases"] + found["non-cases"][::-1]
        yield from ((horizon, model, threshold, kind, one.round()) for kind, one in found.items() if one.sum() >= 0)


@pytest.mark.parametrize("seed", range(4))
def test_no_small_count_comes_from_thresholds_or_from_their_differences(seed):
    labels, risk = world(2500, seed, lost=1e9)
    risks = {"a": risk, "twin": 1.01 * risk.clip(max=0.99), "b": noisy(risk, 1, seed)}
    thresholds = [0.02, 0.1, 0.101, 0.2, 0.2995, 0.4, 0.8]
    exact = assessed(labels, risks, thresholds=thresholds, horizons=[0.9, 1])
    known = list(counts_given_back(publishable(exact)))
    assert {kind for _, _, threshold, kind, _ in known if threshold > 0} == {"flagged", "cases", "non-cases", "moved"}

    def patients(horizon, model, threshold, kind, _):
        case = labels.case(horizon)
        flagged = risks[model] >= (threshold if threshold > 0 else 0.3)
        among = {"cases": case, "non-cases": ~case}.get(kind, True)
        if kind == "moved":
            moved = [flagged & (risks["a"] < threshold), ~flagged & (risks["a"] >= threshold)]
            return [side & way for side in (case, ~case) for way in moved]
        return [among & side for side in (flagged, ~flagged)[:: -1 if kind == "non-cases" else 1]]

    def gaps(known):
        yield from (counts for *_, counts in known)
        for one, other in combinations(known, 2):
            related = one[1] == other[1] or (one[0] == other[0] and min(one[2], other[2]) > 0)
            if one[3] == other[3] and related and max(one[2], other[2]) > 0:
                cells = zip(patients(*one), patients(*other), strict=True)
                yield np.abs(one[4] - other[4]) * [(a >= b).all() or (a <= b).all() for a, b in cells]

    assert not any(((gap > 0) & (gap < 10)).any() for gap in gaps(known))
    assert any(((gap > 0) & (gap < 10)).any() for gap in gaps(list(counts_given_back(exact))))


def test_a_small_net_difference_between_two_models_is_shown_and_a_small_group_is_not():
    labels, risk = world(2500, 0, lost=1e9)
    above, below = (np.flatnonzero(labels.case(1) & side) for side in (risk >= 0.2, risk < 0.2))
    risks = {name: risk.copy() for name in ("a", "swapped", "nested")}
    risks["swapped"][above[:15]], risks["swapped"][below[:12]], risks["nested"][above[-3:]] = 0.1, 0.25, 0.1
    public = publishable(assessed(labels, risks, own=0.6, thresholds=[0.2])).thresholds
    assert set(public.query("metric == 'sensitivity'").dropna(subset="value")["model"]) == {"a", "swapped"}


def test_the_c_index_is_as_coarse_as_roc_auc_and_is_hidden_with_the_events():
    days = np.repeat([0.5, 1.5, 9], [14, 3, 60])
    labels, risk = op.Labels(days, days < 9, days < 0), np.random.default_rng(0).random(77)
    public = publishable(assessed(labels, {"a": risk}, horizons=[1, 2])).metrics.query("metric == 'c_index'")
    hidden, shown = public["value"]
    assert np.isnan(hidden)
    assert shown == round(op.concordance_index(labels, risk, 2), 3)


def test_no_point_of_a_shared_curve_is_a_few_cases_from_a_published_threshold():
    days, risk = np.tile([0.5, 9, 9], 100), np.linspace(0.9, 0.1, 300)
    labels, people = op.Labels(days, days < 1, days < 0), np.arange(300)
    free, beside = (risk_groups(risk, labels, people, 1, 25, flags) for flags in ([], [people < 3 * 33]))
    assert (100 * free["sensitivity"]).round().tolist() == list(range(10, 101, 10))
    assert (100 * beside["sensitivity"]).round().tolist() == [10, 20, *range(50, 101, 10)]


def test_shared_numbers_at_risk_and_steps_show_only_multiples_of_the_minimum():
    assert [rounded_at_risk(np.arange(count)) for count in (0, 9, 14, 15, 1234)] == ["0", "<10", "10", "20", "1,230"]
    assert rounded_at_risk(np.arange(40) % 3) == "<10"
    assert rounded_share(np.array([11 / 97]), 97) == rounded_share(np.array([11 / 103]), 103)
    with nothing_hidden():
        assert [rounded_at_risk(np.arange(count)) for count in (9, 14)] == ["9", "14"]
    assert op.rounded_count(7) == "<10"
