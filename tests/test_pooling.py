"""Reference values are from R's metafor 4.8: rma(test = "knha"), and predict(pi.type = "riley")."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from cdms import Clinic, report_of, study
from conftest import command, made_once
from omop_prognosis.evaluation.meta_analysis import random_effects
from omop_prognosis.sharing.overlap import cohort_sketch, sketches_agree

PLAN = {"models": ["cox", "last-egfr"], "features": {"use": "named", "predictors": ["age", "egfr"]}}
RESULTS = ["value", "low", "high", "prediction_low", "prediction_high", "tau2", "i2", "q", "q_p_value"]
AUCS = [(0.91, 0.885, 0.93), (0.86, 0.81, 0.9), (0.79, 0.73, 0.84), (0.88, 0.78, 0.95)]
SITES = {
    "roc_auc": AUCS,
    "c_index": AUCS,
    "observed_expected": [(1.1, 0.96, 1.25), (0.8, 0.62, 1), (1.45, 1.15, 1.8), (0.95, 0.55, 1.5)],
    "calibration_slope": [(1.05, 0.95, 1.15), (0.9, 0.75, 1.05), (0.7, 0.5, 0.9), (1.2, 0.8, 1.6)],
}
POOLED_AUC = [0.8643828, 0.7604885, 0.9275063, 0.4626678, 0.9792444, 0.1685104, 0.8186557, 20.59835, 1.275585e-4]
POOLED = [
    POOLED_AUC,
    POOLED_AUC,
    [1.06606648, 0.70734095, 1.60671841, 0.34327748, 3.3107262, 0.05274875, 0.79715221, 12.972763, 0.00469588],
    [0.93801119, 0.63182642, 1.24419596, 0.15850883, 1.7175135, 0.02356533, 0.75791695, 11.562336, 0.00904317],
]


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """What three sites sent, and the run that they validated. `tiny` has too few events to show anything.

    `alone` is of one model, on most of the patients of `north`.
    """

    def make(folder):
        run = op.run(study(**PLAN), Clinic(1500).write(folder / "cdm"), folder / "home")
        for seed, (name, size) in enumerate({"north": 600, "south": 400, "tiny": 20}.items(), 1):
            op.validate(run, Clinic(size, seed).write(folder / f"{name}-cdm"), folder / name)
            shutil.rmtree(folder / name / "patients")
        fewer = Clinic(600, 1)
        fewer.tables["cohort"] = fewer.tables["cohort"].query("subject_id <= 560")
        op.validate(run.path / "models/cox", fewer.write(folder / "fewer-cdm"), folder / "alone")

    return made_once("sent", tmp_path_factory, make)


def written(folder, template, results):
    """Sites like the `template`, each with its own rows of value, low and high, by metric."""
    for site in range(len(next(iter(results.values())))):
        path = shutil.copytree(template, folder / f"site{site}")
        rows = [("cox", 365, 365, "external", metric, *values[site], "") for metric, values in results.items()]
        pd.DataFrame(rows, columns=pd.read_csv(path / "metrics.csv").columns).to_csv(path / "metrics.csv", index=False)
        edit_json(path / "provenance.json", sketch=None)
        yield path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_bcg_trials_match_metafor():
    ratios = [-8893, -15854, -13481, -14416, -2175, -7861, -16209, 120, -4694, -13713, -3394, 4459, -173]
    errors = [5706, 4411, 6445, 1415, 2263, 831, 4722, 629, 2376, 2702, 1114, 7297, 2672]
    found = random_effects(np.array(ratios) / 1e4, np.array(errors) / 1e4)
    wanted = [-0.71453, -1.108453, -0.3206073, -2.009111, 0.5800511, 0.3132712, 0.9222394, 152.2841, 1.949582e-26]
    np.testing.assert_allclose([getattr(found, name) for name in RESULTS], wanted, rtol=1e-5)
    np.testing.assert_allclose(found.weights[:3], [0.05059592, 0.0636489, 0.0443607], rtol=1e-5)


def test_sites_that_agree_by_chance_get_the_normal_interval():
    found = random_effects(np.array([0.5, 0.51, 0.5]), np.array([0.1, 0.2, 0.15]))
    assert [found.value, found.low, found.high] == pytest.approx([0.5014754, 0.3509068, 0.652044])
    assert found.tau2 == found.i2 == 0
    assert found.prediction_low < found.low


def test_each_metric_is_pooled_on_its_own_scale(sent, tmp_path):
    op.pool(list(written(tmp_path, sent / "north", SITES)), tmp_path / "out", ["cox"])
    table = pd.read_csv(tmp_path / "out/pooled.csv")
    assert table.columns[:7].tolist() == ["model", "lookback", "horizon", "metric", "value", "low", "high"]
    assert table["metric"].tolist() == list(SITES)
    np.testing.assert_allclose(table[RESULTS], POOLED, rtol=1e-5)


def test_estimates_at_the_edge_and_missing_ones_are_named(sent, tmp_path):
    nothing = (np.nan,) * 3
    results = {
        "roc_auc": [(0.9, 0.8, 1), (0.85, 0.8, 0.9), (1, 1, 1)],
        "observed_expected": [(1.1, 0.9, 1.3), nothing, (0.9, np.nan, np.nan)],
    }
    found = op.pool(list(written(tmp_path, sent / "north", results)), tmp_path / "out", ["cox"])
    auc, ratio = found.metrics.to_dict("records")
    assert (auc["sites"], auc["sites_left_out"], ratio["sites"], ratio["sites_left_out"]) == (2, 1, 1, 2)
    assert 0.85 < auc["value"] < 0.9 and np.isnan([auc["prediction_low"], ratio["value"]]).all()
    assert auc["note"].startswith("site2 left out (no standard error")
    assert ratio["note"].startswith("not pooled: fewer than two sites gave an estimate; site1 left out (missing")
    assert "3 of the sites' 6 estimates were hidden, missing or without an interval" in report_of(found)


def test_the_command_pools_shareable_folders_and_keeps_names_as_text(sent, tmp_path):
    tiny = shutil.copytree(sent / "tiny", tmp_path / "=<b>$tiny$")
    done = command("pool", sent / "north", sent / "south", sent / "home", tiny, "--out", tmp_path / "out")
    assert "over 3 sites" in done.stderr and "internal validation" in done.stderr
    pooled, sites = (pd.read_csv(tmp_path / "out" / name) for name in ("pooled.csv", "sites.csv"))
    summary, parts = (table.query("model == 'cox' and metric == 'roc_auc'") for table in (pooled, sites))
    own = op.Run(sent / "south").metrics.query("model == 'cox'").set_index("metric")["value"]
    assert parts["site"].tolist() == ["north", "south", "home", "'=<b>$tiny$"]
    assert parts[["value", "events"]].iloc[1].tolist() == own[["roc_auc", "events"]].tolist()
    assert parts["value"].min() < summary["value"].item() < parts["value"].max()
    assert parts["weight"].sum() == pytest.approx(1) and summary["events"].item() == parts["events"].sum()
    assert "left out (hidden: fewer than 10" in summary["note"].item()
    page = (tmp_path / "out/report.html").read_text()
    assert "=&lt;b&gt;$tiny$" in page and "<b>$tiny" not in page and page.count("<img") == 2
    assert "A new site" in (tmp_path / "out/figures/forest-1.svg").read_text()


def test_a_site_may_lack_a_model_but_must_share_one(sent, tmp_path):
    found = op.pool([sent / "south", op.Run(sent / "alone")], tmp_path / "out").metrics.query("metric == 'roc_auc'")
    assert found["sites"].tolist() == [2, 1]
    assert "alone left out (missing: the site has no results of this model)" in found["note"].iloc[1]
    with pytest.raises(op.UserError, match="alone holds different models"):
        op.pool([sent / "alone", sent / "south", sent / "home"], tmp_path / "other", ["last-egfr"])


@pytest.mark.slow
def test_models_fitted_or_recalibrated_at_each_site_are_refused(sent, tmp_path):
    own = op.run(study(**PLAN), sent / "south-cdm", tmp_path / "own", models=["cox"])
    with pytest.raises(op.UserError, match="different models named cox: its weights"):
        op.pool([sent / "north", own], tmp_path / "out")
    again = op.validate(sent / "home/models/cox", sent / "south-cdm", tmp_path / "again", recalibrate=True)
    with pytest.raises(op.UserError, match="one site recalibrated it, and the other did not"):
        op.pool([sent / "north", again], tmp_path / "out")
    assert not (tmp_path / "out").exists()
    alike = list(written(tmp_path, again.path, {"roc_auc": AUCS}))
    assert "Each site recalibrated the models" in report_of(op.pool(alike, tmp_path / "out"))


def test_a_refusal_names_the_models_that_could_still_be_pooled(sent, tmp_path):
    path = shutil.copytree(sent / "south", tmp_path / "south") / "provenance.json"
    cox, other = json.loads(path.read_text())["models"]
    edit_json(path, models=[cox | {"calibration": "another"}, other])
    with pytest.raises(op.UserError, match=r"different models named cox.*add --models last-egfr"):
        op.pool([sent / "north", path.parent], tmp_path / "out")


def test_one_site_twice_is_refused_even_with_other_results(sent, tmp_path):
    copy = shutil.copytree(sent / "south", tmp_path / "copy")
    with pytest.raises(op.UserError, match="given twice"):
        op.pool([sent / "south", sent / "north/../south"], tmp_path / "out")
    edit_json(copy / "provenance.json", sketch=None)
    with pytest.raises(op.UserError, match="same patients"):
        op.pool([sent / "north", sent / "south", copy], tmp_path / "out")
    with pytest.raises(op.UserError, match="same patients"):
        op.pool([sent / "north", sent / "alone"], tmp_path / "out")


def test_sketches_tell_strangers_from_the_same_people_at_any_size():
    random = np.random.default_rng(0)

    def people(size):
        times = {name: random.integers(10**9, size=size) for name in ("birth", "index_time")}
        return pd.DataFrame({"person_id": range(size), "gender": op.MALE, **times})

    sketches = [cohort_sketch(people(size)) for size in (256, 300, 520, 1100, 5000) * 8]
    assert not any(sketches_agree(one, other) for at, one in enumerate(sketches) for other in sketches[:at])
    everyone = people(5000)
    for earlier, later in ((1000, 1100), (3000, 5000)):
        assert sketches_agree(cohort_sketch(everyone[:earlier]), cohort_sketch(everyone[:later]))
    assert cohort_sketch(everyone[:255]) is None


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("study.toml", lambda text: text.replace("id = 2", "id = 3"), "differ in outcome.cohort_definition_id"),
        ("study.toml", lambda text: text.replace(str(1619025), "1"), "differ in concept_sets.egfr"),
        ("run.json", lambda text: text.replace("true", "false"), "did not finish"),
        ("run.json", None, "not the output of `validate` or `run`"),
        ("provenance.json", None, "has no provenance.json"),
        ("provenance.json", lambda text: text[:40], "provenance.json is damaged"),
        ("metrics.csv", lambda text: text.replace(",", ";"), "metrics.csv is damaged"),
        ("metrics.csv", lambda text: text + text.partition("\n")[2], "metrics.csv is damaged"),
        ("metrics.csv", lambda text: text.partition("\n")[0], "metrics.csv is damaged"),
    ],
)
def test_a_folder_that_does_not_belong_is_refused_with_the_cause(file, change, message, sent, tmp_path):
    path = shutil.copytree(sent / "south", tmp_path / "south") / file
    if change:
        path.write_text(change(path.read_text()))
    else:
        path.unlink()
    with pytest.raises(op.UserError, match=message):
        op.pool([sent / "north", path.parent], tmp_path / "out")


def test_wrong_arguments_are_refused(sent, tmp_path):
    with pytest.raises(op.UserError, match="at least two sites"):
        op.pool(sent / "north", tmp_path)
    with pytest.raises(op.UserError, match=r"No site has a model named 'kox'. Choose from: cox, last-egfr"):
        op.pool([sent / "north", sent / "south"], tmp_path, ["kox"])
    with pytest.raises(op.UserError, match="holds the output of `validate`"):
        op.pool([sent / "north", sent / "south"], sent / "south")
