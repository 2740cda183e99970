"""A finished run folder."""

import html
import os
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.folder import read_marker


@dataclass(frozen=True)
class SavedFigure:
    """One of a run's figures. A notebook shows it.

    Attributes:
        path: Its SVG file.
    """

    path: Path

    def _repr_svg_(self) -> str:
        return self.path.read_text(encoding="utf-8")


@dataclass(frozen=True)
class Run:
    """The folder that `run` or `validate` wrote. A notebook shows its owner's report, in which nothing is hidden.

    Attributes:
        path: The folder.
        registry: The plugins that it was run with, which `predict` and `validate` then use too.
    """

    path: Path
    registry: Registry | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        read_marker(Path(self.path))

    @property
    def metrics(self) -> pd.DataFrame:
        """The shareable `metrics.csv`, in which small counts are hidden. `tables` has the owner's."""
        return pd.read_csv(Path(self.path, "metrics.csv"))

    @property
    def thresholds(self) -> pd.DataFrame:
        """The shareable `thresholds.csv`, in which small counts are hidden. `tables` has the owner's."""
        return pd.read_csv(Path(self.path, "thresholds.csv"))

    @property
    def labels(self) -> pd.DataFrame:
        """A row for each sample: person_id, index_time, cutoff_time, days, status and split."""
        return pd.read_parquet(Path(self.path, "patients", "labels.parquet"))

    @property
    def predictions(self) -> pd.DataFrame:
        """A row for each risk: person_id, cutoff_time, model, lookback, horizon, risk and split."""
        return pd.read_parquet(Path(self.path, "patients", "predictions.parquet"))

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The owner's tables, with nothing hidden, by name: "metrics", "thresholds", "characteristics" and others."""
        paths = [*self._patients().glob("*.csv"), *self._patients().glob("tables/*.csv")]
        return {path.stem: pd.read_csv(path) for path in sorted(paths)}

    @property
    def figures(self) -> dict[str, SavedFigure]:
        """The owner's figures, by name, such as "flow-chart" and "calibration-test"."""
        return {path.stem: SavedFigure(path) for path in sorted(self._patients().glob("figures/*.svg"))}

    def _patients(self) -> Path:
        if not os.access(folder := Path(self.path, "patients"), os.R_OK):
            raise UserError(
                f"{folder} is missing, or only its owner can read it. The shareable results are in `metrics`, "
                "`thresholds` and report.html."
            )
        return folder

    def _repr_html_(self) -> str | None:
        """In a frame, so that the report's styles and the notebook's leave each other alone."""
        for report in (Path(self.path, "patients", "report.html"), Path(self.path, "report.html")):
            if os.access(report, os.R_OK):
                page = html.escape(report.read_text(encoding="utf-8"))
                style = "width: 100%; height: 720px; border: 0; background: white"
                return f'<iframe title="Report" sandbox style="{style}" srcdoc="{page}"></iframe>'
        return None
