"""The contracts. Each raises AssertionError with what went wrong."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.cdm.concept_sets import ConceptSet, built_in
from omop_prognosis.cdm.schema import Domain
from omop_prognosis.cdm.view import Cdm, open_cdm
from omop_prognosis.extending.interfaces import Cohort, Tokenizer
from omop_prognosis.labelling.labels import TIMES, select
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.steps.prepare import SiteFile, with_timestamps
from omop_prognosis.timeline.store import gather
from omop_prognosis.timeline.timelines import Timelines

_CUTOFFS_TRIED = 3


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@contextmanager
def timelines_of(
    cdm: str | Path, cutoffs: Mapping[int, str], lookback: float | None = None, site: SiteFile = None
) -> Iterator[Timelines]:
    """The timelines of these people, each with an index and cutoff such as "2020-03-01 12:00"."""
    seconds = {person: int(pd.Timestamp(cutoff).timestamp()) for person, cutoff in cutoffs.items()}
    with open_cdm(cdm, site) as view:
        people = view.fetch(view.persons)
        people = people[people["person_id"].isin(list(seconds))]
        times = [seconds[person] for person in people["person_id"]]
        samples = people.assign(index_time=times, cutoff_time=times)
        yield Timelines.of(gather(view, [samples], None), samples, lookback)


def check_cohort(cohort: Cohort, cdm: str | Path, concept_sets: Mapping[str, ConceptSet] | None = None) -> pd.DataFrame:
    """Returns the cohort's samples, having checked that it decides on each from what was known at its cutoff.

    The CDM is cut back to candidates' cutoffs, and the cohort must come to the same decisions up to there.
    """
    with open_cdm(cdm, concept_sets=built_in() | dict(concept_sets or {})) as view:
        selection = select(cohort, view)
        _require(len(selection.kept), "The cohort has no sample in this CDM, so there is nothing to check.")
        if not cohort.looks_ahead:
            for cutoffs in _cuts(selection.table, view):
                then = select(cohort, view.only(cutoffs)).kept[TIMES].merge(cutoffs)
                now = selection.kept[TIMES].merge(cutoffs)
                decisions = [
                    set(map(tuple, rows[rows["cutoff_time"] <= rows["until"]].to_numpy())) for rows in (then, now)
                ]
                _require(
                    decisions[0] == decisions[1],
                    f"The cohort looks past its own cutoff: {len(decisions[0] ^ decisions[1])} samples appear or "
                    "vanish when later records are removed. Decide from what is known at the cutoff, or set "
                    "`looks_ahead`.",
                )
    return with_timestamps(selection.kept[TIMES]).reset_index(drop=True)


def _cuts(candidates: pd.DataFrame, cdm: Cdm) -> Iterator[pd.DataFrame]:
    """Each candidate's first few cutoffs, then everyone at the times of a few of their records."""
    position = candidates.groupby("person_id").cumcount()
    for number in range(min(position.max() + 1, _CUTOFFS_TRIED)):
        yield candidates[position == number][["person_id", "cutoff_time"]].rename(columns={"cutoff_time": "until"})
    records = [
        cdm.fetch(cdm.events(domain).select("person_id", until="time").distinct())
        for domain in Domain
        if cdm.has(domain)
    ]
    for share in np.linspace(0, 1, _CUTOFFS_TRIED + 1) if records else ():
        yield pd.concat(records).groupby("person_id", as_index=False).quantile(share, interpolation="lower")


def check_tokenizer(tokenizer: Tokenizer, timelines: Timelines, folder: Path) -> None:
    """The same sequences after saving and loading, in any batch, and from `AutoTokenizer` alone."""
    from transformers import AutoTokenizer

    fitted = tokenizer.fit(timelines)
    fitted.save_pretrained(folder)
    rows = fitted.dataset(timelines).to_list()
    _require(len(rows) == len(timelines), "The tokenizer must give one sequence for each sample.")
    _require(
        tokenizer.load(folder).dataset(timelines).to_list() == rows, "The sequences change after saving and loading."
    )
    for chosen in _subsets(len(timelines)):
        _require(
            fitted.dataset(timelines.take(chosen)).to_list() == [rows[at] for at in chosen],
            "A sequence depends on its batch.",
        )
    stock = AutoTokenizer.from_pretrained(folder)
    for ids in (row["input_ids"] for row in rows[:20]):
        text = " ".join(fitted.convert_ids_to_tokens(ids))
        _require(
            stock(text)["input_ids"] == ids == fitted(text)["input_ids"], "Tokens do not come back as the same ids."
        )


def check_model(bundle: Bundle, timelines: Timelines) -> np.ndarray:
    """Returns a saved model's risks, having checked them in other batches and after loading it again."""
    risks = bundle.risks(timelines)
    _require(np.isfinite(risks).any(), "The model scored nobody.")
    again = Bundle.open(bundle.folders.public, bundle.folders.registry, bundle.folders.private)
    _require(
        np.array_equal(again.risks(timelines), risks, equal_nan=True),
        "The risks change when the model is loaded again.",
    )
    for chosen in _subsets(len(timelines)):
        alone = bundle.risks(timelines.take(chosen))
        _require(
            np.allclose(alone, risks[chosen], atol=1e-5, equal_nan=True),
            "A patient's risk depends on who else is scored.",
        )
    return risks


def _subsets(count: int) -> list[np.ndarray]:
    return [np.array([0]), np.array([count - 1]), np.arange(count // 2, count, 3)]
