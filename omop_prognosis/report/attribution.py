"""What drove a model's risks, by name."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from omop_prognosis.cdm.labs import LABS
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
_NEARLY_EVERYONE = 0.9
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


def _what_it_measures(code: str) -> str:
    """The same for a concept in any unit, and for labs that say the same thing, such as eGFR and creatinine."""
    concept = code.partition("/")[0]
    lab = LABS.get(concept.removeprefix("LAB:"))
    return lab.measures if lab and lab.measures else concept


def alike_codes(codes: Iterable[str]) -> dict[str, list[str]]:
    """Codes in the groups that are removed together, each under its first. Labs keep the catalogue's order."""
    order = {f"LAB:{name}": at for at, name in enumerate(LABS)}
    groups: dict[str, list[str]] = {}
    for code in sorted(codes, key=lambda code: (order.get(code, len(order)), code)):
        groups.setdefault(_what_it_measures(code), []).append(code)
    return {members[0]: members for members in groups.values()}


def by_removal(
    bundle: Bundle,
    timelines: Timelines,
    among: Iterable[str] | None = None,
    risk_of: Callable[[Timelines], np.ndarray] | None = None,
) -> Explanation:
    """How far each sample's risk falls when all its records of one code, and of any that say the same, are taken away.

    A lab that nearly every training patient had takes their median value instead, since the model never learnt what
    its absence means. `risk_of` gives the risk to explain, by default that at the longest horizon. The table's column
    `codes` holds the group that `feature` stands for.
    """
    timelines, risk_of = timelines.within(bundle.manifest.lookback), risk_of or (lambda some: bundle.risks(some)[:, -1])
    present = [set(codes) for batch in timelines.map(_codes) for codes in batch]
    read = {code for codes in present for code in codes if not bundle.fitted.inputs or code in bundle.fitted.inputs}
    groups = {first: codes for first, codes in alike_codes(read).items() if among is None or set(codes) & set(among)}
    rows = [
        (sample, first, codes)
        for sample, own in enumerate(present)
        for first, codes in groups.items()
        if own & set(codes)
    ]
    table = pd.DataFrame(rows, columns=["sample", "feature", "codes"]).astype({"sample": int})
    typical = {
        name: facts["centiles"][1]
        for name, facts in bundle.manifest.reference["codes"].items()
        if "centiles" in facts and facts["share"] >= _NEARLY_EVERYONE
    }
    altered = timelines.take(table["sample"].to_numpy()).without(table["codes"].tolist(), typical)
    change = risk_of(timelines)[table["sample"]] - risk_of(altered)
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


def group_names(table: pd.DataFrame, cdm: Cdm) -> dict[str, str]:
    """For each feature of an explanation, its name, with those of the codes that were removed with it."""
    groups = dict(zip(table["feature"], table["codes"] if "codes" in table else zip(table["feature"]), strict=True))
    names = readable({code for codes in groups.values() for code in codes}, cdm)
    return {feature: " + ".join(dict.fromkeys(names[code] for code in codes)) for feature, codes in groups.items()}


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
            shown = table[table["feature"].isin(top.index)]
            names = group_names(shown, cdm)
            rank = shown["feature"].map({feature: at for at, feature in enumerate(top.index)})
            yield Importance(bundle.name, explanation.method, top.rename(index=names), shown.assign(rank=rank))
