"""What the view needs from a query engine: typed tables, and results as Arrow."""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import ibis
import pyarrow as pa
from ibis.expr.operations import DatabaseTable

from omop_prognosis.errors import UserError
from omop_prognosis.sources.drivers import warehouse_over
from omop_prognosis.sources.site import Site, locate
from omop_prognosis.sources.warehouse import Warehouse

THREADS = min(os.cpu_count() or 1, 4)
BackgroundTasks = Iterable[Callable[[], object]]  # work that is needed later, and that remembers its results


class Engine(ABC):
    """A connection to one source, which is only ever read. A plugin offers one through `register_sources`.

    The core makes it from the source's path or URL, the `Site`, and a private folder to spill to or None. A new engine
    needs `connection`, `errors` and `table`. The other methods are there to be made faster.

    Args:
        site: The hospital's settings.

    Attributes:
        connection: An Ibis back end.
        errors: The exceptions of its driver. Their messages are cut short, since they may quote a patient's row.
        batch_rows: The most rows to return at once.
        readers: How many queries `read_all` runs at once.
    """

    connection: Any
    errors: tuple[type[Exception], ...] = ()
    batch_rows = 1_000_000
    readers = THREADS

    def __init__(self, site: Site) -> None:
        self.site = site
        # Engines merge nested selects themselves, and Ibis would spend a third of its time on trying to.
        ibis.options.sql.fuse_selects = False

    @abstractmethod
    def table(self, name: str) -> ibis.Table | None:
        """Open a CDM table.

        Args:
            name: The table. `locate` says where the source keeps it.

        Returns:
            The columns of `column_kinds(name)` that the source has, or None if it lacks the table. Times are seconds,
            and a date is its day's last. What `value_as_number` holds that is no number comes as `value_text`.
        """

    def batches(self, query: ibis.Table) -> Iterator[pa.RecordBatch]:
        """Run a `query`, and give its rows with exactly its types."""
        wanted = query.schema().to_pyarrow()
        for batch in self.connection.to_pyarrow_batches(query, chunk_size=self.batch_rows):
            yield batch.cast(wanted)

    def upload(self, table: pa.Table) -> ibis.Table:
        """A local `table` of numbers, for use in queries."""
        return ibis.memtable(table)

    def as_view(self, query: ibis.Table) -> ibis.Table:
        """The rows of a `query` under a name. Ibis then compiles it once, and not again inside each that uses it."""
        return query

    def keep(self, query: ibis.Table) -> ibis.Table:
        """The rows of a `query`, worked out once if the engine can without writing to the source."""
        return query

    def keep_small(self, query: ibis.Table) -> ibis.Table:
        """As `keep`, for a `query` of integers with a row for each person or hospital stay."""
        return self.keep(query)

    def optimisation_fence(self, query: ibis.Table) -> ibis.Table:
        """The same `query`, with a request that each column be worked out once a row, however often it is used."""
        return query

    def lookup(self, query: ibis.Table, key: str) -> ibis.Table:
        """The same `query` of numbers, marked as small and as unique by `key`, before it is joined to a large one."""
        return query

    def unread_files(self) -> list[str]:
        """Data files beside the tables whose names are those of no CDM table."""
        return []

    def named(self, name: str, columns: ibis.Schema) -> ibis.Table:
        """The table of this connection with this `name` and these `columns`, without asking the engine."""
        return DatabaseTable(name, columns, self.connection).to_expr()

    def compile(self, query: ibis.Table) -> str:
        """The SQL of a `query`."""
        return self.connection.compile(query)

    def close(self) -> None:
        """Disconnect, and remove anything temporary."""
        self.connection.disconnect()

    def stream(self, query: ibis.Table) -> Iterable[pa.RecordBatch]:
        """The rows of a large `query` of numbers, for another thread to read while this one runs other queries.

        By default they are fetched at once. An engine with a connection for each thread can do better.
        """
        return self.fetch(query).to_batches(self.batch_rows)

    def read_all(
        self, queries: Sequence[ibis.Table], take: Callable[[pa.RecordBatch], None], background: BackgroundTasks = ()
    ) -> None:
        """Run several large queries at once.

        Args:
            queries: The queries.
            take: It is called with each batch, from the queries' threads.
            background: Tasks for this thread to do while the last queries leave a core free, as far as there is time.
        """
        abandoned, waiting = threading.Event(), iter(background)

        def guarded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            with self.reporting():
                yield from takewhile(lambda _: not abandoned.is_set(), batches)

        def read(batches: Iterable[pa.RecordBatch]) -> None:
            for batch in guarded(batches):  # a fault in `take`, such as a full disk, is not the query's
                take(batch)

        with ThreadPoolExecutor(self.readers) as pool:
            try:
                reads = {pool.submit(read, self.stream(query)) for query in queries}
                while reads:
                    if task := len(reads) < self.readers and next(waiting, None):
                        task()
                    finished, reads = wait(reads, 0 if task else None, FIRST_COMPLETED)
                    for one in finished:
                        one.result()
            finally:
                abandoned.set()  # so that a fault or an interrupt need not wait for the other tables

    def fetch(self, query: ibis.Table) -> pa.Table:
        """All the rows of a `query`."""
        with self.reporting():
            return pa.Table.from_batches(list(self.batches(query)), query.schema().to_pyarrow())

    @contextmanager
    def reporting(self, doing: str = "A query failed") -> Iterator[None]:
        """Turn the driver's errors into a `UserError` that starts with what we were `doing`.

        Engines quote the values that they stumble on, so their messages are cut before the first quotation.
        """
        try:
            yield
        except self.errors as error:
            cause = re.split(r"""["'\n]""", str(error).strip())[0].rstrip(": ")
            raise UserError(f"{doing}: {cause}. {self._remedy(error)}") from None

    def _remedy(self, error: Exception) -> str:
        return "Check the source's files, column types and permissions."

    def locate(self, name: str) -> tuple[str | None, str]:
        """The schema that holds the table of this `name`, and what it is called there."""
        return locate(self.site, name)

    def warehouse(self) -> Warehouse:
        """What `extract` copies this source through. By default it reads the tables that `connection` lists."""
        return warehouse_over(self.connection, self.site)


class DistributedEngine(Engine):
    """An engine that runs Python on a cluster, so that records are sorted, cut and tokenized where they are."""

    @abstractmethod
    def map_groups(
        self, rows: ibis.Table, key: str, function: Callable[[pa.Table | None, Any], Any], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        """Call a function on groups of rows.

        Args:
            rows: A table from `keep`.
            key: Its integer column that names the groups.
            function: It takes a group's rows, or None if there are none, and its argument. It must pickle.
            arguments: The argument for each group that is wanted.

        Returns:
            The results, in ascending order of group.
        """
