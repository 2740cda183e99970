"""Warehouses that cannot be installed here. The SQL for each is parsed in its dialect, and run by DuckDB."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import ibis
import pytest
import sqlglot
from sqlglot import exp

import omop_prognosis as op
from extracts import BIG, as_read
from omop_prognosis.contract import registry
from test_extract import once_copied

TABLES = f"""
CREATE TABLE "PERSON" AS SELECT range + {BIG} AS "PERSON_ID", 1950::DECIMAL(9) AS "YEAR_OF_BIRTH" FROM range(1, 7);
CREATE TABLE cohort AS SELECT person_id AS subject_id, 1 AS cohort_definition_id, TIMESTAMP '2020-01-01' AS
    cohort_start_date FROM person;
CREATE TABLE measurement AS SELECT person_id, 5 AS measurement_concept_id, DATE '1969-03-01' AS measurement_date,
    TIMESTAMP '1969-03-01 10:30:00' AS measurement_datetime, 1.23::DECIMAL(9, 3) AS value_as_number,
    nullif(person_id, {BIG + 2}) AS visit_occurrence_id, 'mg' AS unit_source_value FROM person;
CREATE TABLE concept AS SELECT * FROM (VALUES ('5', 'Gout'), ('6', 'Urate'), ('7', 'Colic'), ('8', NULL),
    (NULL, 'None')) AS t (concept_id, concept_name);
"""
PLAIN = (exp.Count, exp.Sum, exp.Cast, exp.Abs, exp.Coalesce, exp.If, exp.Case, exp.And, exp.Extract)
PLAIN += (exp.Year, exp.Month, exp.Day, exp.Length, exp.Trunc, exp.TsOrDsToDate)


class StandIn:
    """A back end that compiles as the real one does."""

    def __init__(self, name, path):
        self.name, self.real, self.sent, self.most_rows = name, ibis.duckdb.connect(path), [], 99
        self.list_tables, self.table = self.real.list_tables, self.real.table
        self.real.raw_sql(TABLES)

    def compile(self, query):
        return str(ibis.to_sql(query, dialect=self.name))

    def raw_sql(self, sql):
        (parsed,) = sqlglot.parse(sql, read={"mssql": "tsql"}.get(self.name, self.name))
        self.sent.append(parsed)
        for table in parsed.find_all(exp.Table):
            table.set("catalog", None)
        sql = parsed.sql("duckdb")
        if self.name == "mssql":  # it joins text with +, and its FLOAT has 64 bits
            sql = sql.replace("'A' + ", "'A' || ").replace(" + 'Z'", " || 'Z'").replace(" AS REAL)", " AS DOUBLE)")
        rows = self.real.con.sql(sql).limit(self.most_rows)
        whole = iter([rows.to_arrow_table()])
        return SimpleNamespace(
            fetchmany=rows.fetchmany, fetchmany_arrow=lambda _: next(whole, None), close=lambda: None, rows=rows
        )

    def to_pyarrow_batches(self, query, chunk_size):
        return self.raw_sql(self.compile(query)).rows.to_arrow_table().to_batches(chunk_size)

    def disconnect(self):
        pass


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Makes one, and offers it under stand-in:// as a plugin would."""
    monkeypatch.setattr(registry, "_registered", {})

    def make(dialect):
        backend = StandIn(dialect, tmp_path / "source.duckdb")

        class Source(op.sources.Engine):
            connection, table = backend, None

        class Plugin:
            @op.hookimpl
            def register_sources():
                return {"stand-in": lambda url, site, scratch: Source(site)}

        op.register(Plugin)
        return backend

    return make


@pytest.mark.parametrize("dialect", ["mssql", "snowflake", "bigquery", "databricks", "oracle"])
def test_only_plain_selects_are_sent_and_they_give_every_row(dialect, stand_in, tmp_path):
    backend = stand_in(dialect)
    out = op.extract("stand-in://", tmp_path / "out", cohort_id=1, part_rows=3)
    backend.real.disconnect()
    assert as_read(out, None) == as_read(tmp_path / "source.duckdb", None)
    assert len(backend.sent) > 15
    for query in backend.sent:
        assert isinstance(query, exp.Select)
        assert not query.find(exp.Window, exp.Join, exp.Limit, exp.Offset, exp.Into)
        assert {call.sql() for call in query.find_all(exp.Func) if not isinstance(call, PLAIN)} == set()


def test_a_source_with_no_snapshot_may_not_change_during_the_copy_or_cut_its_results_short(stand_in, tmp_path):
    backend, out = stand_in("snowflake"), tmp_path / "out"
    edit = "UPDATE measurement SET value_as_number = 1.24"
    with (
        once_copied("measurement", lambda: backend.real.raw_sql(edit)),
        pytest.raises(op.UserError, match="`measurement` changed while the source was being copied"),
    ):
        op.extract("stand-in://", out)
    backend.most_rows = 5
    with pytest.raises(op.UserError, match="gave 5 rows where 6 were counted"):
        op.extract("stand-in://", out)
    backend.most_rows = 99
    assert as_read(op.extract("stand-in://", out), None)["measurement"]["value_as_number"].to_pylist() == [1.24] * 6


def test_connecting_creates_nothing_in_snowflake_or_databricks(tmp_path, monkeypatch):
    connect, driver = MagicMock(), MagicMock()
    monkeypatch.setattr(ibis, "connect", connect)
    cursor = driver.sql.connect.return_value.cursor.return_value
    cursor.__enter__.return_value, cursor.fetchall.return_value = cursor, [("omop",)]
    cursor.execute.return_value = cursor
    with monkeypatch.context() as patch:
        for name in ("databricks", "databricks.sql", "databricks.sql.exc"):
            patch.setitem(sys.modules, name, driver)
        for url in ("snowflake://reader@account/omop", "databricks://token:a%2Fb@127.0.0.1/sql/1?catalog=omop"):
            with pytest.raises(op.UserError, match="no person table"):
                op.extract(url, tmp_path / "out")
        del sys.modules["ibis.backends.databricks"]  # it holds the mock
    assert connect.call_args.kwargs == {"create_object_udfs": False}
    wanted = {"server_hostname": "127.0.0.1", "http_path": "/sql/1", "access_token": "a/b", "catalog": "omop"}
    assert wanted.items() <= driver.sql.connect.call_args.kwargs.items()
    assert "CREATE" not in str(driver.mock_calls) and "execute" in str(driver.mock_calls)
