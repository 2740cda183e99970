"""`export`, judged by the `meds` package and by what the core's own models may see."""

import json
from collections import Counter

import meds
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import omop_prognosis as op
from cdms import CREATININE, Clinic, study
from conftest import command
from omop_prognosis.testing import TinyCdm, timelines_of


def data_of(root, split=""):
    return pd.concat(pd.read_parquet(path) for path in sorted((root / "data" / split).rglob("*.parquet")))


def splits_of(path):
    return pd.read_parquet(path).set_index("subject_id")["split"]


def assert_valid(root):
    subjects, codes = [], set()
    for path in (root / meds.data_subdirectory).rglob("*.parquet"):
        meds.DataSchema.validate(rows := pq.read_table(path))
        order = [("subject_id", "ascending", "at_start"), ("time", "ascending", "at_start")]
        assert rows.equals(rows.sort_by(order))
        subjects += rows["subject_id"].unique().to_pylist()
        codes.update(rows["code"].to_pylist())
    assert len(subjects) == len(set(subjects)) > 0
    meds.CodeMetadataSchema.validate(listed := pq.read_table(root / meds.code_metadata_filepath))
    assert listed["code"].to_pylist() == sorted(codes)
    meds.DatasetMetadataSchema.validate(json.loads((root / meds.dataset_metadata_filepath).read_text()))
    for path in root.glob("labels/*/*/*.parquet"):
        meds.LabelSchema.validate(labels := pq.read_table(path))
        shard = pd.read_parquet(root / "data" / path.parent.name / path.name)  # MEDS-Tab pairs them by name
        assert set(labels["subject_id"].to_pylist()) <= set(shard["subject_id"])
        meds.SubjectSplitSchema.validate(splits := pq.read_table(root / meds.subject_splits_filepath))
        assert sorted(splits["subject_id"].to_pylist()) == sorted(subjects)
    assert not any(path.stat().st_mode & 0o077 for path in (root, *root.rglob("*.parquet")))


def test_each_record_has_the_time_when_it_became_known(tmp_path):
    big = 2**53 + 1
    tiny = TinyCdm().person(big, born=1960, female=True).person(2).death(big, "2021-05-05")
    tiny.visit(big, "2020-03-01 08:00:00", "2020-03-09 12:00:00")
    tiny.condition(big, 201826, "2020-03-01 09:00:00", visit_occurrence_id=1)
    tiny.lab(big, "creatinine", "2020-03-02 00:00:00", 88.4, "umol/L", operator_concept_id=4171756)
    tiny.record("observation", big, 77, "2020-04-01", value_as_concept_id=4188540)
    tiny.visit(2, "2022-01-01 08:00:00", "2022-01-05", visit_type_concept_id=32220)
    tiny.condition(2, 201826, "2022-01-02", visit_occurrence_id=2)
    tiny.add("concept", concept_id=201826, concept_name="Diabetes", vocabulary_id="SNOMED", concept_code="44054006")
    done = command("export", "--cdm", tiny.write(tmp_path / "cdm"), "--out", out := tmp_path / "meds")
    assert_valid(out)
    rows = data_of(out).query("subject_id == @big")
    assert list(zip(map(str, rows["time"]), rows["code"], strict=True)) == [
        ("NaT", "GENDER:8532"),
        ("1960-07-01 00:00:00", meds.birth_code),
        ("2020-03-01 08:00:00", "VISIT:9201"),
        ("2020-03-02 23:59:59", "LAB:creatinine"),
        ("2020-03-09 12:00:00", "CONDITION:201826"),
        ("2020-03-09 12:00:00", "VISIT_END:9201"),
        ("2020-04-01 23:59:59", "OBSERVATION:77=4188540"),
        ("2021-05-05 23:59:59", meds.death_code),
    ]
    rows = rows.set_index("code")
    assert str(rows["stated_time"]["CONDITION:201826"]) == "2020-03-01 09:00:00"
    assert rows.loc["LAB:creatinine", ["numeric_value", "bound"]].tolist() == pytest.approx([1, -2], abs=0.001)
    assert data_of(out).query("subject_id == 2")["code"].tolist() == ["GENDER:8507", meds.birth_code, "VISIT:9201"]
    assert "condition_occurrence: left out 1 rows of hospital stays that have not ended" in done.stderr
    tiny.add("cohort", cohort_definition_id=1, subject_id=2, cohort_start_date="2021-01-01")
    of_study = op.export(study(), tiny.write(tmp_path / "cdm"), tmp_path / "study")
    left_out = json.loads((of_study / "run.json").read_text())["not_yet_coded"]
    assert left_out == {"condition_occurrence": 1, "observation": 0}
    codes = pd.read_parquet(out / meds.code_metadata_filepath).set_index("code")
    assert codes["description"]["CONDITION:201826"] == "Diabetes"
    assert codes["parent_codes"]["CONDITION:201826"].tolist() == ["SNOMED/44054006"]
    assert codes["unit"]["LAB:creatinine"] == "mg/dL"


