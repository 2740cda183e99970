"""`extract` from DuckDB, and from a real PostgreSQL that goes away or changes."""

import json
import logging
import shutil
from contextlib import contextmanager

import duckdb
import pandas as pd
import psycopg
import pytest

import omop_prognosis as op
from conftest import command, free_port, made_once
from extracts import BIG, SITE, as_read, duckdb_with, rough_cdm
from servers import PASSWORD, postgres_programs, postgres_with
from test_engines import need


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    return made_once("rough", tmp_path_factory, rough_cdm) / "cdm"


@contextmanager
def once_copied(table, act):
    """Calls `act` when `extract` reports a table. Yields what it reports."""
    messages, log = [], logging.getLogger("omop_prognosis")

    class Watch(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())
            if messages[-1].startswith(f"{table}:"):
                act()

    level, watch = log.level, Watch()
    log.setLevel(logging.INFO)
    log.addHandler(watch)
    try:
        yield messages
    finally:
        log.removeHandler(watch)
        log.setLevel(level)


def small(path, *statements):
    with duckdb.connect(path) as database:
        database.execute("CREATE TABLE person AS SELECT range AS person_id, 1950 AS year_of_birth FROM range(1, 5)")
        for statement in statements:
            database.execute(statement)
    return f"duckdb://{path}"


def test_an_extract_is_private_holds_only_what_is_read_and_reads_as_its_source(cdm, tmp_path):
    url = duckdb_with(cdm, tmp_path / "source.duckdb", str.upper)
    out = op.extract(url, tmp_path / "out", SITE, part_rows=4000)
    assert as_read(out) == as_read(cdm)
    assert len(list(out.glob("measurement/*.parquet"))) > 2
    # Only ATLAS cohorts read the first, and nothing reads the second.
    assert {"provider_id", "row_note"} & set(pd.read_parquet(out / "measurement")) == {"provider_id"}
    assert not any(path.stat().st_mode & 0o077 for path in (out, *out.glob("*/*.parquet")))
    with op.open_cdm(out) as view:
        assert view.engine.unread_files() == []
    (out / "measurement/part-00001.parquet").unlink()
    with pytest.raises(op.UserError, match=r"part-00001\.parquet is missing"):
        as_read(out)


def test_one_cohort_brings_its_people_with_their_other_cohorts(tmp_path):
    url = small(
        tmp_path / "source.duckdb",
        "CREATE TABLE person_lists AS SELECT *, DATE '2020-01-01' AS cohort_start_date "
        "FROM (VALUES ('2', 7), ('2', 7), ('3', 7), ('3', 8), ('4', 8)) AS t (subject_id, cohort_definition_id)",
        "CREATE TABLE concept AS SELECT 99 AS concept_id, 'Gout' AS concept_name",
    )
    (site := tmp_path / "site.toml").write_text('cohort_table = "person_lists"')
    out = tmp_path / "out"
    command("extract", "--cdm", url, "--out", out, "--site", site, "--cohort-id", 7, "--part-rows", 2)
    found = as_read(out, site)
    assert found["person"]["person_id"].to_pylist() == [2, 3]
    assert found["cohort"]["cohort_definition_id"].to_pylist() == [7, 7, 7, 8]
    assert found["concept"].num_rows == 1
    with pytest.raises(op.UserError, match="nobody of cohort 9"):
        op.extract(url, tmp_path / "none", site, cohort_id=9)
    assert not (tmp_path / "none").exists()


