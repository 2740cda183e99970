"""Spark, over catalogue tables or a folder of Parquet. Results come back through the site's scratch space."""

import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ibis
import pyarrow as pa
import pyarrow.dataset
import pyarrow.fs
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from omop_prognosis import Site, UserError
from omop_prognosis.sources import DistributedEngine, ServerEngine, identifier, quoted, site_for_folder
from omop_prognosis_sources.names import entries_of

_TYPES = {
    "tinyint": "integer",
    "smallint": "integer",
    "int": "integer",
    "bigint": "integer",
    "float": "float",
    "double": "float",
    "decimal": "decimal",
    "date": "date",
    "timestamp_ntz": "naive",
    "timestamp": "zoned",
}


class Spark(ServerEngine, DistributedEngine):
    """A Spark cluster, or a session that is already running."""

    errors = (PySparkException, Py4JError)
    text_type, real_type = "STRING", "DOUBLE"

    def __init__(self, url: str, site: Site, scratch: Path | None) -> None:
        address = urlsplit(url)
        self.folder = address.path.rstrip("/")
        super().__init__(site_for_folder(Path(self.folder), site) if self.folder else site)
        if not site.scratch:
            raise UserError(
                "Spark needs `scratch` in the site file: a folder that this machine and the executors share."
            )
        root = site.scratch if "://" in site.scratch else Path(site.scratch).absolute().as_uri()
        self.scratch = f"{root.rstrip('/')}/omop-prognosis-{uuid.uuid4().hex}"
        settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false", "spark.log.level": "OFF"}
        if address.netloc:
            settings["spark.master"] = f"spark://{address.netloc}"
        self.owns_session = SparkSession.getActiveSession() is None
        with self.reporting("Cannot start Spark"):
            self.session = SparkSession.builder.config(map=settings | site.spark).getOrCreate()
            self.connection = ibis.pyspark.from_connection(self.session)  # also sets the session's zone to UTC
            self.session.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
        self.files, self.scratch_path = pyarrow.fs.FileSystem.from_uri(self.scratch)
        self.files.create_dir(self.scratch_path)
        if self.scratch.startswith("file:"):  # executors may run as another user of the group
            Path(self.scratch_path).chmod(0o2770 if Path(self.scratch_path).parent.stat().st_mode & 0o2000 else 0o700)

    def table(self, name: str) -> ibis.Table | None:
        database, table = self.locate(name)
        with self.reporting(f"Cannot read `{name}`"):
            if self.folder:
                files, folder = pyarrow.fs.FileSystem.from_uri(self.folder)
                names = [entry.base_name for entry in files.get_file_info(pyarrow.fs.FileSelector(folder))]
                found = entries_of(table, names, self.folder)
                if not found:
                    return None
                source = f"cdm_{name}_{uuid.uuid4().hex}"
                self.session.read.parquet(*(f"{self.folder}/{entry}" for entry in found)).createTempView(source)
            else:
                source = ".".join(identifier(part, "`") for part in [*(database.split(".") if database else []), table])
                if not self.session.catalog.tableExists(source):
                    return None
            types = {
                column: _TYPES.get(held.split("(")[0], "text") for column, held in self.session.table(source).dtypes
            }
        return self.typed_table(name, source, types, "`")

    def seconds_sql(self, column: str, held: str) -> str:
        local = (
            f"from_utc_timestamp({column}, {quoted(self.site.time_zone)})"
            if held == "zoned"
            else f"CAST({column} AS TIMESTAMP)"
        )
        return f"unix_seconds({local})"

    def upload(self, table: pa.Table) -> ibis.Table:
        name = f"upload_{uuid.uuid4().hex}"
        self.session.createDataFrame(table).createTempView(name)
        return self.connection.table(name)

    def _frame(self, query: ibis.Table) -> Any:
        return self.session.sql(self.compile(query))

    def as_view(self, query: ibis.Table) -> ibis.Table:
        name = f"view_{uuid.uuid4().hex}"
        with self.reporting():
            self._frame(query).createTempView(name)
        return self.named(name, query.schema())

    def keep(self, query: ibis.Table) -> ibis.Table:
        name = f"kept_{uuid.uuid4().hex}"
        with self.reporting():
            self.session.read.parquet(self._write(self._frame(query).write)[0]).createTempView(name)
        return self.named(name, query.schema())

    def _write(self, writer: Any) -> tuple[str, str]:
        """Where the Parquet went, as Spark and as Arrow spell it."""
        name = uuid.uuid4().hex
        writer.parquet(f"{self.scratch}/{name}")
        return f"{self.scratch}/{name}", f"{self.scratch_path}/{name}"

    def batches(self, query: ibis.Table) -> Iterator[pa.RecordBatch]:
        """Through files, because collecting would hold the whole result in the driver's memory."""
        path, wanted = self._write(self._frame(query).write)[1], query.schema().to_pyarrow()
        for batch in pyarrow.dataset.dataset(path, filesystem=self.files).to_batches(fragment_readahead=1):
            yield batch.cast(wanted)
        self.files.delete_dir(path)

    def map_groups(
        self, rows: ibis.Table, key: str, function: Callable[[pa.Table | None, Any], Any], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        shared = self.session.sparkContext.broadcast(dict(arguments))

        def on_executor(group: pa.Table) -> pa.Table:
            number = group[key][0].as_py()
            return pa.table({key: [number], "result": [pickle.dumps(function(group, shared.value[number]))]})

        with self.reporting("A Spark job failed"):
            frame = self._frame(rows)
            # Each group must be a task of its own, or Spark would merge these small shuffles onto one executor.
            groups = frame.where(frame[key].isin(list(arguments))).repartition(max(len(arguments), 1), key).groupBy(key)
            path = self._write(groups.applyInArrow(on_executor, f"{key} long, result binary").write.partitionBy(key))[1]
            for number in sorted(arguments):
                part = f"{path}/{key}={number}"
                if self.files.get_file_info(part).type == pyarrow.fs.FileType.NotFound:
                    yield function(None, arguments[number])
                else:
                    found = pyarrow.dataset.dataset(part, filesystem=self.files).to_table()
                    yield pickle.loads(found["result"][0].as_py())
        self.files.delete_dir(path)
        shared.destroy()

    def close(self) -> None:
        self.files.delete_dir(self.scratch_path)
        if self.owns_session:
            self.session.stop()
