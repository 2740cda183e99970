"""`embed`: a vector for each patient of any CDM, from a sequence model or an encoder."""

from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.contract.registry import Registry
from omop_prognosis.pipeline.outputs import announce_rows, with_timestamps, write_patients
from omop_prognosis.pipeline.scoring import (
    announce_people,
    cdm_for_scoring,
    eligible,
    end_of,
    everyone_living,
    read_timelines,
    require_replaceable,
    require_suffix,
)
from omop_prognosis.pipeline.workspace import PathLike
from omop_prognosis.sharing.coverage import coverage_of, require_needs_met
from omop_prognosis.sharing.hub import ModelLike, load_model
from omop_prognosis.sources.site import SiteFile
from omop_prognosis.training.embeddings import Embedder

COLUMNS = ["person_id", "cutoff_time", "embedding"]


def embed(
    model: ModelLike,
    cdm: PathLike,
    out: PathLike | None = None,
    site: SiteFile = None,
    as_of: date | str | None = None,
    registry: Registry | None = None,
) -> pd.DataFrame:
    """Give a vector for each sample of a model's cohort, from the records up to its cutoff. It needs no outcomes.

    A fine-tuned model's vector is what its output layer reads. An encoder's is its pooled output if its pre-training
    taught that, and else the mean of its last hidden state. One of the whole hospital embeds everyone's last record.

    Args:
        model: The folder, hub id or `Bundle` of a sequence model or of an encoder.
        cdm: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        out: A .parquet file to write, which only its owner can read.
        site: The hospital's site file.
        as_of: A date. Only what was known by its end is used, and each person still at risk has their latest cutoff.
        registry: The plugins, if they are not just the installed and registered ones.

    Returns:
        person_id, cutoff_time, and embedding as an array of 32-bit floats.

    Examples:
        >>> encoder = pretrain(study, hospital, "encoder", model="proq-bert")
        >>> embed(encoder, other_hospital).columns.tolist()
        ['person_id', 'cutoff_time', 'embedding']
    """
    now, path = end_of(as_of), None if out is None else Path(out)
    require_suffix(path, [".parquet"])
    require_replaceable(path, "embeddings", lambda names: names == COLUMNS)
    bundle = load_model(model, registry)
    embedder, vectors = Embedder(bundle), list[np.ndarray]()
    with cdm_for_scoring(bundle.study, cdm, site, path, now) as (view, scratch):
        samples, others = eligible(bundle.study, view, now) if bundle.study.has_outcome else everyone_living(view, now)
        if len(samples):
            timelines, samples = read_timelines(view, samples, scratch, now)
            if not bundle.study.has_outcome:
                samples = (timelines := timelines.at_last_record()).samples
            require_needs_met(bundle, timelines, frozenset(embedder.tokenizer.code_ids))
            if bundle.manifest.kind == "model":  # an encoder keeps no summary of its inputs to compare with
                coverage_of([bundle], timelines)
            vectors = list(embedder.embed(timelines))
        announce_rows(view)
    found = samples[COLUMNS[:2]].assign(embedding=pd.Series(vectors, samples.index, object))
    announce_people("embedded", found, others)
    if path:
        write_patients(found, path)
    return with_timestamps(found)
