"""A real PostgreSQL on loopback, with a CDM behind a role that can only read."""

import io
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

PASSWORD = "s3cret-pw"
_TYPES = {"int32": "integer", "int64": "bigint", "double": "numeric", "date32[day]": "date", "string": "text"}


def postgres_programs():
    found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return found and Path(found).parent


@contextmanager
def postgres_with(folder, port, encoding="UTF8"):
    """Yields the reader's URL. The tables are in the schemas `cdm`, `vocabulary` and `results`.

    The role `owner` has the same password, and may write.
    """
    import psycopg

    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as home:
        if user:
            shutil.chown(home, user)

        def control(program, *arguments):
            subprocess.run(
                [postgres_programs() / program, "-D", f"{home}/data", *arguments],
                user=user,
                cwd=home,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        control(
            "initdb",
            "-U",
            "owner",
            "-E",
            encoding,
            "--no-locale",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
            "--no-sync",
        )
        control("pg_ctl", "-w", "-l", f"{home}/log", "-o", f"-h 127.0.0.1 -p {port} -k {home} -c fsync=off", "start")
        try:
            with psycopg.connect(
                host=home, port=port, user="owner", dbname="postgres", autocommit=True, client_encoding="UTF8"
            ) as database:
                database.execute(f"ALTER ROLE owner PASSWORD '{PASSWORD}'")
                database.execute("CREATE SCHEMA cdm; CREATE SCHEMA vocabulary; CREATE SCHEMA results")
                for path in Path(folder).glob("*.parquet"):
                    _load(database, path)
                database.execute(
                    f"CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}'; REVOKE TEMPORARY ON DATABASE postgres FROM "
                    "PUBLIC;GRANT USAGE ON SCHEMA cdm, vocabulary, results TO reader;GRANT SELECT ON ALL TABLES IN "
                    "SCHEMA cdm, vocabulary, results TO reader; ANALYZE"
                )
            yield f"postgresql://reader:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            control("pg_ctl", "-m", "immediate", "stop")


def pgbouncer_program():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pgbouncer_before(url, server_port, port):
    """Yields the URL of a pool in transaction mode."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "users").write_text(f'"reader" "{PASSWORD}"\n')
        Path(home, "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server_port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {home}/users\n"
            "pool_mode = transaction\ndefault_pool_size = 5\n"
        )
        user = "postgres" if os.geteuid() == 0 else None
        if user:
            shutil.chown(home, user)
        with subprocess.Popen([pgbouncer_program(), "-q", f"{home}/ini"], user=user, cwd=home) as pool:
            try:
                for _ in range(100):
                    with socket.socket() as probe:
                        if not probe.connect_ex(("127.0.0.1", port)):
                            break
                    time.sleep(0.05)
                yield url.replace(f":{server_port}/", f":{port}/")
            finally:
                pool.kill()


def _load(database, path):
    file = pq.ParquetFile(path)
    name = {"cohort": "results", "concept": "vocabulary"}.get(path.stem.split("_")[0], "cdm") + f".{path.stem}"
    database.execute(
        f"CREATE TABLE {name} ({', '.join(f'{field.name} {_type(field.type)}' for field in file.schema_arrow)})"
    )
    with database.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy:
        for batch in file.iter_batches():
            text = io.BytesIO()
            pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False))
            copy.write(text.getvalue())


def _type(kind):
    return ("timestamptz" if kind.tz else "timestamp") if pa.types.is_timestamp(kind) else _TYPES[str(kind)]
