"""What drove a model's risks, by name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from omop_prognosis.cdm.view import Cdm
from omop_prognosis.extending.interfaces import Explanation
from omop_prognosis.privacy import SMALLEST_COUNT
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.timeline.batch import Timeline
from omop_prognosis.timeline.timelines import Timelines

_PEOPLE_EXPLAINED = 400
_PEOPLE_FOR_REMOVAL = 60
_CODES_FOR_REMOVAL = 30
_SHOWN = 15
_ABBREVIATIONS = {
    "egfr": "eGFR",
    "uacr": "uACR",
    "upcr": "uPCR",
    "spo2": "SpO2",
    "fio2": "FiO2",
    "pct": "%",
    "abs": "count",
}
_ABBREVIATIONS |= {
    word: word.upper()
    for word in [
        "bun",
        "alt",
        "ast",
        "crp",
        "mchc",
        "mch",
        "mcv",
        "mpv",
        "rdw",
        "wbc",
        "bp",
        "icu",
        "ckd",
        "copd",
        "hiv",
    ]
}


def _codes(timeline: Timeline) -> list[list[str]]:
    names = timeline.codes["name"].to_numpy()
    edges = np.searchsorted(timeline.events.sample, np.arange(1, len(timeline)))
    return [names[np.unique(codes)].tolist() for codes in np.split(timeline.events.code, edges)]


def by_removal(
    bundle: Bundle, timelines: Timelines, among: Iterable[str] | None = None, column: int = -1
) -> Explanation:
    """How far each sample's risk at one horizon falls when all its records of one code are taken away.

    It asks the model itself, so it holds for any model, and is true of the model by construction.
    """
    timelines = timelines.within(bundle.manifest.lookback)
    read = bundle.fitted.inputs if among is None else set(among)
    present = (codes for batch in timelines.map(_codes) for codes in batch)
    pairs = [(sample, code) for sample, codes in enumerate(present) for code in codes if read is None or code in read]
    table = pd.DataFrame(pairs, columns=["sample", "feature"]).astype({"sample": int})
    altered = timelines.take(table["sample"].to_numpy()).without([[code] for code in table["feature"]])
    change = bundle.risks(timelines)[table["sample"], column] - bundle.risks(altered)[:, column]
    return Explanation("removal", table.assign(weight=change, value=np.nan).dropna(subset="weight"))


def readable(features: Iterable[str], cdm: Cdm) -> dict[str, str]:
    """Features, such as `LAB:creatinine last` or `DRUG:1308216`, by concept name where the CDM has names."""
    parts = {}
    for feature in features:
        code, _, statistic = feature.partition(" ")
        domain, _, concept = code.rpartition(":")
        parts[feature] = domain.lower(), concept.partition("/")[0], statistic
    names = cdm.concepts.names({int(concept) for _, concept, _ in parts.values() if concept.isdigit()})
    found = {}
    for feature, (domain, concept, statistic) in parts.items():
        words = " ".join(_ABBREVIATIONS.get(word, word) for word in concept.split("_"))
        name = names.get(int(concept), f"{domain} {concept}") if concept.isdigit() else words
        found[feature] = f"{name}, {statistic}" if statistic else name
    return found


@dataclass(frozen=True)
class Importance:
    model: str
    method: str
    mean: pd.Series  # the mean absolute weight of the top features, by name: fit to publish
    patients: pd.DataFrame  # each patient's weights for those features: not


def importance(bundle: Bundle, timelines: Timelines, cdm: Cdm) -> Iterator[Importance]:
    """The model's own account. Attention need not be what moves a risk, so removal is given beside it."""
    timelines = timelines.take(~timelines.samples["person_id"].duplicated().to_numpy()).within(bundle.manifest.lookback)
    some = timelines.spread(_PEOPLE_EXPLAINED)
    own = bundle.fitted.explain(some)
    explanations = [(own, len(some))] if own else []
    if own and own.method == "attention":
        few = some.spread(_PEOPLE_FOR_REMOVAL)
        common = [name for name in few.census.common() if name in (bundle.fitted.inputs or ())][:_CODES_FOR_REMOVAL]
        explanations.append((by_removal(bundle, few, common), len(few)))
    for explanation, people in explanations:
        table = explanation.table
        weights = table["weight"].abs().groupby(table["feature"])
        top = (weights.sum() / people)[weights.size() >= SMALLEST_COUNT].nlargest(_SHOWN)
        if len(top):
            names = readable(top.index, cdm)
            shown = table[table["feature"].isin(top.index)]
            rank = shown["feature"].map({feature: at for at, feature in enumerate(top.index)})
            yield Importance(bundle.name, explanation.method, top.rename(index=names), shown.assign(rank=rank))
