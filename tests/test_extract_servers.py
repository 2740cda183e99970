"""`extract` from MySQL and Spark Connect. They run only if asked for, since their servers are large and slow to start.

Set EXTRACT_FROM_MYSQL to the path of `mysqld`, with `mysqlclient` installed. Set EXTRACT_FROM_SPARK=1, with
`pyspark[connect]` installed.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import omop_prognosis as op
from conftest import free_port
from extracts import SITE, as_read, rough_cdm, schema_of
from servers import PASSWORD
from test_extract import once_copied

_MYSQL_TYPES = {"int32": "INT", "int64": "BIGINT", "double": "DOUBLE", "date32[day]": "DATE", "string": "TEXT"}
_SPARK_SERVER = """
import sys
from pyspark.sql import SparkSession
home, port, *tables = sys.argv[1:]
settings = {"spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin", "spark.ui.enabled": "false",
    "spark.connect.grpc.binding.address": "127.0.0.1", "spark.connect.grpc.binding.port": port,
    "spark.sql.warehouse.dir": home, "spark.sql.shuffle.partitions": "1", "spark.log.level": "OFF"}
spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
for name, path in zip(tables[::2], tables[1::2]):
    spark.sql(f"CREATE DATABASE IF NOT EXISTS {name.split('.')[0]}")
    spark.catalog.createTable(name, path, "parquet")
print("ready", flush=True)
sys.stdin.read()
spark.stop()
"""


def asked_for(name):
    return pytest.mark.skipif(not os.environ.get(name), reason=f"{name} is not set")


@contextmanager
def mysql_with(cdm, home):
    """Yields the reader's URL, and the owner's cursor."""
    import MySQLdb

    port, program = free_port(), [os.environ["EXTRACT_FROM_MYSQL"], "--no-defaults", f"--datadir={home}"]
    program += ["--user=root"] * (os.geteuid() == 0)
    subprocess.run([*program, "--initialize-insecure"], check=True, capture_output=True)
    address = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={home}/s", "--mysqlx=OFF"]
    address += ["--default-time-zone=+03:00"]
    with subprocess.Popen([*program, *address], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            owner = MySQLdb.connect(host="127.0.0.1", port=port, user="root", autocommit=True).cursor()
            owner.execute("SET time_zone = '+00:00'")
            owner.execute(f"CREATE USER reader IDENTIFIED BY '{PASSWORD}'")
            for path in cdm.glob("*.parquet"):
                _load(owner, path)
            owner.execute("ALTER TABLE cdm.measurement MODIFY measurement_datetime TIMESTAMP NULL")  # an instant
            yield f"mysql://reader:{PASSWORD}@127.0.0.1:{port}/cdm", owner
        finally:
            server.kill()


def _load(owner, path):
    rows, schema = pq.read_table(path), schema_of(path.stem)
    types = ["DATETIME" if pa.types.is_timestamp(kind) else _MYSQL_TYPES[str(kind)] for kind in rows.schema.types]
    owner.execute(f"CREATE DATABASE IF NOT EXISTS {schema}")
    owner.execute(f"GRANT SELECT ON {schema}.* TO reader")
    columns = ", ".join(map(" ".join, zip(rows.column_names, types, strict=True)))
    owner.execute(f"CREATE TABLE {schema}.{path.stem} ({columns})")
    values = [tuple(row.values()) for row in rows.to_pylist()]
    owner.executemany(f"INSERT INTO {schema}.{path.stem} VALUES ({', '.join(['%s'] * len(types))})", values)


@asked_for("EXTRACT_FROM_MYSQL")
def test_mysql_resumes_after_a_lost_connection(tmp_path):
    cdm, out, site = rough_cdm(tmp_path), tmp_path / "out", SITE.model_copy(update={"time_zone": "UTC"})
    with mysql_with(cdm, tmp_path / "mysql") as (url, owner):

        def cut():
            owner.execute("SELECT id FROM information_schema.processlist WHERE user = 'reader'")
            owner.execute(f"KILL {owner.fetchall()[0][0]}")

        with pytest.raises(op.UserError, match="the login was refused") as refused:
            op.extract(url.replace(PASSWORD, "wrong-pw"), out, site)
        assert "wrong-pw" not in str(refused.value)
        with once_copied("drug_exposure", cut), pytest.raises(op.UserError, match="was lost"):
            op.extract(url, out, site, part_rows=4000)
        with once_copied("", None) as messages:
            op.extract(url, out, site, part_rows=4000)
        assert any("copied earlier" in line for line in messages)
        assert as_read(out, site) == as_read(cdm, site)
        members = as_read(op.extract(url, tmp_path / "cohort", site, cohort_id=1))["person"]["person_id"]
    assert set(members.to_pylist()) == {
        row["subject_id"] for row in as_read(cdm)["cohort"].to_pylist() if row["cohort_definition_id"] == 1
    }


@asked_for("EXTRACT_FROM_SPARK")
def test_spark_connect(tmp_path):
    cdm, port = rough_cdm(tmp_path), free_port()
    tables = [part for path in cdm.glob("*.parquet") for part in (f"{schema_of(path.stem)}.{path.stem}", path)]
    with subprocess.Popen(
        [sys.executable, "-c", _SPARK_SERVER, tmp_path / "spark", str(port), *tables],
        stdin=subprocess.PIPE,  # the server stops when it is closed
        stdout=subprocess.PIPE,
        env=os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"},
        cwd=tmp_path,
    ) as server:
        assert b"ready\n" in server.stdout
        out = op.extract(f"sc://127.0.0.1:{port}", tmp_path / "out", SITE, part_rows=4000)
    assert as_read(out) == as_read(cdm)
