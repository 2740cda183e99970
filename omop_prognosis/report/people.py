"""Who the patients are: subgroups and Table 1."""

import numpy as np
import pandas as pd

from omop_prognosis.cdm.view import CdmView
from omop_prognosis.clock import age_in_years
from omop_prognosis.contract.codes import FEMALE, MALE
from omop_prognosis.disclosure.counts import HIDDEN, hidden_parts, is_enough, is_hiding, is_small, rounded_count
from omop_prognosis.disclosure.quantiles import Histogram, significant

RACES = {
    "race_white": "White",
    "race_black": "Black",
    "race_asian": "Asian",
    "race_pacific_islander": "Pacific Islander",
    "race_american_indian": "American Indian",
}
_AGE_BANDS = {0: "0 to 17", 18: "18 to 49", 50: "50 to 64", 65: "65 to 79", 80: "80 and over"}
_MOST_LEVELS = 20


def ages(labels: pd.DataFrame) -> pd.Series:
    """Each sample's age at its index, in whole years."""
    return age_in_years(labels["birth"], labels["index_time"])


def subgroups_of(labels: pd.DataFrame, of_the_cohort: pd.DataFrame, cdm: CdmView) -> pd.DataFrame:
    """A column of text for each way of dividing the samples."""
    races = {concept: name for members, name in RACES.items() for concept in cdm.concepts.ids(members)}
    groups = {
        "sex": labels["gender"].map({FEMALE: "female", MALE: "male"}),
        "age": pd.cut(ages(labels), [*_AGE_BANDS, np.inf], right=False, labels=list(_AGE_BANDS.values())).astype(
            object
        ),
        "race": labels["race"].map(races).fillna("other or unknown"),
        "care site": "site " + labels["care_site_id"].astype("Int64").astype("string"),
    } | dict(of_the_cohort.loc[labels.index].items())
    table = pd.DataFrame(
        {name: levels.astype("string").fillna("unknown").astype(object) for name, levels in groups.items()}
    )
    for name, levels in table.items():
        table[name] = levels.where(levels.isin(levels.value_counts().index[:_MOST_LEVELS]), "all others")
    return table


def table_one(
    labels: pd.DataFrame, subgroups: pd.DataFrame, columns: pd.Series, features: pd.DataFrame | None
) -> pd.DataFrame:
    """Each person at their first sample. Published counts are rounded, since they overlap with other tables'."""
    first = ~labels["person_id"].duplicated()
    endings = (labels["status"] + ": " + labels["cause"]).rename("end of follow-up")
    counted = pd.concat([subgroups, endings], axis=1)
    of_everyone = {"age, years": ages(labels), "follow-up, days": labels["days"]}
    measured = dict(of_everyone)
    for name, values in (features if features is not None else pd.DataFrame()).dropna(axis=1, how="all").items():
        if not values.dropna().isin([0, 1]).all():
            measured |= {} if name == "age" else {name: values}
        elif not _repeats_a_subgroup((values == 1)[first], subgroups[first]):
            counted[name] = values.map({0: "no", 1: "yes"}).fillna("unknown")
    sizes = (
        columns[first].value_counts().sort_index(key=lambda titles: titles.str.replace("external", "~"))
    )  # it goes last
    table = {}
    for title, size in sizes.items():
        rows = first & (columns == title)
        cells = {("patients", ""): rounded_count(size)}
        for name, values in measured.items():
            cells[name, "median (IQR)"] = _quartiles(values[rows])
            if name not in of_everyone:
                missing = int(values[rows].isna().sum())
                cells[name, "missing"] = _shares([missing, size - missing])[0]
        for name, levels in counted.items():
            counts = levels[rows].value_counts().reindex(sorted(levels.unique()), fill_value=0)
            for level, cell in zip(counts.index, _shares(counts.tolist()), strict=True):
                if level != "no" or name in subgroups:
                    cells[name, level] = cell
        table[title] = cells
    return pd.DataFrame(table).rename_axis(["characteristic", "level"]).reset_index()


def _shares(counts: list[int]) -> list[str]:
    """The parts of a column, each with its share of the whole as that is published."""
    if is_small(sum(counts)):
        return [HIDDEN] * len(counts)
    hidden, whole = hidden_parts(counts), int(rounded_count(sum(counts)))
    cells = [rounded_count(count, at in hidden) for at, count in enumerate(counts)]
    return [f"{cell} ({int(cell) / whole:.{0 if is_hiding() else 1}%})" if cell.isdigit() else cell for cell in cells]


def _repeats_a_subgroup(has: pd.Series, subgroups: pd.DataFrame) -> bool:
    """Whether a feature picks a subgroup's people, give or take a few. Its row would print that row's hidden cells."""
    differing = (((levels == level) != has).sum() for _, levels in subgroups.items() for level in levels.unique())
    return any(count < has.sum() and not is_enough(count) for count in differing)


def _quartiles(values: pd.Series) -> str:
    shares, known = np.array([0.25, 0.5, 0.75]), values.dropna().to_numpy(float)
    if not len(known):
        return "n/a"
    found = Histogram.from_values(known).shareable_quantiles(shares) if is_hiding() else np.quantile(known, shares)
    low, middle, high = significant(found, 3 if is_hiding() else 4)
    return HIDDEN if np.isnan(found).any() else f"{middle:g} ({low:g} to {high:g})"
