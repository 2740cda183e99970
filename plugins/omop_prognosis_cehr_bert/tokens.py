"""`VS events VE gap VS ...` over conditions, procedures and drugs, with each token's time, age and visit."""

from pathlib import Path

import numpy as np
from pydantic import Field

from omop_prognosis import DAY, NOT_A_VISIT, VISIT_KINDS, Domain, Layout, Segments, Timeline, Timelines, Tokenizer
from omop_prognosis.arrays import starts_of_runs
from omop_prognosis.training import Encoded, EventTokenizer, MaxLength

_GAPS = [*(f"W{weeks}" for weeks in range(4)), *(f"M{months}" for months in range(12)), "LT"]
_DOMAINS = [Domain.CONDITION, Domain.DRUG, Domain.PROCEDURE]
VISIT_TYPES = len(VISIT_KINDS) + 2  # padding comes first, and the mask last


class CehrTokenizer(EventTokenizer):
    """The fitted form of `Cehr`."""

    def encode_timeline(self, timeline: Timeline) -> Encoded:
        def measure(segments: Segments) -> tuple[np.ndarray, Layout]:
            follows = ~starts_of_runs(segments.visits.sample)
            return follows, segments.lay_out(0, 1 + follows, np.ones(len(segments.event), int), segments.ended)

        segments = Segments.from_timeline(timeline, np.isin(timeline.domains(), _DOMAINS))
        follows, layout = measure(segments)
        if self.state["max_length"]:
            segments = segments.newest(layout, self.state["max_length"], np.ones(len(follows), int))
            follows, layout = measure(segments)

        visits, ended = segments.visits, segments.ended
        ids = np.empty(layout.offsets[-1], np.int32)
        # The visit before may still be open, which leaves no gap.
        days = np.maximum(visits.start // DAY - np.roll(visits.end, 1) // DAY, 0)[follows]
        ids[layout.header[follows]] = self.ids_of(_GAPS)[
            np.select([days < 28, days < 360], [days // 7, 4 + days // 30], 16)
        ]
        ids[layout.header + follows] = self.ids["VS"]
        ids[layout.event] = timeline.lookup(self.code_ids, self.ids["[UNK]"])[segments.event]
        ids[layout.footer[ended]] = self.ids["VE"]

        segment = np.repeat(np.arange(len(follows)), np.diff(layout.header, append=len(ids)))
        time = visits.start[segment]
        time[layout.event] = timeline.events.time[segments.event]
        time[layout.footer[ended]] = visits.end[ended]
        sample = visits.sample[segment]
        kinds = np.where(visits.kind == NOT_A_VISIT, VISIT_KINDS.index("other"), visits.kind)
        return Encoded(
            layout.offsets,
            {
                "input_ids": ids,
                "token_type_ids": ((segment - segment[layout.offsets[:-1]][sample]) % 2).astype(np.int8),
                "visit_type_ids": (kinds[segment] + 1).astype(np.int8),
                "times": np.column_stack(
                    [time // (7 * DAY), timeline.age(sample, time), timeline.age()[sample]]
                ).astype(np.float32),
            },
        )


class Cehr(Tokenizer):
    """CEHR-BERT's sequence: each visit's conditions, procedures and drugs, with tokens for the gaps between."""

    max_length: MaxLength = 300
    """The most tokens in a sequence, or 0 for no limit. The newest are kept."""
    max_codes: int = Field(20_000, ge=1)
    """The most codes in the vocabulary."""

    def fit(self, timelines: Timelines) -> CehrTokenizer:
        codes = timelines.census.common(most=self.max_codes, domains=_DOMAINS)
        return CehrTokenizer(state={"tokens": ["VS", "VE", *_GAPS, *codes], "max_length": self.max_length})

    def load(self, folder: Path) -> CehrTokenizer:
        return CehrTokenizer.from_pretrained(folder)
