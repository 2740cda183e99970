"""Pre-training by forecasting: from a record up to some moment, when each code will next come and with what values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from omop_prognosis import DAY, Task, Timeline, Timelines, hash_uniform
from omop_prognosis.arrays import offsets_of
from omop_prognosis.training import IGNORED, EventTokenizer, PaddingCollator, PretrainingObjective
from omop_prognosis_proq_bert.series_tokens import ProqSeriesTokenizer

_MOST_CODES, _MOST_LABS = 64, 48
_INTERVALS = np.array([0, 1 / 16, 1 / 4, 1])  # of the tokenizer's span
_VALUES_OF_A_LAB = 3  # the next, the last and the mean
_MOST_FOR_ONE_PERSON = 20
_TIME_BITS = 40


def _forecast_ids(tokenizer: EventTokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The commonest codes, whose times are forecast, and the commonest with numbers, whose values are."""
    codes = [name for name in tokenizer.code_ids if name not in tokenizer.state["derived"]]
    labs = [name for name in codes if tokenizer.state["scales"].get(name)]
    return tokenizer.ids_of(codes[:_MOST_CODES]), tokenizer.ids_of(labs[:_MOST_LABS])


def _keys(sample: np.ndarray, code: np.ndarray, time: np.ndarray, codes: int) -> np.ndarray:
    return (sample.astype(np.int64) * codes + code << _TIME_BITS) + time


def _forecasts(tokenizer: ProqSeriesTokenizer, each: int, seed: int, timeline: Timeline) -> tuple[Any, np.ndarray]:
    """Cutoffs drawn from before each person's last record, and what followed each."""
    events, span = timeline.events, round(tokenizer.state["span"] * DAY)
    known, code = events.known, timeline.lookup(tokenizer.code_ids)
    end = np.full(len(timeline), known.min(initial=0))
    np.maximum.at(end, events.sample, known)
    chosen = pd.DataFrame({"sample": events.sample, "time": known})[known < end[events.sample]].drop_duplicates()
    chosen["person_id"] = timeline.samples["person_id"].to_numpy()[chosen["sample"]]
    draw = pd.Series(hash_uniform((chosen["person_id"] ^ chosen["time"]).to_numpy(), seed), chosen.index)
    chosen = chosen[draw.groupby(chosen["sample"]).rank(method="first") <= each].sort_values(["sample", "time"])
    sample, cutoff = chosen["sample"].to_numpy()[:, None], chosen["time"].to_numpy()[:, None]

    def counted(rows: np.ndarray, ids: np.ndarray, waits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `rows` in order of sample, code and time, and how many precede each cutoff, id and wait."""
        keys = _keys(events.sample[rows], code[rows], known[rows], len(tokenizer))
        order, starts = np.argsort(keys, kind="stable"), _keys(sample, ids, cutoff, len(tokenizer))
        return rows[order], np.searchsorted(keys[order], starts[..., None] + waits, "right")

    (codes, labs), waits = _forecast_ids(tokenizer), (span * _INTERVALS).astype(np.int64)
    places = counted(np.flatnonzero(np.isin(code, codes)), codes, waits)[1]
    waiting, came = places[..., :-1] == places[..., :1], np.diff(places) > 0
    # The last record censors, so an interval that runs past it counts only if the code came.
    at_risk = waiting & (came | ((end[sample] - cutoff)[..., None] >= waits[1:]))

    scores = tokenizer.normal_scores(np.where(np.isin(code, labs), code, 0), events.value)
    rows, places = counted(np.flatnonzero(~np.isnan(scores)), labs, waits[[0, -1]])
    start, stop, scores = places[..., 0], places[..., 1], np.append(scores[rows], 0)
    sums = offsets_of(np.rint(1000 * scores).astype(np.int64))  # whole numbers, so that no sum depends on the batch
    values = np.stack([scores[start], scores[stop - 1], (sums[stop] - sums[start]) / (stop - start).clip(1) / 1000], 2)
    parts = np.where(at_risk, came, IGNORED), np.where((stop > start)[..., None], values, IGNORED)
    return chosen, np.hstack([np.reshape(part, (len(part), np.prod(part.shape[1:]))) for part in parts], dtype="f4")


class _SampleLabelsCollator(PaddingCollator):
    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        batch = super().__call__(rows)
        return batch | {"labels": batch["labels"][:, None]}


@dataclass(frozen=True)
class Forecasting(PretrainingObjective):
    """Discrete-time hazards of the commonest codes, and the coming values of the commonest labs.

    Attributes:
        samples: About how many cutoffs to draw, over all people.
    """

    samples: int

    def collator(self, tokenizer: EventTokenizer) -> Callable[..., Any]:
        return _SampleLabelsCollator()

    def initial_model(self, config: Any, tokenizer: EventTokenizer) -> Any:
        codes, labs = _forecast_ids(tokenizer)
        config.forecast_hazards, config.forecast_values = len(codes) * len(_INTERVALS[1:]), len(labs) * _VALUES_OF_A_LAB
        config.pretrains_pooling = True
        return self.model(config)

    def corpus(self, task: Task) -> Timelines:
        """A look-back's worth of each record: up to the person's cutoff if they have one, else to their last record."""
        people = task.pretraining.samples.reset_index()[["index", "person_id", "cutoff_time"]]
        rows = people.merge(
            task.timelines.samples.astype({"cutoff_time": "Int64"}), "left", "person_id", suffixes=("_last", "")
        )
        cutoffs = rows["cutoff_time"].fillna(rows["cutoff_time_last"]).to_numpy("int64")
        return task.pretraining.earlier(rows["index"].to_numpy(), cutoffs).within(max(task.study.design.lookbacks))

    def examples(self, task: Task, tokenizer: Any, held_out: bool) -> tuple[Timelines, pd.DataFrame | None]:
        records = task.timelines.take(task.validation) if held_out else task.pretraining
        records = records.take(~records.samples["person_id"].duplicated(keep="last").to_numpy()).within(None)
        each = int(np.clip(round(self.samples / (10 if held_out else 1) / len(records)), 1, _MOST_FOR_ONE_PERSON))
        drawn, targets = zip(*records.map(partial(_forecasts, tokenizer, each, task.seed)), strict=True)
        chosen, labels = pd.concat(drawn), np.vstack(targets)
        says_something = (labels != IGNORED).any(axis=1)
        chosen, labels = chosen[says_something], labels[says_something]
        rows = np.searchsorted(records.samples["person_id"], chosen["person_id"])
        timelines = records.earlier(rows, chosen["time"].to_numpy()).within(max(task.study.design.lookbacks))
        return timelines, pd.DataFrame({"labels": list(labels)})
