"""More samples from the same patients: cutoffs at other times when something became known."""

from functools import partial

import numpy as np
import pandas as pd

from omop_prognosis import DAY, Labels, Task, Timeline, Timelines, hash_uniform

_MOST_FOR_ONE_PERSON = 20


def cutoffs_each(samples: int, people: int) -> int:
    """How many cutoffs to draw for each person, to get about this many `samples`."""
    return int(np.clip(round(samples / max(people, 1)), 1, _MOST_FOR_ONE_PERSON))


def draw_cutoffs(timeline: Timeline, allowed: np.ndarray, each: int, seed: int) -> pd.DataFrame:
    """`sample`, `person_id` and `time`, in that order: up to `each` times at which an `allowed` event became known."""
    events = timeline.events
    rows = pd.DataFrame({"sample": events.sample[allowed], "time": events.known[allowed]}).drop_duplicates()
    rows["person_id"] = timeline.samples["person_id"].to_numpy()[rows["sample"]]
    draw = pd.Series(hash_uniform((rows["person_id"] ^ rows["time"]).to_numpy(), seed), rows.index)
    return rows[draw.groupby(rows["sample"]).rank(method="first") <= each].sort_values(["sample", "time"])


def landmarks(task: Task, most: int) -> tuple[Timelines, Labels]:
    """Up to about `most` samples from within training patients' time at risk, labelled with the days left from there.

    None is before a person's cutoff. Everyone lived to that without the outcome, so it would be immortal time.
    """
    samples, labels = task.timelines.samples[~task.validation], task.labels.take(~task.validation)
    people = samples.assign(end=samples["index_time"] + labels.days * DAY, row=np.arange(len(samples)))
    people = people.drop_duplicates("person_id").set_index("person_id")
    records = task.pretraining.take(task.pretraining.samples["person_id"].isin(people.index).to_numpy())
    choose = partial(_while_at_risk, people[["cutoff_time", "end"]], cutoffs_each(most, len(people)), task.seed)
    chosen = pd.concat(records.within(None).map(choose))
    theirs = people.loc[chosen["person_id"]]
    time, lead = chosen["time"].to_numpy(), (theirs["cutoff_time"] - theirs["index_time"]).clip(lower=0).to_numpy()
    rows = np.searchsorted(records.samples["person_id"], chosen["person_id"])
    ending = labels.take(theirs["row"].to_numpy())
    days = (theirs["end"].to_numpy() - time + lead) / DAY
    timelines = records.earlier(rows, time, lead).within(task.timelines.lookback)
    return timelines, Labels(days, ending.event, ending.competing, labels.drop_censored)


def _while_at_risk(people: pd.DataFrame, each: int, seed: int, timeline: Timeline) -> pd.DataFrame:
    events = timeline.events
    start, end = people.loc[timeline.samples["person_id"]].to_numpy()[events.sample].T
    return draw_cutoffs(timeline, (events.known > start) & (events.known < end), each, seed)
