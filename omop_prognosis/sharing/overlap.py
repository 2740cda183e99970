"""Tells whether a database holds the patients that a bundle was fitted to, although the bundle holds no id.

A bundle keeps a one-bit count sketch (Charikar, Chen and Farach-Colton, 2002): each person adds 1 or -1 to one of many
sums, and only each sum's sign is kept. The same people reproduce the signs, and others match half by chance. With four
or more people to a sign, one person's agreement says little, and testing it takes their id, birth date and sex.
"""

import numpy as np
import pandas as pd

from omop_prognosis.labelling import splits
from omop_prognosis.options import Options
from omop_prognosis.study import Design

PERSON = ["person_id", "birth", "gender"]
_ENTRY = [*PERSON, "index_time"]  # two hospitals may both count their ids from 1
_FEWEST_BITS, _MOST_BITS = 64, 8192
_PEOPLE_TO_A_BIT = 4
_STANDARD_ERRORS = 4.5  # strangers pass this about 3 times in a million


def _sums(people: pd.DataFrame, bits: int) -> np.ndarray:
    mixed = np.zeros(len(people), np.uint64)
    for column in people.fillna(0).astype("int64").to_numpy().T:
        mixed = pd.util.hash_array(mixed ^ pd.util.hash_array(column))
    return np.bincount((mixed % bits).astype(int), np.where(mixed >> 63, 1, -1), bits)


def _sketch(people: pd.DataFrame) -> str:
    bits = 2 ** int(np.log2(np.clip(len(people) / _PEOPLE_TO_A_BIT, _FEWEST_BITS, _MOST_BITS)))
    return np.packbits(_sums(people, bits) + np.resize([0.5, -0.5], bits) > 0).tobytes().hex()


def _year(times: pd.Series) -> np.ndarray:
    return times.to_numpy("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970


class Development(Options):
    """The patients of one fit. With the study's split, it says who in the same database may have been among them."""

    sketch: str
    last_year: int | None = None  # of entry to the cohort; None for an encoder, whose people need not be in one
    sites: list[int] | None = None  # under a split by site
    recalibration: bool = False

    @classmethod
    def of(cls, samples: pd.DataFrame, sites: list[int] | None = None, recalibration: bool = False) -> "Development":
        """From the samples that a model learnt from."""
        first = samples.drop_duplicates("person_id")
        last_year = int(_year(first["index_time"]).max())
        return cls(sketch=_sketch(first[_ENTRY]), last_year=last_year, sites=sites, recalibration=recalibration)

    @classmethod
    def of_encoder(cls, samples: pd.DataFrame) -> "Development":
        """From the people that an encoder was pre-trained on."""
        return cls(sketch=_sketch(samples.drop_duplicates("person_id")[PERSON]))

    def _resembles(self, people: pd.DataFrame) -> bool:
        signs = np.unpackbits(np.frombuffer(bytes.fromhex(self.sketch), np.uint8)) * 2.0 - 1
        sums = _sums(people, len(signs))
        return bool(sums @ signs > _STANDARD_ERRORS * np.sqrt(sums @ sums))

    def seen_by_model(self, design: Design, labels: pd.DataFrame) -> np.ndarray:
        """The ids among these samples that the model may have learnt from. In another database there are none."""
        people = labels.drop_duplicates("person_id")
        drawn = (
            splits.drawn_for_recalibration(design, people)
            if self.recalibration
            else splits.drawn_for_development(design, people, self.sites)
        )
        people = people[drawn & (_year(people["index_time"]) <= (self.last_year or 0))]
        return people["person_id"].to_numpy()[: None if self._resembles(people[_ENTRY]) else 0]

    def seen_by_encoder(self, design: Design, *groups: pd.DataFrame) -> np.ndarray:
        """As `seen_by_model`. Any of the groups of people may be the one that shows this to be the same database."""
        drawn = [people[splits.drawn_for_training(design, people, None)][PERSON].drop_duplicates() for people in groups]
        return pd.concat(drawn)["person_id"].unique()[: None if any(map(self._resembles, drawn)) else 0]
