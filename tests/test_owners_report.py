"""The owner's report beside the shareable one."""

import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import omop_prognosis as op
from cdms import UACR, Clinic, report_of, study
from omop_prognosis.labelling.attrition import AttritionStep, attrition_table
from omop_prognosis.report import flow_chart
from omop_prognosis.report.curve_points import CalibrationCurve
from omop_prognosis.report.figures import COLOURS
from test_evaluation import world

HOSTILE = "=<script>alert(1)</script>"


class Line(op.Model):
    """A guess that offers coefficients."""

    def fit(self, task, folders):
        return self.load(folders, task.horizons).predict(task.timelines)

    def load(self, folders, horizons):
        return FittedLine(len(horizons))


class FittedLine(op.Fitted):
    coefficients = (
        {"term": "LAB:egfr last", "coefficient": np.log(0.5), "low": -1.0, "high": -0.5, "ratio": "hazard ratio"},
        {"term": HOSTILE, "coefficient": 0.0, "low": np.nan, "high": np.nan, "ratio": "hazard ratio"},
    )

    def __init__(self, horizons):
        self.horizons = horizons

    def predict(self, timelines):
        return np.tile(0.1 + timelines.samples[["person_id"]].to_numpy() % 7 / 20, self.horizons)


class Plugin:
    @op.hookimpl
    def register_models(self):
        return {"line": Line}


@pytest.fixture(scope="module")
def clinic():
    """Three people are never observed, and a third have no uACR."""
    clinic = Clinic(900, rate=0.1, deaths=0.1, losses=0.1)
    clinic.tables["observation_period"] = clinic.tables["observation_period"].query("person_id > 3")
    return clinic.lab(UACR, 5.0, clinic.ids % 3 > 0, days=-30).lab(UACR, clinic.ids * 1.0, clinic.ids % 3 > 0)


