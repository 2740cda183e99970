"""Where a study's design flatters its result."""

import pandas as pd

from omop_prognosis.contract.labels import Labels
from omop_prognosis.disclosure.counts import about
from omop_prognosis.labelling.attrition import Cause
from omop_prognosis.study import Study


def caveats(study: Study, labels: pd.DataFrame) -> list[str]:
    """The cohort's own, and those that follow from the design."""
    design, found = study.design, []
    if study.cohort.looks_ahead:
        found.append(
            "The cohort looks ahead: it chooses patients with records from after the cutoff, which a clinic would not "
            "have. `predict` refuses it."
        )
    found += study.cohort.caveats(labels, design.horizons)
    lost = labels[~Labels.of(labels).known(design.horizons[-1])]
    if design.censored == "drop" and len(lost):
        dead = int((lost["cause"] == Cause.DEATH).sum())
        deaths = f", {about(dead)} of them for death" if dead else ""
        found.append(
            f"Samples that were censored by day {design.horizons[-1]:g} are dropped at that horizon: "
            f"{about(len(lost))}{deaths}. That overstates risk, and a clinic cannot know whom to drop."
        )
    if design.max_missing is not None:
        found.append(
            f"Anyone who lacks over {design.max_missing:.0%} of the features is dropped, which a clinic cannot do."
        )
    return found
