"""A clinic's list: the people at or above a risk, highest first, each with what raises their risk most."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from omop_prognosis.cdm.view import CdmView
from omop_prognosis.clock import DAY
from omop_prognosis.contract.timeline import Timeline
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.errors import UserError
from omop_prognosis.pipeline.scoring import risks_as_of
from omop_prognosis.report.attribution import by_removal, group_names
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.wording import listed

log = logging.getLogger(__name__)
_REASONS = 3
REASON_COLUMNS = [f"{part}_{number}" for number in range(1, _REASONS + 1) for part in ("reason", "effect")]
COHORT_COLUMNS = ["cohort_definition_id", "subject_id", "cohort_start_date", "cohort_end_date"]
_LEAST_EFFECT = 0.0005  # anything less would round to no tenth of a percentage point
_PEOPLE_AT_ONCE = 100  # each is scored again for every code that they have


@dataclass(frozen=True)
class ListRule:
    """Who is on the list: those to whom one model gives at least this risk, from `now` to one horizon."""

    bundle: Bundle
    horizon: float
    threshold: float
    now: int

    @classmethod
    def of(cls, bundles: Sequence[Bundle], horizon: float | None, threshold: float, now: int | None) -> "ListRule":
        """Refuse whatever would leave it in doubt which risk the `threshold` is for."""
        if not 0 <= threshold <= 1:
            raise UserError(f"--threshold is a risk from 0 to 1, such as 0.1 for 10%; got {threshold:g}.")
        if now is None:
            raise UserError("A list is of the people who are still at risk on one day. Add --as-of YYYY-MM-DD.")
        bundle, *others = bundles
        if others:
            folders = listed(one.folders.public.name for one in bundles)
            raise UserError(f"A list comes from one model, and this run has {folders}. Give its folder under models/.")
        offered = [day for day, is_risk in zip(bundle.horizons, bundle.is_probability, strict=True) if is_risk]
        if not offered:
            raise UserError(f"{bundle.name} only ranks patients, so no risk can be a threshold. Choose another model.")
        if horizon is None and len(offered) == 1:
            horizon = offered[0]
        if horizon is None or horizon not in offered:
            days = ", ".join(f"{day:g}" for day in offered)
            raise UserError(f"Say with --horizon which risk the threshold is for. {bundle.name} gives them at: {days}.")
        return cls(bundle, horizon, threshold, now)

    def chosen(self, risks: pd.DataFrame) -> pd.DataFrame:
        """The rows of `risks` that are on the list, highest first."""
        scored = risks[risks["horizon"] == self.horizon]
        rows = scored[scored["risk"] >= self.threshold]
        log.info(
            f"Listed {len(rows):,} of the {len(scored):,} people with a risk by day {self.horizon:g}: those at or "
            f"above {100 * self.threshold:g}%."
        )
        return rows.sort_values(["risk", "person_id"], ascending=[False, True]).reset_index(drop=True)

    def as_cohort(self, chosen: pd.DataFrame, cohort_id: int) -> pd.DataFrame:
        """The list as an OHDSI cohort. Each entry runs from the day of the list to the end of the risk's window."""
        start, end = np.full(len(chosen), self.now), chosen["window_end"].to_numpy()
        columns = (np.full(len(chosen), cohort_id, np.int64), chosen["person_id"], _dates(start), _dates(end))
        return pd.DataFrame(dict(zip(COHORT_COLUMNS, columns, strict=True)))

    def with_reasons(self, chosen: pd.DataFrame, timelines: Timelines | None, cdm: CdmView) -> pd.DataFrame:
        """The list with its columns of reasons, which have the same types however few are filled."""
        columns = [*chosen.columns, *REASON_COLUMNS]
        if timelines is not None and len(chosen):
            theirs = timelines.take(timelines.samples["person_id"].isin(chosen["person_id"]).to_numpy())
            chosen = chosen.join(self._reasons(theirs, cdm), "person_id")
        types = {name: "string" if name.startswith("reason") else float for name in REASON_COLUMNS}
        return chosen.reindex(columns=columns).astype(types)

    def _reasons(self, timelines: Timelines, cdm: CdmView) -> pd.DataFrame:
        """By person_id, the greatest removal effects that raise the risk, for one sample a person."""
        table = pd.concat(self._greatest_effects(timelines.within(self.bundle.manifest.lookback)), ignore_index=True)
        table["feature"] = [" ".join(codes) for codes in table["codes"]]
        table["reason"] = table["feature"].map(group_names(table, self.bundle, cdm))
        place = table.groupby("person_id").cumcount() + 1
        columns = {
            f"{name}_{number}": table[place == number].set_index("person_id")[name]
            for number in range(1, _REASONS + 1)
            for name in ("reason", "effect")
        }
        return pd.DataFrame(columns)

    def _risk(self, timelines: Timelines) -> np.ndarray:
        return risks_as_of(self.bundle, timelines, self.now)[:, self.bundle.horizons.index(self.horizon)]

    def _greatest_effects(self, timelines: Timelines) -> Iterator[pd.DataFrame]:
        for first in range(0, len(timelines), _PEOPLE_AT_ONCE):
            some = timelines.take(np.arange(first, min(first + _PEOPLE_AT_ONCE, len(timelines))))
            rows = by_removal(self.bundle, some, risk_of=self._risk).table
            rows = rows[rows["weight"] >= _LEAST_EFFECT].sort_values("weight", ascending=False, kind="stable")
            rows = rows.groupby("sample").head(_REASONS)
            # A group holds the codes of everyone in the batch, and a reason must name only the person's own.
            own = [names for batch in some.map(_code_names) for names in batch]
            codes = [[code for code in row.codes if code in own[row.sample]] for row in rows.itertuples()]
            people = some.samples["person_id"].to_numpy()[rows["sample"]]
            yield pd.DataFrame(
                {"person_id": people, "codes": pd.Series(codes, dtype=object), "effect": rows["weight"].to_numpy()}
            )


def _dates(times: np.ndarray) -> pd.Series:
    return pd.Series(pa.array((times // DAY).astype(np.int32), pa.date32()), dtype=pd.ArrowDtype(pa.date32()))


def _code_names(timeline: Timeline) -> list[set[str]]:
    names = timeline.codes["name"].to_numpy()[timeline.events.code]
    return list(map(set, np.split(names, np.searchsorted(timeline.events.sample, np.arange(1, len(timeline))))))
