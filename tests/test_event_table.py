"""What reaches a model: coded results, observations' values, ancestors, and labs from any catalogue."""

import shutil
import tomllib
from datetime import datetime

import numpy as np
import pytest

import omop_prognosis as op
from cdms import Clinic, study
from omop_prognosis.testing import TinyCdm, timelines_of
from stored_risks import STORED

HBA1C, IFCC_HBA1C, CYSTATIN, PACK_YEARS, SMOKING, POSITIVE = 3004410, 40762352, 3030366, 4151768, 4275495, 9191
CYSTATIN_LAB = {"concepts": [CYSTATIN], "unit": "mg/L", "plausible": [0.1, 15], "factors": {"mg/dL": 10}}


def events_of(cdm, site=None):
    with timelines_of(cdm, {1: "2020-12-31"}, site=site) as timelines:
        table = timelines.to_arrow()
    assert table.schema == op.EVENT_SCHEMA
    return table.to_pylist()


def test_the_table_carries_answers_values_ancestors_and_when_each_became_known(tmp_path):
    cdm = TinyCdm().person(1).visit(1, "2020-01-01 08:00", "2020-01-05 12:00")
    cdm.condition(1, 201826, "2020-01-01 09:00", visit_occurrence_id=1)
    cdm.record("measurement", 1, 706163, "2020-02-01 10:00", value_as_concept_id=POSITIVE)
    cdm.record("observation", 1, PACK_YEARS, "2020-03-01 10:00", value_as_number=30, unit_concept_id=9448)
    cdm.record("observation", 1, SMOKING, "2020-04-01 10:00", value_as_concept_id=4298794)
    cdm.record("observation", 1, SMOKING, "2021-01-01 10:00", value_as_concept_id=4310250)
    for ancestor in (201826, 201820, 31821):
        cdm.add("concept_ancestor", ancestor_concept_id=ancestor, descendant_concept_id=201826)
    diagnosis, test, pack_years, smoking = events_of(cdm.write(tmp_path))
    assert diagnosis["code"]["ancestors"] == [31821, 201820]
    assert [diagnosis[key] for key in ("visit_start", "time", "known")] == [
        datetime(2020, 1, 1, 8),
        datetime(2020, 1, 1, 9),
        datetime(2020, 1, 5, 12),
    ]
    assert (test["value"], test["value_concept"], test["visit_start"]) == (None, POSITIVE, None)
    assert (pack_years["code"]["name"], pack_years["value"]) == (f"OBSERVATION:{PACK_YEARS}/9448", 30)
    assert (smoking["code"]["name"], smoking["value_concept"]) == (f"OBSERVATION:{SMOKING}", 4298794)


@pytest.mark.parametrize(
    "code",
    [
        op.Code(op.Domain.DRUG, 1308216),
        op.Code(op.Domain.LAB, 904_000_001, unit=8840),
        op.Code(op.Domain.LAB, lab="hba1c"),
        *(op.Code(op.Domain.LAB, lab="crp", unit=unit) for unit in (-1, -2, -3)),
    ],
)
def test_a_code_comes_back_from_its_stored_name(code):
    assert op.Code.from_name(code.name) == code


def test_common_labs_are_converted_to_published_equivalents(tmp_path):
    """53 mmol/mol is 7.0% by the NGSP's master equation. The rest follow from molar masses."""
    given = {
        ("hba1c", 53, "mmol/mol"): 7.0,
        ("total_cholesterol", 5.17, "mmol/L"): 200,
        ("triglycerides", 1.69, "mmol/L"): 150,
        ("bilirubin", 17.1, "umol/L"): 1,
        ("lactate", 18, "mg/dL"): 2,
        ("troponin_t", 0.014, "ng/mL"): 14,
        ("uric_acid", 357, "umol/L"): 6,
        ("magnesium", 2, "mEq/L"): 2.43,
        ("weight", 154, "lb"): 69.9,
    }
    cdm = TinyCdm().person(1)
    for day, (name, value, unit) in enumerate(given, 1):
        cdm.lab(1, name, f"2020-01-0{day}", value, unit)
    cdm.lab(1, "troponin_i", "2020-02-01", 0.04, None).record(
        "measurement", 1, IFCC_HBA1C, "2020-03-01", value_as_number=53
    )
    *converted, troponin, by_concept = events_of(cdm.write(tmp_path))
    assert [event["code"]["name"] for event in converted] == [f"LAB:{name}" for name, _, _ in given]
    assert [event["value"] for event in converted] == pytest.approx(list(given.values()), rel=0.003)
    assert (troponin["code"]["name"], by_concept["value"]) == ("LAB:troponin_i/no-unit", pytest.approx(7, abs=0.01))


def test_a_study_or_a_site_adds_a_lab(tmp_path):
    cdm = TinyCdm().person(1)
    for value, unit in ((1.2, {"unit_concept_id": 8751}), (0.2, {"unit_source_value": "MG/DL"}), (90, {})):
        cdm.record("measurement", 1, CYSTATIN, "2020-01-01", value_as_number=value, **unit)
    cdm.record("measurement", 1, CYSTATIN, "2020-01-02", value_as_number=3, unit_source_value="Arb. U / ml")
    lab = CYSTATIN_LAB | {"factors": {"mg/dL": 10, "arb.U/mL": 2}}
    plan = op.load_study("ckd", {"labs.cystatin_c": lab})
    for given in ({"site": op.Site(labs={"cystatin_c": lab})}, {"catalogue": plan.catalogue}):
        with op.open_cdm(cdm.write(tmp_path), **given) as view:
            assert sorted(view.fetch(view.lab("cystatin_c"))["value"]) == pytest.approx([1.2, 2, 6])