def test_a_finished_extract_is_kept_and_any_edit_of_the_source_is_noticed(tmp_path):
    results = (
        "CREATE TABLE measurement AS SELECT range AS person_id, 5 AS measurement_concept_id, range / 2 AS "
        "value_as_number, TIMESTAMP '2020-01-01' AS measurement_datetime, 'mg' AS unit_source_value FROM range(1, 3)"
    )
    url, out = small(tmp_path / "source.duckdb", results), tmp_path / "out"
    written = (op.extract(url, out) / "person/part-00000.parquet").stat().st_mtime_ns
    assert (op.extract(url, out) / "person/part-00000.parquet").stat().st_mtime_ns == written
    edits = ["value_as_number = 1.5 - value_as_number", "measurement_datetime = '2020-01-01 00:01'"]
    for number, edit in enumerate([*edits, "unit_source_value = 'g'"]):
        changed = small(tmp_path / f"{number}.duckdb", results, f"UPDATE measurement SET {edit}")
        with pytest.raises(op.UserError, match="finished `extract` with other settings or data"):
            op.extract(changed, out)
    marker = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(marker | {"extract_format": 99}))
    with pytest.raises(op.UserError, match="Install a newer release"):
        as_read(out)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ("ALTER TABLE person DROP year_of_birth", {}, "has no column year_of_birth"),
        ("ALTER TABLE person ALTER person_id TYPE DOUBLE", {}, "floats, which merge large ids"),
        ("DROP TABLE person", {}, "no person table"),
        ("SELECT 1", {"cohort_id": 1}, "needs a cohort table"),
        ("SELECT 1", {"part_rows": 0}, "at least 1"),
        ("SELECT 1", {"site": op.Site(cdm_schema="other")}, "has no table that you may read"),
        ("SELECT 1", {"site": op.Site(cdm_schema="a; DROP TABLE person")}, "is not a schema's name"),
    ],
)
def test_mistakes_are_named(change, settings, message, tmp_path):
    with pytest.raises(op.UserError, match=message):
        op.extract(small(tmp_path / "source.duckdb", change), tmp_path / "out", **settings)


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "mssql", "jdbc:oracle", "", "duckdb"])
def test_a_password_is_in_no_error(scheme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(op.UserError) as caught:
        op.extract(f"{scheme}://reader:{PASSWORD}@127.0.0.1:{free_port()}/omop".removeprefix("://"), "out")
    assert PASSWORD not in str(caught.value)
    assert caught.value.__context__ is None or caught.value.__suppress_context__
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_postgres_resumes_after_a_lost_connection_unless_the_source_has_changed(cdm, tmp_path):
    need(postgres_programs(), "PostgreSQL")
    out, other = tmp_path / "out", tmp_path / "other"
    with (
        postgres_with(cdm, free_port()) as url,
        psycopg.connect(url.replace("reader", "owner"), autocommit=True) as owner,
    ):
        owner.execute("ALTER TABLE cdm.visit_occurrence ALTER visit_occurrence_id TYPE numeric(30)")
        owner.execute("ALTER TABLE cdm.measurement ALTER value_as_number TYPE real")
        owner.execute("ALTER TABLE cdm.death ALTER death_date TYPE text")
        owner.execute("ALTER TABLE cdm.measurement ALTER value_source_value TYPE char(9)")
        owner.execute("UPDATE cdm.measurement SET value_source_value = '' WHERE value_as_number > 100")
        cut = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'reader'"
        with once_copied("drug_exposure", lambda: owner.execute(cut)), pytest.raises(op.UserError) as lost:
            op.extract(url, out, SITE, part_rows=4000)
        assert "Give the same command again" in str(lost.value)
        assert not (out / "patients").stat().st_mode & 0o077
        with pytest.raises(op.UserError, match="is not finished"):
            as_read(out)
        assert as_read(out / "patients/work") == {}
        shutil.copytree(out, other)

        before = as_read(url)
        edit = f"UPDATE cdm.drug_exposure SET drug_concept_id = drug_concept_id + 1 WHERE person_id = {BIG + 1}"
        with once_copied("concept", lambda: owner.execute(edit)) as resumed:  # the snapshot hides it from this copy
            op.extract(url, out, SITE, part_rows=4000)
        assert [line.split(":")[0] for line in resumed if "copied earlier" in line][-1] == "drug_exposure"
        assert as_read(out) == before

        with once_copied("", None) as restarted:
            op.extract(url, other, SITE, part_rows=4000)
        assert any("starts over" in line for line in restarted)
        assert as_read(other) == as_read(url) != before

        owner.execute("REVOKE SELECT ON cdm.death FROM reader")
        with pytest.raises(op.UserError, match="permission denied"):
            op.extract(url, tmp_path / "refused", SITE)
    assert PASSWORD not in " ".join([str(lost.value), *resumed, *restarted])
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
