"""`tokenize`: a fitted tokenizer, and sequences on disk for users' own `Trainer` scripts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from omop_prognosis.cdm import audit
from omop_prognosis.clock import NEVER
from omop_prognosis.errors import UserError
from omop_prognosis.extending.registry import Registry
from omop_prognosis.folder import atomically
from omop_prognosis.labelling import splits
from omop_prognosis.steps.prepare import (
    LABEL_COLUMNS,
    Prepared,
    SiteFile,
    Source,
    everyone,
    fingerprint,
    with_timestamps,
    workspace,
    write_row_counts,
)
from omop_prognosis.study import StudyLike, load_study
from omop_prognosis.timeline.store import gather
from omop_prognosis.timeline.timelines import Timelines

if TYPE_CHECKING:
    from datasets import Dataset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokenized:
    """The output folder of `tokenize`."""

    path: Path

    @property
    def tokenizer_folder(self) -> Path:
        return Path(self.path, "tokenizer")

    def dataset(self, name: str = "samples") -> "Dataset":
        """`samples` or, with a study, `pretraining`; mapped from disk."""
        from datasets import Dataset

        return Dataset.from_file(str(Path(self.path, "patients", f"{name}.arrow")))


def tokenize(
    study: StudyLike | None,
    cdm: Source,
    out: Source,
    site: SiteFile = None,
    tokenizer: str | Mapping[str, Any] = "proq",
) -> Tokenized:
    """With a study, the tokenizer is fitted to training patients alone. Without one, every whole record is written."""
    loaded = None if study is None else load_study(study)
    settings: dict[str, Any] = {"use": tokenizer} if isinstance(tokenizer, str) else dict(tokenizer)
    registry = loaded.registry if loaded else Registry()
    if loaded is None and "max_length" in registry.load("tokenizer", settings["use"]).model_fields:
        settings.setdefault("max_length", 0)
    plugin = registry.build("tokenizer", settings)
    with workspace("tokenize", loaded, cdm, out, site) as (view, folder):
        if loaded is None:
            people = everyone(view, NEVER - 1)
            if people.empty:
                raise UserError("The CDM has no usable person. `omop-prognosis check` says why rows were dropped.")
            store = gather(view, [people], folder.scratch, audit.chores(view))
            corpus = Timelines.of(store, people, None).at_last_record()
            wanted = {"samples": (corpus, corpus.samples[["person_id"]])}
        else:
            prepared = Prepared.of(loaded, view)
            prepared.gather(folder.scratch, pretraining=True)
            corpus = prepared.pretraining(splits.final_fold(loaded.design, prepared.labels))
            wanted = {
                "samples": (prepared.timelines, with_timestamps(prepared.labels[LABEL_COLUMNS])),
                "pretraining": (corpus, pd.DataFrame(corpus.samples["person_id"])),
            }
        # Tokenizing again costs less than proving that the data are the same, so only the settings are compared.
        folder.claim(fingerprint(loaded.to_toml() if loaded else "", str(settings)), again=True)
        fitted = plugin.fit(corpus)
        fitted.save_pretrained(folder.path / "tokenizer")
        for name, (timelines, beside) in wanted.items():
            with atomically(folder.patients / f"{name}.arrow", private=True) as partial:
                tokens, unknown = fitted.write(timelines, partial, beside)
            log.info(f"{name}: {len(timelines):,} sequences, {tokens:,} tokens, of which {unknown:,} are [UNK].")
        if loaded:
            prepared.write(folder)
        write_row_counts(view, folder)
    return Tokenized(Path(out))
