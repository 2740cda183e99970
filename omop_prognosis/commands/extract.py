"""`extract`: a warehouse's CDM as a private folder of Parquet files."""

import json
import logging
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from omop_prognosis.commands.private_output import publish
from omop_prognosis.errors import MissingTable, UserError
from omop_prognosis.folder import RunFolder, atomically, run_folder
from omop_prognosis.pipeline.workspace import PathLike, fingerprint
from omop_prognosis.sources import extracts
from omop_prognosis.sources.drivers import open_warehouse
from omop_prognosis.sources.schema import COPIED_TABLES, VOCABULARY_TABLES
from omop_prognosis.sources.selects import Part, Selection
from omop_prognosis.sources.site import SiteFile, load_site
from omop_prognosis.sources.warehouse import Warehouse

log = logging.getLogger(__name__)
_WHEN_STILL = "Give the same command again when nothing is writing to the source."


def extract(
    cdm: str, out: PathLike, site: SiteFile = None, cohort_id: int | None = None, part_rows: int = 5_000_000
) -> Path:
    """Copy the columns that this package reads from a database into a private folder of Parquet files.

    The same call resumes a copy that was broken off, or starts it over if the source has changed since.

    Args:
        cdm: The URL of any Ibis back end, such as `mssql://`, `snowflake://` or `postgresql://`.
        out: The folder to write.
        site: The hospital's site file, which names the schemas.
        cohort_id: Copy only the people who have this `cohort_definition_id` in the cohort table.
        part_rows: The rows in each file, roughly. Each is one query, and a broken copy keeps the finished ones.

    Returns:
        The folder, which any command takes as its CDM.

    Examples:
        >>> import duckdb
        >>> with duckdb.connect("warehouse.duckdb") as database:
        ...     database.read_parquet(f"{hospital}/person.parquet").create("person")
        >>> check(None, extract("duckdb://warehouse.duckdb", "copy"))["tables"]["person"]["read"]
        300
    """
    if part_rows < 1:
        raise UserError(f"--part-rows must be at least 1, and is {part_rows}.")
    site = load_site(site)
    with run_folder(out, "extract") as folder, open_warehouse(str(cdm), site) as source:
        tables = _selections(source, cohort_id)
        checksums = {table.name: table.checksums() for table in tables}
        if not checksums["person"]["rows"]:
            whom = "" if cohort_id is None else f" of cohort {cohort_id}"
            raise UserError(f"The person table has nobody{whom}. Check --cohort-id, and the site file's schemas.")
        had_begun = any(folder.work.glob(".*.parquet"))
        if not folder.claim(fingerprint(json.dumps(checksums), *(str(table.table.schema()) for table in tables))):
            extracts.site_for_folder(folder.path, site)
            log.info("The extract is up to date.")
            return folder.path
        if had_begun and not any(folder.work.glob(".*.parquet")):
            log.warning("The source or the settings have changed since this extract was begun, so it starts over.")
        files: dict[str, Path] = {}
        for table in tables:
            files |= _copy_table(table, checksums[table.name]["rows"], part_rows, folder)
        for table in () if source.is_snapshot else tables:
            if table.checksums() != checksums[table.name]:
                for path in files.values():  # a later run must not trust them, even if the change is undone
                    path.unlink()
                raise UserError(f"`{table.name}` changed while the source was being copied. {_WHEN_STILL}")
        rows = {name: sums["rows"] for name, sums in checksums.items()}
        folder.facts |= {"extract_format": extracts.FORMAT, "cohort_id": cohort_id, "rows": rows}
        publish(folder, files)
    return folder.path


def _selections(source: Warehouse, cohort_id: int | None) -> list[Selection]:
    """`person` comes last, since nothing can read a folder as a CDM until it is there."""
    names = sorted(COPIED_TABLES, key=lambda name: name == "person")
    found = {name: table for name in names if (table := Selection.of(source, name))}
    if "person" not in found:
        raise MissingTable("The source has no person table that you may read. Check `cdm_schema` in the site file.")
    if absent := [name for name in names if name not in found]:
        log.warning(f"These tables are absent, or hidden from your role: {', '.join(absent)}.")
    if cohort_id is None:
        return list(found.values())
    if "cohort" not in found:
        raise MissingTable("--cohort-id needs a cohort table. Set `results_schema` and `cohort_table` for the site.")
    return [
        table if name in VOCABULARY_TABLES else table.of_cohort(found["cohort"], cohort_id)
        for name, table in found.items()
    ]


def _copy_table(table: Selection, rows: int, part_rows: int, folder: RunFolder) -> dict[str, Path]:
    """Its files, by the names that they will have. Until then they are hidden, so that no reader takes them up."""
    files, kept = {}, 0
    for number, part in enumerate(table.parts(rows, part_rows)):
        # It is named for its query, so a part of another plan is never taken for this one.
        query = f"{table.source.connection.compile(part.query)} {part.rows}"
        path = folder.work / f".{xxhash.xxh3_128_hexdigest(query.encode())}.parquet"
        if _is_whole(path, part):
            kept += part.rows
        else:
            _copy_part(table, part, path)
        files[f"{table.name}/part-{number:05}.parquet"] = path
    log.info(f"{table.name}: {rows:,} rows" + (f", of which {kept:,} were copied earlier." if kept else "."))
    return files


def _is_whole(path: Path, part: Part) -> bool:
    try:
        return pq.read_metadata(path).num_rows == part.rows
    except (OSError, ValueError):  # it is not there, or a power cut has spoilt it
        return False


def _copy_part(table: Selection, part: Part, path: Path) -> None:
    copied = 0
    with (
        closing(table.source.rows(part.query, table.name)) as batches,
        atomically(path, private=True) as partial,
        pq.ParquetWriter(partial, next(batches).schema) as file,
    ):
        for batch in filter(len, batches):
            file.write_table(_unpadded(batch))
            copied += len(batch)
        if copied != part.rows:
            raise UserError(
                f"A part of `{table.name}` gave {copied:,} rows where {part.rows:,} were counted. The table has "
                f"changed, or the server limits its results. {_WHEN_STILL}"
            )


def _unpadded(batch: pa.Table) -> pa.Table:
    """Servers pad CHAR columns with spaces, so their engines trim text, and read what is then empty as null."""

    def trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
        text = pc.ascii_trim(column, " ")
        return pc.if_else(pc.equal(text, ""), None, text)

    return pa.table(
        [trimmed(one) if pa.types.is_string(one.type) else one for one in batch.columns], batch.schema.names
    )
