import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import omop_prognosis as op
from conftest import rewrite
from omop_prognosis.testing import TinyCdm, check_tokenizer, timelines_of

REGISTRY = op.Registry()
PEOPLE = range(1, 101)


def tokenizer(name, **options):
    return REGISTRY.build("tokenizer", {"use": name, **options})


def words(fitted, timelines):
    return [" ".join(fitted.convert_ids_to_tokens(row["input_ids"])) for row in fitted.dataset(timelines)]


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A hundred people with the same story, so that its codes are common enough for a vocabulary."""
    cdm = TinyCdm()
    for person in PEOPLE:
        clinic, stay = {"visit_occurrence_id": 2 * person}, {"visit_occurrence_id": 2 * person + 1}
        cdm.person(person).visit(person, "2019-01-01 09:00:00", "2019-01-01 11:00:00", 9202, **clinic)
        cdm.condition(person, 12, "2019-01-01 09:00:00", **clinic)
        cdm.lab(person, "creatinine", "2019-01-01 09:04:59", person / 5, **clinic)
        cdm.record("drug_exposure", person, 123, "2019-01-01 09:10:00", **clinic)
        cdm.record("procedure_occurrence", person, 1000 + person, "2019-01-10 09:00:00")
        cdm.visit(person, "2020-03-01 08:00:00", "2020-03-09 08:00:00", **stay)
        cdm.condition(person, 12, "2020-03-01 08:00:00", **stay)
        cdm.lab(person, "creatinine", "2020-03-01 09:00:00", 88.4 * person / 5, "umol/L", **stay)
        cdm.lab(person, "creatinine", "2020-03-02", 1, **stay)
    with timelines_of(
        cdm.write(tmp_path_factory.mktemp("story")), dict.fromkeys(PEOPLE, "2020-03-02 20:00")
    ) as timelines:
        yield timelines


def test_the_papers_sequence(story):
    assert words(tokenizer("proq").fit(story), story)[34] == (
        "[CLS] [MALE] [SEP] [AGE_68] [OUTPATIENT_START] [CONDITION] CONDITION:12 [LAB] LAB:creatinine [Q4] "
        "[TIME_5m-15m] [DRUG] DRUG:123 [OUTPATIENT_END] [SEP] [AGE_68] [TIME_1w-2w] [PROCEDURE] [UNK] "
        "[SEP] [AGE_69] [INPATIENT_START] [TIME_6mt] [TIME_6mt] [LAB] LAB:creatinine [Q4]"
    )


def test_a_long_record_keeps_its_newest_whole_events(story):
    assert words(tokenizer("proq", max_length=25).fit(story), story)[34].startswith(
        "[CLS] [MALE] [SEP] [AGE_68] [OUTPATIENT_START] [LAB] LAB:creatinine [Q4] [TIME_5m-15m]"
    )
    assert words(tokenizer("proq", max_length=16).fit(story), story)[34] == (
        "[CLS] [MALE] [SEP] [AGE_68] [PROCEDURE] [UNK] [SEP] [AGE_69] [INPATIENT_START] [TIME_6mt] [TIME_6mt] "
        "[LAB] LAB:creatinine [Q4]"
    )
    assert "LAB" not in words(tokenizer("proq", labs=False).fit(story), story)[34]


def test_the_cehr_sequence(story):
    fitted = tokenizer("cehr").fit(story)
    assert words(fitted, story)[0] == "VS CONDITION:12 DRUG:123 VE W1 VS [UNK] VE LT VS"
    assert fitted.dataset(story)[0]["token_type_ids"] == [0, 0, 0, 0, 1, 1, 1, 1, 0, 0]


def test_quantiles_match_numpy_and_ties_share_a_token(tmp_path):
    values = np.random.default_rng(0).uniform(1, 9, 100).round(1)
    cdm = TinyCdm()
    for person, value in enumerate(values):
        cdm.person(person).lab(person, "creatinine", "2020-01-01", value)
        cdm.record("measurement", person, 55, "2020-01-02", value_as_number=int(person >= 75))
    with timelines_of(cdm.write(tmp_path), dict.fromkeys(range(100), "2021-01-01")) as timelines:
        found = [text.split() for text in words(tokenizer("proq").fit(timelines), timelines)]
    edges = np.unique(np.sort(values)[9:90:10])
    assert [tokens[6] for tokens in found] == [f"[Q{1 + (edges < value).sum()}]" for value in values]
    assert [tokens[-1] for tokens in found] == ["[Q1]"] * 75 + ["[Q2]"] * 25


def test_the_folder_loads_without_this_package(story, tmp_path):
    """As a word-level model: not as BPE, and with no token matching inside another."""
    fitted = tokenizer("proq").fit(story)
    fitted.save_pretrained(tmp_path)
    text = "[CLS] CONDITION:12 DRUG:123 CONDITION:123 [TIME_5m-15m]"
    program = (
        "import sys; sys.modules['omop_prognosis'] = None; from transformers import AutoTokenizer;"
        f"stock = AutoTokenizer.from_pretrained(sys.argv[1]); print(stock({text!r})['input_ids'], len(stock))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True
    ).stdout
    ids = fitted.convert_tokens_to_ids(["[CLS]", "CONDITION:12", "DRUG:123", "[UNK]", "[TIME_5m-15m]"])
    assert printed.strip() == f"{ids} {len(fitted)}"
    assert len(fitted.all_special_tokens) == 5  # any other would never be masked


@pytest.mark.parametrize("name", REGISTRY.names("tokenizer"))
def test_the_tokenizer_contract(name, hospital, tmp_path):
    with timelines_of(hospital, dict.fromkeys(range(1, 200), "2017-06-01"), 730) as timelines:
        check_tokenizer(tokenizer(name), timelines, tmp_path)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(*[st.sampled_from([-(2**62), -5, 0, 1, 2**40, 2**62])] * 3, st.floats(-2, 2)), max_size=40))
def test_the_packed_sort_equals_a_plain_one(rows):
    columns = [np.array([row[at] for row in rows], float if at == 3 else np.int64) for at in range(4)]
    assert op.arrays.sort_order(columns[:3], columns[3:]).tolist() == sorted(range(len(rows)), key=rows.__getitem__)


def model_inputs(cdm, cutoffs):
    with timelines_of(cdm, cutoffs, 730) as timelines:
        found = {
            name: tokenizer(name).fit(timelines).dataset(timelines).to_dict() for name in REGISTRY.names("tokenizer")
        }
        for name in REGISTRY.names("feature set"):
            options = {"predictors": ["age", "egfr", "uacr"]} if name == "named" else {}
            features = REGISTRY.build("feature set", {"use": name, **options})
            state = features.fit(timelines)
            tables = timelines.map(lambda timeline, f=features, s=state: f.transform(s, timeline), features.window)
            found[name] = pd.concat(tables).fillna(-1).to_dict("list")
        return found


@pytest.mark.parametrize("seed", range(2))
def test_nothing_after_the_cutoff_and_no_row_order_changes_any_input(seed, hospital, tmp_path):
    random = np.random.default_rng(seed)
    visits = pd.read_parquet(hospital / "visit_occurrence.parquet").query(
        "person_id < 300 and visit_concept_id == 9201"
    )
    visits = visits.sample(frac=1, random_state=seed).drop_duplicates("person_id")
    # In the middle of a stay, which has the most to give away.
    cutoffs = {
        row.person_id: row.visit_start_datetime + timedelta(hours=int(random.integers(0, 30)))
        for row in visits.itertuples()
    }

    def spoil(name, frame):
        if "person_id" in frame:
            frame = frame[frame["person_id"].isin(list(cutoffs))].copy()
            cutoff = pd.to_datetime(frame["person_id"].astype(int).map(cutoffs))
            if name == "observation_period":
                frame["observation_period_end_date"] = datetime(2030, 1, 1).date()
            if name == "visit_occurrence":
                frame.loc[frame["visit_end_datetime"] > cutoff, "visit_end_datetime"] += timedelta(days=40)
            if times := [column for column in frame if column.endswith("datetime")]:
                later = (frame[times[0]] > cutoff).to_numpy(bool)
                for column in (column for column in frame if column.endswith(("concept_id", "number"))):
                    frame.loc[later, column] = frame[column].sample(later.sum(), random_state=seed).array
                frame = frame[~later | (random.random(len(frame)) < 0.5)]
        return frame.sample(frac=1, random_state=seed)

    assert model_inputs(rewrite(hospital, tmp_path / "spoilt", spoil), cutoffs) == model_inputs(hospital, cutoffs)


def test_blocks_on_disk_give_the_same_tokens_as_one_in_memory(hospital, tmp_path, monkeypatch):
    shuffled = rewrite(hospital, tmp_path / "shuffled", lambda name, frame: frame.sample(frac=1, random_state=0))
    monkeypatch.setattr("omop_prognosis.timeline.store.BLOCK_ROWS", 10**7)
    whole = op.tokenize(None, hospital, tmp_path / "whole").dataset()
    monkeypatch.setattr("omop_prognosis.timeline.store.BLOCK_ROWS", 20_000)
    monkeypatch.setattr("omop_prognosis.timeline.store.ROWS_IN_MEMORY", 0)
    assert op.tokenize(None, shuffled, tmp_path / "parts").dataset().data.table.equals(whole.data.table)
    assert whole["person_id"] == sorted(pd.read_parquet(hospital / "person.parquet")["person_id"])
    assert max(whole["length"]) > 512


def test_a_patient_with_a_million_events(tmp_path, monkeypatch):
    folder = TinyCdm().person(1).person(2).write(tmp_path / "cdm")
    times = pd.date_range("2020-01-01", periods=1_000_000, freq="10s")
    rows = pd.DataFrame({"person_id": 1, "measurement_concept_id": 55, "measurement_datetime": times})
    rows.to_parquet(folder / "measurement.parquet")
    assert op.tokenize(None, folder, tmp_path / "out").dataset()["length"][0] > 2_000_000
    monkeypatch.setattr("omop_prognosis.timeline.store.MOST_RECORDS_OF_ONE_PERSON", 999_999)
    with pytest.raises(op.UserError, match="1,000,000 records, and the limit is 999,999"):
        op.tokenize(None, folder, tmp_path / "refused")
