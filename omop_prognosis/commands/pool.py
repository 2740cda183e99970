"""`pool`: a meta-analysis of several sites' results."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from omop_prognosis.folder import run_folder, write_csv
from omop_prognosis.pipeline.pooling import pooled_tables
from omop_prognosis.pipeline.workspace import PathLike, fingerprint
from omop_prognosis.report.pooled import PooledFindings, write_pooled_report
from omop_prognosis.sharing.run import Run
from omop_prognosis.sharing.site_results import read_sites

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False, eq=False)
class Pooled:
    """What `pool` wrote.

    Attributes:
        path: The folder, which has the report too.
        metrics: The table of `pooled.csv`: each pooled estimate, with its prediction interval and heterogeneity.
        sites: The table of `sites.csv`: each site's estimate and weight, or the reason that it was left out.
    """

    path: Path
    metrics: pd.DataFrame
    sites: pd.DataFrame

    def __repr__(self) -> str:
        return f"Pooled({self.sites['site'].nunique()} sites, at {self.path})"


def pool(runs: Sequence[PathLike | Run], out: PathLike, models: Sequence[str] | None = None) -> Pooled:
    """Make a random-effects meta-analysis of the same models at several sites, from their shareable files alone.

    It refuses results of different studies or models, and the same patients twice.

    Args:
        runs: For each site, the folder that `validate` or `run` wrote. Its name is the site's in the report.
        out: The folder to write.
        models: The models to pool. By default they are all that the sites have.

    Returns:
        The pooled estimates, and each site's.

    Examples:
        >>> north = validate("run", other_hospital, "north")
        >>> south = validate("run", simulate(200, "third", seed=2), "south")
        >>> pool([north, south], "pooled").sites["site"].unique().tolist()
        ['north', 'south']
    """
    given = [runs] if isinstance(runs, str | Path | Run) else runs
    paths = [Path(run.path if isinstance(run, Run) else run) for run in given]
    sites, chosen = read_sites(paths, [models] if isinstance(models, str) else models)
    pooled, by_site = pooled_tables(sites, chosen)
    findings = PooledFindings(sites, pooled, by_site)
    with run_folder(out, "pool") as folder:
        folder.claim(fingerprint(by_site), again=True)
        write_csv(pooled, folder.file("pooled.csv"))
        write_csv(by_site, folder.file("sites.csv"))
        write_pooled_report(findings, folder)
    log.info("\n".join([*findings.summary(), *findings.cautions()]))
    return Pooled(Path(out), pooled, by_site)
