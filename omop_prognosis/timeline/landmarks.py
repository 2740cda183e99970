"""Landmarking (van Houwelingen, 2007): further samples from later in the training patients' time at risk."""

from functools import partial

import numpy as np
import pandas as pd

from omop_prognosis.clock import DAY
from omop_prognosis.contract.labels import Labels
from omop_prognosis.contract.models import Task
from omop_prognosis.contract.timeline import Timeline
from omop_prognosis.contract.timelines import Timelines

_MOST_IN_A_HORIZON = 20


def landmarks(task: Task, most: int) -> tuple[Timelines, Labels]:
    """Make samples at later times, each labelled with the days that were left from there.

    Each person's time at risk is cut into stretches of one length, and the first record in each gives a sample. So
    whether a moment is chosen depends on nothing after it. None is before the person's own cutoff: everyone lived to
    that without the outcome, so it would be immortal time.

    Args:
        task: The training patients. The model must say that it `pretrains`, so that their whole records are read.
        most: The most samples, roughly. Stretches without a record give none.

    Returns:
        The samples, of which there may be none, and their endings.
    """
    samples, labels = task.timelines.samples[~task.validation], task.labels.take(~task.validation)
    people = samples.assign(end=samples["index_time"] + labels.days * DAY, row=np.arange(len(samples)))
    people = people.drop_duplicates("person_id").set_index("person_id")
    records = task.pretraining.take(task.pretraining.samples["person_id"].isin(people.index).to_numpy())
    at_risk = (people["end"] - people["cutoff_time"]).sum()
    stretch = max(at_risk / most, DAY * task.horizons[-1] / _MOST_IN_A_HORIZON)
    chosen = pd.concat(records.within(None).map(partial(_first_in_stretches, people[["cutoff_time", "end"]], stretch)))
    theirs = people.loc[chosen["person_id"]]
    time, lead = chosen["time"].to_numpy(), (theirs["cutoff_time"] - theirs["index_time"]).clip(lower=0).to_numpy()
    rows = np.searchsorted(records.samples["person_id"], chosen["person_id"])
    ending = labels.take(theirs["row"].to_numpy())
    days = (theirs["end"].to_numpy() - time + lead) / DAY
    timelines = records.earlier(rows, time, lead).within(task.timelines.lookback)
    return timelines, Labels(days, ending.event, ending.competing, labels.drop_censored)


def _first_in_stretches(people: pd.DataFrame, stretch: float, timeline: Timeline) -> pd.DataFrame:
    events, person = timeline.events, timeline.samples["person_id"].to_numpy()
    start, end = people.loc[person].to_numpy()[events.sample].T
    number = ((events.known - start) // stretch).astype(np.int64)
    rows = pd.DataFrame({"person_id": person[events.sample], "stretch": number, "time": events.known})
    return rows[(number > 0) & (events.known < end)].groupby(["person_id", "stretch"], as_index=False).min()