@pytest.fixture(scope="module")
def run(clinic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("owner")
    keys = {"horizons": [60, 730], "models": ["line", "last-egfr"], "thresholds": {"730": [0.1, 0.3]}}
    plan = op.load_study(study(), keys | {"reference": "last-egfr"}, op.Registry(Plugin()))
    return op.run(plan, clinic.write(folder / "cdm"), folder / "run")


def texts_in(figure):
    return [html.unescape(text) for text in re.findall(r"<!-- (.*?) -->", figure.read_text())]


def test_the_owner_sees_what_the_shared_report_hides(run):
    shared, owners = report_of(run), report_of(op.Run(run.path / "patients"))
    early = op.Labels.of(run.labels.query("split == 'test'")).case(60).sum()
    assert 0 < early < 10
    assert re.search(rf"60 line \d+ {early} 0\.", owners)
    assert re.search(r"60 line \d+ hidden hidden", shared)
    assert not re.search(r"hidden|<10|rounded|about \d+ |may be shared", owners)
    assert "keep it inside the hospital" in owners
    assert "keep it inside" not in shared
    assert {"performance-test", "calibration-test", "risk-groups-test", "flow-chart"} <= set(run.figures)
    assert not any("<image" in figure._repr_svg_() for figure in run.figures.values())
    assert all(figure.path.with_suffix(".pdf").exists() for figure in run.figures.values())


def test_run_gives_the_owners_tables_and_shows_itself(run, tmp_path):
    rows = run.predictions.query("split == 'test' and horizon == 730 and model == 'last-egfr'").merge(run.labels)
    found = run.tables["metrics"].query("split == 'test' and horizon == 730 and model == 'last-egfr'")
    wanted = op.concordance_index(op.Labels.of(rows), rows["risk"], 730)
    assert found.set_index("metric")["value"]["c_index"] == pytest.approx(wanted, abs=1e-13)
    flagged = run.tables["thresholds"].query("model == 'last-egfr' and metric == 'flagged'")
    assert flagged["value"].tolist() == pytest.approx([(rows["risk"] >= level).mean() for level in (0.1, 0.3)])
    shared = run.thresholds["value"].dropna()
    assert shared.tolist() == pytest.approx(run.tables["thresholds"]["value"][shared.index].round(4).tolist())
    assert "data owner&#x27;s copy" in run._repr_html_()

    sent = op.Run(shutil.copytree(run.path, tmp_path / "sent", ignore=shutil.ignore_patterns("patients")))
    assert "This page may be shared" in sent._repr_html_()
    with pytest.raises(op.UserError, match="only its owner can read it"):
        _ = sent.tables


def test_table_one_has_the_last_lab_values_with_units_and_missingness(run):
    tested = run.labels.query("split == 'test'")["person_id"]
    measured, rows = tested[tested % 3 > 0], "characteristic == 'uACR, mg/g'"
    low, middle, high = measured.quantile([0.25, 0.5, 0.75])
    quartiles, missing = run.tables["characteristics"].query(rows)["test"]
    assert list(map(float, re.findall(r"[\d.]+", quartiles))) == pytest.approx([middle, low, high], abs=0.06)
    assert missing == f"{len(tested) - len(measured)} ({(tested % 3 == 0).mean():.1%})"
    shared = pd.read_csv(run.path / "tables/characteristics.csv").query(rows)["test"].iloc[1]
    assert shared.split()[0] == op.rounded_count(len(tested) - len(measured))


def test_the_flow_chart_has_no_empty_step_and_ends_in_the_splits(run):
    owners, shared = texts_in(run.figures["flow-chart"].path), texts_in(run.path / "figures/flow-chart.svg")
    assert [text for text in owners if text[0] == "•"] == ["• outside every observation period: 3"]
    assert [text for text in shared if text[0] == "•"] == ["• outside every observation period: <10"]
    assert "n = 900" not in shared
    for split, rows in run.labels.groupby("split"):
        at = owners.index(split.capitalize())
        assert owners[at + 1 : at + 3] == [
            f"n = {len(rows)}",
            f"Events by 730 days: {op.Labels.of(rows).case(730).sum()}",
        ]
    rules = [
        AttritionStep("all"),
        AttritionStep("wider"),
        AttritionStep("in"),
        *(AttritionStep(r, True) for r in "abc"),
    ]
    boxes = flow_chart.steps(attrition_table(list(zip(rules, [90, 90, 70, 50, 50, 30], strict=True))))
    assert boxes == (
        ("", "all\nn = 90"),
        ("Others: 20", "in\nn = 70"),
        ("Left out\n• a: 20\n• c: 20", "Analysed\nn = 30"),
    )


def test_numbers_at_risk_are_those_of_the_risk_groups(run):
    rows = run.predictions.query("split == 'test' and horizon == 730 and model == 'last-egfr'").merge(run.labels)
    wanted = [(rows.query("risk >= 0.3")["days"] >= day).sum() for day in range(0, 731, 146)]
    owners, shared = (texts_in(folder / "figures/risk-groups-test.svg") for folder in (run.path / "patients", run.path))
    start = owners.index("Number at risk") + 2
    assert owners[start - 1 : start + 6] == ["30% or more", *map(str, wanted)]
    numbers = [text for text in shared[shared.index("Number at risk") :] if text.isdigit()]
    assert numbers
    assert all(int(text) % 10 == 0 for text in numbers)


def test_a_model_keeps_its_colour_in_every_figure(run):
    """`last-egfr` is first by name, although not in the study. It leads, so its line is the thick one."""
    for name in ("performance-test", "calibration-test"):
        assert re.search(rf"stroke: {COLOURS[0].lower()}; stroke-width: 2\.2", run.figures[name]._repr_svg_())


def test_coefficients_are_shown_as_ratios_under_their_names(run):
    assert "Hazard ratio Coefficient eGFR, last 0.50 (0.37 to 0.61) -0.69 (-1.00 to -0.50)" in report_of(run)
    assert all("<script>" not in path.read_text() for path in run.path.rglob("report.html"))
    assert pd.read_csv(run.path / "tables/coefficients.csv")["term"].tolist() == ["eGFR, last", f"'{HOSTILE}"]


def test_methods_are_prose_with_no_rule_that_removed_nobody(run):
    methods = re.search(r"Data and participants\..*? Settings Part", report_of(run))[0]
    assert "We excluded patients by one criterion: outside every observation period." in methods
    assert (
        "We evaluated 2 models: line, a guess that offers coefficients; and last-egfr, the last eGFR alone." in methods
    )
    assert "At thresholds of risk of 10% and 30% by day 730" in methods
    assert "Reclassification was measured against last-egfr" in methods
    assert "_" not in methods


@pytest.mark.slow
def test_recalibration_reports_before_and_after_and_few_events_get_no_verdict(run, tmp_path):
    cdm = Clinic(160, 1, rate=0.4).write(tmp_path / "cdm")
    plain, again = (op.validate(run, cdm, tmp_path / str(refit), recalibrate=refit) for refit in (False, True))
    judged = again.labels.query("split == 'external'")
    found = again.tables["metrics"].query("split == 'external' and horizon == 730 and model == 'last-egfr'")
    for one, metric in ((plain, "observed_expected_before"), (again, "observed_expected")):
        rows = one.predictions.query("horizon == 730 and model == 'last-egfr'").merge(judged)
        wanted = op.observed_expected_ratio(op.Labels.of(rows), rows["risk"], 730)
        assert found.set_index("metric")["value"][metric] == pytest.approx(wanted)
    assert re.search(r"Before recalibration, the slope was .* observed/expected was [2-9]\.", report_of(again))
    assert "before recalibration" in texts_in(again.figures["calibration-external"].path)
    assert set(again.tables["thresholds"]["reference"].dropna()) == {"last-egfr"}
    assert re.search(r"judge calibration: \d\d, of the 100 advised, although its risks look too low", report_of(plain))
    assert "not calibrated" not in report_of(plain)


def test_a_smooth_curve_ends_on_no_patients_risk():
    labels, risk = world(600, 11)
    curve = CalibrationCurve.fit(risk, labels, np.arange(600), 1)
    assert curve.predicted[[0, -1]] == pytest.approx(op.significant(np.sort(risk)[[9, -10]], 2))
    assert not np.isin([*curve.predicted, *curve.marks], risk).any()
