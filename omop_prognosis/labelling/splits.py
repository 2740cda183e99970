"""One split by person, which serves pre-training and every model and horizon."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from omop_prognosis.clock import DAY, NEVER, start_of
from omop_prognosis.contract.design import Design
from omop_prognosis.errors import UserError
from omop_prognosis.labelling.attrition import Cause, Exclusion
from omop_prognosis.labelling.labels import Selection

log = logging.getLogger(__name__)


def hash_uniform(person_ids: np.ndarray, seed: int, draw: int = 0) -> np.ndarray:
    """A random number from each id alone, so that nobody's place in a split depends on who else is in the data.

    Args:
        person_ids: The ids.
        seed: The study's seed.
        draw: Another number gives an independent draw.

    Returns:
        Numbers from 0 up to 1.
    """
    salt = np.random.SeedSequence([seed, draw]).generate_state(1, np.uint64)
    return (pd.util.hash_array(pd.util.hash_array(np.asarray(person_ids, np.int64)) ^ salt) >> 11) / 2**53


@dataclass(frozen=True)
class Fold:
    """One fit's share of the labelled samples, as sample ids."""

    name: str
    number: int | None  # None for the fold whose models are kept
    development: pd.Index  # training and validation
    validation: pd.Index
    scored: pd.Index  # whose published predictions come from this fold


def last_training_time(design: Design) -> int:
    """The last moment that training may know of."""
    return start_of(design.split.date) - 1 if design.split.date else NEVER - 1


def development_sites(design: Design, labels: pd.DataFrame) -> list[int]:
    """Those that the study names, or else the largest."""
    sizes = labels.drop_duplicates("person_id")["care_site_id"].value_counts().sort_index()
    if design.split.development is None:
        return [int(sizes.idxmax())] if len(sizes) else []
    if absent := [site for site in design.split.development if site not in sizes.index]:
        present = ", ".join(f"{site} ({people} people)" for site, people in sizes.items()) or "none"
        raise UserError(
            f"No patient belongs to the development care site {absent[0]}. The cohort's sites are: {present}."
        )
    return list(design.split.development)


def at_sites(people: pd.DataFrame, sites: list[int]) -> np.ndarray:
    """Who counts as of these sites. Someone with no care site does, since nothing shows them to be external."""
    return (people["care_site_id"].isin(sites) | people["care_site_id"].isna()).to_numpy(bool)


def assign(design: Design, selection: Selection) -> pd.DataFrame:
    """The kept samples with their `split`. Under cross-validation, everyone at a development site is `test`."""
    split, last = design.split, last_training_time(design)
    if split.use == "time":
        kept = selection.kept
        early = kept.groupby("person_id")["cutoff_time"].transform("min") <= last
        selection.leave_out(Exclusion.NO_FOLLOW_UP_BEFORE_SPLIT, early & (kept["cutoff_time"] >= last))
    labels = selection.kept.drop(columns="left_out")
    is_test = drawn_for_testing(design, labels, None)
    if split.use == "time":
        is_test = (labels["cutoff_time"] > last).to_numpy()
        if is_test.all() or not is_test.any():
            side = "before" if is_test.all() else "on or after"
            raise UserError(f"None of the {len(labels)} samples has its cutoff {side} {split.date}. Move `split.date`.")
        followed = (last - labels["index_time"]) / DAY
        cut = ~is_test & (labels["days"] > followed)
        labels.loc[cut, "days"] = followed[cut]
        labels.loc[cut, ["status", "cause"]] = "censored", Cause.SPLIT_DATE
    labels["split"] = _split_names(design, labels, is_test)
    if split.use == "site":
        labels["care_site_id"] = labels.groupby("person_id")["care_site_id"].transform("first")
        external = ~at_sites(labels, development_sites(design, labels))
        labels.loc[external, "split"] = "external"
        if not external.any():
            log.warning("The cohort has no care site beside the development sites, so nothing is validated externally.")
    return labels


def redrawn(design: Design, labels: pd.DataFrame) -> np.ndarray:
    """The splits that the design's seed gives to samples that are split already. Site and date decide as before."""
    is_test = (labels["split"] == "test").to_numpy() if design.split.date else drawn_for_testing(design, labels, None)
    return np.where(labels["split"] == "external", "external", _split_names(design, labels, is_test))


def _split_names(design: Design, labels: pd.DataFrame, is_test: np.ndarray) -> np.ndarray:
    others = np.where(_validation(design, labels), "validation", "train")
    return np.where(is_test | bool(design.split.folds), "test", others)


def _validation(design: Design, people: pd.DataFrame) -> np.ndarray:
    split = design.split
    share = split.validation if split.folds or split.use == "time" else split.validation / (1 - split.test)
    return hash_uniform(people["person_id"].to_numpy(), design.seed, draw=1) < share


def drawn_for_testing(design: Design, people: pd.DataFrame, fold: int | None) -> np.ndarray:
    """Who is held out by lot: in this `fold` of cross-validation, or as the random test set."""
    split, draw = design.split, hash_uniform(people["person_id"].to_numpy(), design.seed)
    if split.folds:
        return (draw * split.folds).astype(int) == fold
    return (draw < split.test) & (split.use != "time")


def drawn_for_training(design: Design, people: pd.DataFrame, fold: int | None) -> np.ndarray:
    """It holds outside the cohort too, so a test patient who left the cohort could not enter pre-training."""
    return ~drawn_for_testing(design, people, fold) & ~_validation(design, people)


def drawn_for_development(design: Design, labels: pd.DataFrame, sites: list[int] | None) -> np.ndarray:
    """Whom the study's saved models would learn from, were these the samples that it was run on."""
    drawn = ~drawn_for_testing(design, labels, None) & (labels["cutoff_time"] <= last_training_time(design)).to_numpy()
    return drawn & (sites is None or at_sites(labels, sites))


def drawn_for_recalibration(design: Design, people: pd.DataFrame) -> np.ndarray:
    """The half of another hospital's people that refits a model's calibration."""
    return hash_uniform(people["person_id"].to_numpy(), design.seed, draw=3) < 0.5


def folds(design: Design, labels: pd.DataFrame) -> Iterator[Fold]:
    """The folds of cross-validation, if any, and last the fold whose models are kept."""
    count, final = design.split.folds or 0, final_fold(design, labels)
    for number in range(count):
        tested = labels.index[drawn_for_testing(design, labels, number)].difference(final.scored)
        rest = final.development.difference(tested), final.validation.difference(tested)
        yield Fold(f"fold {number + 1} of {count}", number, *rest, tested)
    yield final


def final_fold(design: Design, labels: pd.DataFrame) -> Fold:
    """Under cross-validation, `train` holds those who may not be tested, and whom every fold learns from."""
    crossed = (labels["split"] == "test").to_numpy() & bool(design.split.folds)
    development = crossed | labels["split"].isin(["train", "validation"]).to_numpy()
    ids = labels.index
    return Fold("the final fit", None, ids[development], ids[development & _validation(design, labels)], ids[~crossed])