def test_a_tool_sees_at_each_prediction_time_the_events_that_our_models_see(tmp_path):
    cdm = op.simulate(120, tmp_path / "cdm", seed=3, habits="all")
    design = op.load_study("covid", {"split": {"use": "random"}})
    root = op.export(design, cdm, tmp_path / "meds")
    assert_valid(root)
    cutoffs = pd.read_parquet(root / "patients/labels.parquet").rename(columns={"person_id": "subject_id"})
    cutoffs = cutoffs.drop_duplicates("subject_id")
    rows = data_of(root).merge(cutoffs, on="subject_id")
    rows = rows[~rows["code"].str.match("VISIT|MEDS|GENDER|RACE|ETHNICITY")]
    assert ((rows["stated_time"] <= rows["cutoff_time"]) & (rows["time"] > rows["cutoff_time"])).any()
    rows = rows[rows["time"] <= rows["cutoff_time"]]
    codes = rows["code"].str.split("=").str[0]
    theirs = Counter(zip(rows["subject_id"], codes, rows["numeric_value"].fillna(0), strict=True))
    with timelines_of(cdm, cutoffs.set_index("subject_id")["cutoff_time"].astype(str).to_dict()) as timelines:
        events = timelines.to_arrow().flatten().to_pandas()
    ours = Counter(zip(events["person_id"], events["code.name"], events["value"].fillna(0), strict=True))
    assert theirs <= ours
    # A fallback eGFR gives way to a better one of its day, even if that comes after the cutoff.
    assert {code for _, code, _ in ours - theirs} <= {"LAB:egfr"}


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    people = Clinic(200, deaths=0.2, losses=0.3).lab(CREATININE, 1.0, days=400)
    return people.write(tmp_path_factory.mktemp("export") / "cdm")


def test_censored_samples_have_no_label_and_the_split_is_the_studys(clinic, tmp_path):
    root = op.export(study(horizons=[365, 730]), clinic, tmp_path / "meds")
    assert_valid(root)
    ours = pd.read_parquet(root / "patients/labels.parquet").set_index("person_id")
    for horizon in (365, 730):
        labels = pd.read_parquet(root / f"labels/{horizon}d").set_index("subject_id")
        early = ours["days"] <= horizon
        assert set(ours["status"][early]) == {"event", "competing", "censored"}
        known = ours[~early | (ours["status"] != "censored")]
        assert labels["prediction_time"].to_dict() == known["cutoff_time"].to_dict()
        assert set(labels.index[labels["boolean_value"]]) == set(ours.index[early & (ours["status"] == "event")])
    splits = splits_of(root / meds.subject_splits_filepath)
    words = {"train": meds.train_split, "validation": meds.tuning_split, "test": meds.held_out_split}
    assert splits.to_dict() == ours["split"].map(words).to_dict()
    assert set(data_of(root, "tuning")["subject_id"]) == set(splits.index[splits == "tuning"])


def test_in_a_split_by_time_the_training_records_end_at_the_date(clinic, tmp_path):
    root = op.export(study(split={"use": "time", "date": "2017-06-01"}), clinic, tmp_path / "meds")
    last = {split: data_of(root, split)["time"].max() for split in ("train", "tuning", "held_out")}
    assert max(last["train"], last["tuning"]) < pd.Timestamp("2017-06-01") < last["held_out"]


def test_each_fold_has_a_split_and_other_sites_stay_external(clinic, tmp_path):
    root = op.export(study(split={"use": "site", "development": [1], "folds": 3}), clinic, tmp_path / "meds")
    folds = [splits_of(root / f"metadata/folds/{number}.parquet") for number in (1, 2, 3)]
    assert folds[0].equals(splits_of(root / meds.subject_splits_filepath))
    assert set(folds[0]) == {"train", "tuning", "held_out", "external"}
    site = pd.read_parquet(clinic / "person.parquet").set_index("person_id")["care_site_id"][folds[0].index]
    assert np.array_equal(sum(fold == "held_out" for fold in folds), site == 1)


def test_exporting_again_replaces_our_files_alone(tmp_path):
    out = op.export(None, TinyCdm().person(1).write(tmp_path / "first"), tmp_path / "meds")
    (out / "data/notes.txt").write_text("mine")
    op.export(None, TinyCdm().person(2).write(tmp_path / "second"), out)
    assert set(data_of(out)["subject_id"]) == {2}
    assert (out / "data/notes.txt").read_text() == "mine"
