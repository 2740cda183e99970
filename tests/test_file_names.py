"""A file whose name holds a table's is read, or stops the command. Two exports are never added up."""

import sqlite3
from contextlib import closing

import pandas as pd
import pytest

import omop_prognosis as op
from omop_prognosis.testing import TinyCdm


def deaths_in(folder, names, same_rows=False):
    TinyCdm().person(1).person(2).person(3).write(folder)
    for person, name in enumerate(names, 1):
        rows = pd.DataFrame({"person_id": [1 if same_rows else person], "death_date": ["2020-01-01"]})
        (folder / name).parent.mkdir(exist_ok=True)
        (rows.to_parquet if name.endswith("parquet") else rows.to_csv)(folder / name, index=False)
    with op.open_cdm(folder) as view:
        return int(view.fetch(view.persons)["death"].count())


@pytest.mark.parametrize(
    "names",
    [
        ["death (1).csv"],
        ["cdm_death.csv"],
        ["cdm.DEATH_2024-01-01.csv"],
        ["death_000000000000.parquet", "death_000000000001.parquet"],
        ["death-part1.csv", "death-part2.csv"],
        ["death/2019.csv", "death/2020_h1.csv"],
    ],
)
def test_these_are_read(names, tmp_path):
    (tmp_path / "death.toml").write_text("")
    assert deaths_in(tmp_path, names) == len(names)


@pytest.mark.parametrize(
    ("names", "same_rows", "message"),
    [
        (["death.csv.pgp"], False, r"Cannot read .*death.csv.pgp"),
        (["death.csv", "death (1).csv"], False, r"twice: death \(1\).csv, death.csv"),
        (["DEATH_20240101.csv", "DEATH_20240201.csv"], False, "twice"),
        (["death_2019.csv", "death_2020_h1.csv"], False, "put them in a folder death/"),
        (["death_1.csv", "death_3.csv"], False, "lacks part 2"),
        (["death_1.csv", "death_2.csv"], True, "two exports"),
        (["death/january.parquet", "death/february.parquet"], True, "two exports"),
    ],
)
def test_these_stop_the_command(names, same_rows, message, tmp_path):
    with pytest.raises(op.UserError, match=message):
        deaths_in(tmp_path, names, same_rows)


def test_sqlite_dates_as_whole_seconds_and_impossible_years_of_birth(tmp_path):
    with closing(sqlite3.connect(tmp_path / "cdm.sqlite")) as database, database:
        pd.DataFrame({"person_id": range(5), "year_of_birth": [1950, 1950, 1, 1800, 9999]}).to_sql("person", database)
        pd.DataFrame({"person_id": [0, 1], "death_date": [1585612800, 20200331]}).to_sql("death", database)
    with op.open_cdm(tmp_path / "cdm.sqlite") as view:
        deaths = pd.to_datetime(view.fetch(view.persons)["death"], unit="s")
    assert deaths.dt.strftime("%F").tolist() == ["2020-03-31"] * 2
    assert op.check(None, tmp_path / "cdm.sqlite")["tables"]["person"]["dropped"] == {
        "a year of birth before 1870 or after 2250": 3
    }


def test_an_empty_concept_ancestor_is_a_missing_one(tmp_path):
    (TinyCdm().person(1).write(tmp_path) / "concept_ancestor.csv").write_text(
        "ancestor_concept_id,descendant_concept_id\n"
    )
    with op.open_cdm(tmp_path) as view:
        view.concepts.ids("esrd")
        assert "There is no concept_ancestor table" in view.tables.notes[0]