@pytest.mark.parametrize(
    ("name", "lab", "message"),
    [
        ("mine", {"unit": "g", "plausible": [0, 1]}, "needs `concepts`"),
        ("mine", CYSTATIN_LAB | {"plausible": [15, 0.1]}, "least, greatest"),
        ("mine", CYSTATIN_LAB | {"above": [20, "nmol/L"]}, "'nmol/L' needs an entry"),
        ("mine", CYSTATIN_LAB | {"counts_as": "creatinine"}, "must stay in mg/dL"),
        ("creatinine", {"unit": "umol/L", "plausible": [10, 3000]}, "must stay in mg/dL"),
        ("two words", CYSTATIN_LAB, "labs.two words"),
    ],
)
def test_a_lab_that_would_mislead_is_refused(name, lab, message):
    with pytest.raises(op.UserError, match=message):
        assert op.load_study("ckd", {"labs": {name: lab}}).catalogue


def test_a_stored_study_holds_the_sets_that_it_used_and_its_own(every_model, tmp_path):
    stored = tomllib.loads((every_model.path / "models/xgboost/study.toml").read_text())
    assert {"egfr", "esrd", "visit_inpatient"} <= set(stored["concept_sets"])
    assert not {"asthma", "covid19", "hba1c", "mpv"} & set(stored["concept_sets"])
    assert stored["labs"]["creatinine"]["unit"] == "mg/dL"
    keys = {"cohort": {"use": "cohort-table", "cohort_definition_id": 1}, "outcome": {"use": "death"}}
    plan = op.load_study("ckd", keys | {"concept_sets": {'my "own"': [1]}, "labs.cystatin_c": CYSTATIN_LAB})
    cdm = TinyCdm().person(1).add("cohort", subject_id=1, cohort_definition_id=1, cohort_start_date="2025-01-01")
    op.cohort(plan, cdm.write(tmp_path / "cdm"), tmp_path / "out")
    assert len((tmp_path / "out/study.toml").read_text().splitlines()) < 80
    again = op.load_study(tmp_path / "out/study.toml").catalogue
    assert (again.labs, again.concept_sets) == (plan.catalogue.labs, plan.catalogue.concept_sets)


def test_an_older_bundle_still_reads_the_codes_that_it_was_trained_on(tmp_path):
    """Its HbA1c was a code for a concept and unit, and its observations had no unit."""
    model = shutil.copytree(STORED[0] / "models/proq-bert", tmp_path / "model")
    cdm = TinyCdm().person(1).lab(1, "hba1c", "2020-01-01", 7)
    cdm.record("observation", 1, PACK_YEARS, "2020-03-01", value_as_number=30, unit_concept_id=9448)
    for month in (1, 6):
        cdm.lab(1, "egfr", f"2020-0{month}-10", 40)
    state = (model / "event_tokenizer.json").read_text()
    for old, new in (("LAB:potassium", f"LAB:{HBA1C}/8554"), ("LAB:sodium", f"OBSERVATION:{PACK_YEARS}")):
        state = state.replace(old, new)
    (model / "event_tokenizer.json").write_text(state)
    drivers = op.explain(model, cdm.write(tmp_path / "cdm"), 1, tmp_path / "patient.svg").drivers
    assert np.isin([f"LAB:{HBA1C}/8554", f"OBSERVATION:{PACK_YEARS}"], drivers.index).all()


def test_a_concept_cannot_be_in_two_labs(tmp_path):
    site = op.Site(labs={"mine": CYSTATIN_LAB | {"concepts": [3016723]}})
    with pytest.raises(op.UserError, match="'creatinine' and 'mine' both have the concept 3016723"):
        events_of(TinyCdm().person(1).lab(1, "creatinine", "2020-01-01", 1).write(tmp_path), site)


def test_a_model_needs_a_sites_lab_in_the_same_unit_and_takes_one_that_feeds_it(tmp_path):
    clinic, local = Clinic(400, effect=0), 2_000_000_001
    values = clinic.random.uniform(0.5, 3, 400).round(1)
    cdm = clinic.lab(CYSTATIN, values).cohort(2, 50, values > 2).write(tmp_path / "cdm")
    run = op.run(study(models=["lasso"]), cdm, tmp_path / "run", op.Site(labs={"cystatin_c": CYSTATIN_LAB}))
    for labs in ({}, {"cystatin_c": CYSTATIN_LAB | {"unit": "mg/dL", "factors": {}}}):
        with pytest.raises(op.UserError, match=r"a lab 'cystatin_c' with unit = .mg/L"):
            op.predict(run, cdm, site=op.Site(labs=labs))
    clinic.tables["measurement"]["measurement_concept_id"] = clinic.tables["measurement"][
        "measurement_concept_id"
    ].replace(CYSTATIN, local)
    labs = {"cystatin_c": CYSTATIN_LAB, "local": CYSTATIN_LAB | {"concepts": [local], "counts_as": "cystatin_c"}}
    found = op.predict(run, clinic.write(tmp_path / "other"), site=op.Site(labs=labs)).risks
    np.testing.assert_allclose(found["risk"], run.predictions["risk"])
