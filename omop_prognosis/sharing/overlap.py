"""Tells whether a database holds the patients that a bundle was fitted to, although the bundle holds no id.

A bundle keeps a one-bit count sketch (Charikar, Chen and Farach-Colton, 2002): each person adds 1 or -1 to one of many
sums, and only each sum's sign is kept. The same people reproduce the signs, and others match half by chance. With four
or more people to a sign, one person's agreement says little, and testing it takes their id, birth date and sex.
"""

from typing import Any, Literal

import numpy as np
import pandas as pd

from omop_prognosis.contract.design import Design, Split
from omop_prognosis.labelling import splits
from omop_prognosis.options import Options

PERSON = ["person_id", "birth", "gender"]
_ENTRY = [*PERSON, "index_time"]  # two hospitals may both count their ids from 1
_FEWEST_BITS, _MOST_BITS = 64, 8192
_MOST_BITS_OF_A_COHORT = 256  # enough to tell one site twice, and the fewer, the less each says of one person
_PEOPLE_TO_A_BIT = 4
_STANDARD_ERRORS = 4.5  # strangers pass this about 3 times in a million


def _sums(people: pd.DataFrame, bits: int) -> np.ndarray:
    mixed = np.zeros(len(people), np.uint64)
    for column in people.fillna(0).astype("int64").to_numpy().T:
        mixed = pd.util.hash_array(mixed ^ pd.util.hash_array(column))
    return np.bincount((mixed % bits).astype(int), np.where(mixed >> 63, 1, -1), bits)


def _sketch(people: pd.DataFrame, most_bits: int = _MOST_BITS) -> str:
    bits = 2 ** int(np.log2(np.clip(len(people) / _PEOPLE_TO_A_BIT, _FEWEST_BITS, most_bits)))
    return np.packbits(_sums(people, bits) + np.resize([0.5, -0.5], bits) > 0).tobytes().hex()


def _signs(sketch: str) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bytes.fromhex(sketch), np.uint8)) * 2.0 - 1


def cohort_sketch(samples: pd.DataFrame) -> str | None:
    """Of the patients that a result is on, to compare with another's. With under four people to a bit there is none."""
    people = samples.drop_duplicates("person_id")[_ENTRY]
    return _sketch(people, _MOST_BITS_OF_A_COHORT) if len(people) >= _FEWEST_BITS * _PEOPLE_TO_A_BIT else None


def sketches_agree(first: str, second: str) -> bool:
    """Whether two sketches are largely of the same people. Each bit of the shorter covers several of the longer."""
    shorter, longer = sorted(map(_signs, (first, second)), key=len)
    sums = longer.reshape(-1, len(shorter)).sum(axis=0)
    # Ties go up in even bits and down in odd ones at every site, which must not pass for agreement.
    sums = (sums.reshape(-1, 2) - sums.reshape(-1, 2).mean(axis=0)).ravel()
    return _agree(sums, shorter)


def _agree(sums: np.ndarray, signs: np.ndarray) -> bool:
    return bool(sums @ signs > _STANDARD_ERRORS * np.sqrt(sums @ sums))


def _year(times: pd.Series) -> np.ndarray:
    return times.to_numpy("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970


class Development(Options):
    """The patients of one fit. Its split says who in the same database may have been among them."""

    stage: Literal["pre-training", "training", "recalibration"]
    sketch: str
    seed: int
    split: Split
    last_year: int  # of an index; pre-training is not held to it, since its people need not be in a cohort
    sites: list[int] | None = None  # under a split by site

    @classmethod
    def from_samples(
        cls, stage: Any, design: Design, samples: pd.DataFrame, sites: list[int] | None = None
    ) -> "Development":
        """From the samples that were learnt from."""
        first = samples.drop_duplicates("person_id")
        sketch, last_year = (
            _sketch(first[PERSON if stage == "pre-training" else _ENTRY]),
            _year(first["index_time"]).max(),
        )
        return cls(stage=stage, sketch=sketch, seed=design.seed, split=design.split, last_year=last_year, sites=sites)

    def _resembles(self, people: pd.DataFrame) -> bool:
        signs = _signs(self.sketch)
        return _agree(_sums(people, len(signs)), signs)

    def seen(self, design: Design, labels: pd.DataFrame, everyone: pd.DataFrame) -> np.ndarray:
        """The ids of a cohort that may have been among these patients. In another database there are none.

        `everyone` has PERSON and the care site for the whole CDM. An encoder's people may resemble that more.
        """
        design = design.model_copy(update={"seed": self.seed, "split": self.split})
        people = labels.drop_duplicates("person_id")
        if self.stage == "pre-training":
            groups = [group[splits.drawn_for_training(design, group, None)] for group in (people, everyone)]
            if self.sites:  # the other sites' people would drown them
                groups += [group[splits.at_sites(group, [0, *self.sites])] for group in groups]
            groups = [group[PERSON] for group in groups]
            drawn = ~splits.drawn_for_testing(design, people, None)  # the validation patients chose its epoch
        else:
            drawn = (
                splits.drawn_for_development(design, people, self.sites)
                if self.stage == "training"
                else splits.drawn_for_recalibration(design, people)
            )
            drawn = drawn & (_year(people["index_time"]) <= self.last_year)
            groups = [people[_ENTRY][drawn]]
        ids = people["person_id"].to_numpy()[drawn]
        return ids if any(map(self._resembles, groups)) else ids[:0]
