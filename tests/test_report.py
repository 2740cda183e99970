import base64
import os
import re
import shutil
import stat

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import omop_prognosis as op
from conftest import QUICK, command, rewrite

pytestmark = pytest.mark.slow
HOSTILE = "=HYPERLINK(1) <script>alert(1)</script> ![x](http://example.org/x) $\\frac{$ {{7*7}}"
OFFSET = 7_654_321_000_000


@pytest.fixture(scope="module")
def awkward_run(hospital, tmp_path_factory):
    """A rare subgroup, a rule that drops three patients, a rare code, and text that wants to be code."""
    folder = tmp_path_factory.mktemp("awkward")
    members = op.cohort("ckd", hospital, folder / "first")["person_id"].tolist()

    def change(name, frame):
        if name == "person":
            frame.loc[frame["person_id"].isin(members[:3]), "year_of_birth"] = 2009
            frame.loc[frame["person_id"].isin(members[3:8]), "race_concept_id"] = 8557
        if name == "condition_occurrence":
            frame.loc[frame["person_id"].isin(members[8:12]), "condition_concept_id"] = 987654321
        if name == "concept":
            frame["concept_name"] = HOSTILE
        return frame.assign(**{key: frame[key] + OFFSET for key in ("person_id", "subject_id") if key in frame})

    overrides = {
        "models": ["xgboost", "proq-bert"],
        "horizons": [120, 1460],
        "name": HOSTILE,
        "description": HOSTILE,
        "split.test": 0.45,
    }
    study = op.load_study("ckd", QUICK | overrides | {"cohort.egfr": "reported"})
    return op.run(study, rewrite(hospital, folder / "cdm", change), folder / "run")


def shareable(run):
    return [path for path in run.path.rglob("*") if path.is_file() and "patients" not in path.parts]


def test_nothing_outside_patients_names_a_person_a_date_or_a_rare_code(awkward_run):
    for path in shareable(awkward_run):
        content = path.read_bytes()
        assert b"7654321000" not in content, path
        assert b"987654321" not in content, path
        assert not re.search(rb"20\d\d-\d\d-\d\d", content), path
    assert {path.suffix for path in shareable(awkward_run)} <= {
        ".json",
        ".toml",
        ".md",
        ".safetensors",
        ".csv",
        ".html",
        ".svg",
        ".pdf",
    }
    assert (awkward_run.path / "patients/figures/shap-xgboost.png").exists()
    for path in [awkward_run.path / "patients", *(awkward_run.path / "patients").rglob("*")]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_small_counts_are_hidden_with_what_would_give_them_back(awkward_run):
    flow = pd.read_csv(awkward_run.path / "attrition.csv", dtype=str).set_index("step")
    assert flow.loc["Left out: under 18", "removed"] == "<10"
    totals = pd.to_numeric(flow["remaining"], errors="coerce").dropna()
    assert not (-totals.diff()).between(1, 9).any()
    table = pd.read_csv(awkward_run.path / "tables/characteristics.csv", dtype=str).query("characteristic == 'race'")
    for column in ("development", "test"):
        if "<10" in table[column].tolist():
            assert "hidden" in table[column].tolist()
    assert "<10" in table.query("level == 'Pacific Islander'").iloc[0].tolist()
    metrics = awkward_run.metrics
    assert not metrics.query("metric in ('events', 'patients')")["value"].between(1, 9).any()
    exact = pd.read_csv(awkward_run.path / "patients/metrics.csv").query("metric == 'events' and 0 < value < 10")
    assert len(exact)
    assert metrics.merge(exact[["horizon", "split"]]).query("metric != 'patients'")["value"].isna().all()
    assert metrics["note"][metrics["value"].isna()].notna().all()


def test_users_text_stays_text(awkward_run, tmp_path):
    assert all("<script>" not in path.read_text() for path in awkward_run.path.rglob("report.html"))
    card = (awkward_run.path / "models/xgboost/README.md").read_text()
    assert "<script>" not in card
    assert "![x](" not in card
    assert "{{7\\*7}}" in card
    from omop_prognosis.folder import write_csv

    write_csv(pd.DataFrame({"name": [HOSTILE, "@x"], "value": [-1.5, 2]}), tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv").to_dict("list") == {"name": [f"'{HOSTILE}", "'@x"], "value": [-1.5, 2]}


def test_pages_open_in_a_browser_with_no_error_and_no_request(every_model, covid_run, awkward_run, hospital, tmp_path):
    browser_path = shutil.which("chromium")
    if not browser_path and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    patient = tmp_path / "patient.html"
    command(
        "explain",
        every_model.path / "models/proq-bert",
        "--cdm",
        hospital,
        "--person",
        every_model.labels.person_id[0],
        "--out",
        patient,
    )
    assert stat.S_IMODE(patient.stat().st_mode) == 0o600
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=["--disable-background-networking"])
        reports = [run.path / "report.html" for run in (covid_run, awkward_run, every_model)]
        for path in [patient, every_model.path / "patients/report.html", *reports]:
            page, seen = browser.new_page(), []
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda happening, seen=seen: seen.append(happening))
            page.on("request", lambda request, seen=seen: seen.append(request.url))
            page.goto(path.as_uri())
            assert seen == [path.as_uri()]
            assert page.evaluate(
                "document.images.length && [...document.images].every(image => image.naturalWidth > 0)"
            )
        assert [title for title in page.locator("h2").all_inner_texts() if title != "Coefficients"] == [
            *("Flow chart", "Table 1: the patients", "Cumulative incidence", "Results", "Subgroups", "Importance"),
            *("Learning curves", "Data coverage", "Methods", "TRIPOD+AI items"),
        ]
        assert re.search(
            r"is the best of \d+ models.*ROC-AUC is 0\.\d+ \(.*rival.*slope", page.inner_text(".answer"), re.S
        )
        assert page.pdf().startswith(b"%PDF")


def test_importance_goes_by_concept_name(every_model):
    figure = (every_model.path / "figures/importance.svg").read_text()
    assert all(text in figure for text in ("eGFR, last", "Simulated ", "mean attention", "when removed", "SHAP"))
    assert base64.b64encode(figure.encode()).decode() in (every_model.path / "report.html").read_text()


def test_explain_gives_the_runs_own_risks(every_model, hospital, tmp_path):
    risks = every_model.predictions.query("model == 'xgboost'")
    person = risks.loc[risks["risk"].idxmax(), "person_id"]
    found = op.explain(every_model.path / "models/xgboost", hospital, person, tmp_path / "one.png")
    assert found.risks.dropna().tolist() == pytest.approx(risks.query("person_id == @person")["risk"].tolist())
    assert {"LAB:egfr", "LAB:creatinine"} & set(found.drivers.index[:3])
    with pytest.raises(op.UserError, match="not in the person table"):
        op.explain(every_model.path / "models/xgboost", hospital, 10**9, tmp_path / "nobody.png")
