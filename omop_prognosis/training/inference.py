"""A fitted sequence model. It batches by length itself, because `Trainer.predict` would return such rows shuffled."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from omop_prognosis.contract.models import Explanation, Fitted
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.training.batches import TOKENS_AT_ONCE, Batch, table_batches
from omop_prognosis.training.devices import device_type, gpu_settings, load_network
from omop_prognosis.training.heads import Head
from omop_prognosis.training.tokenizer import EventTokenizer

RECORD = "training.json"
_SAMPLES_SORTED_TOGETHER = 8192


def read_record(folder: Path) -> dict[str, Any]:
    """How the network in a `folder` was trained."""
    return json.loads((folder / RECORD).read_text(encoding="utf-8"))


def _tables(tokenizer: EventTokenizer, timelines: Timelines) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    for batch in tokenizer.record_batches(timelines):
        held.append(batch)
        if sum(map(len, held)) >= _SAMPLES_SORTED_TOGETHER:
            yield pa.Table.from_batches(held)
            held = []
    if held:
        yield pa.Table.from_batches(held)


def batches_by_length(
    tokenizer: EventTokenizer, timelines: Timelines, device: str, most: int | None = None
) -> Iterator[tuple[np.ndarray, Batch]]:
    """`table_batches` of some `timelines`, a few thousand samples at a time."""
    done = 0
    for table in _tables(tokenizer, timelines):
        yield from ((done + rows, batch) for rows, batch in table_batches(table, device, most))
        done += len(table)


class FittedSequenceModel(Fitted):
    """It scores in 32 bits on every device. In bf16 a risk would move with the device and the rest of its batch."""

    def __init__(self, folder: Path, tokenizer: EventTokenizer, classifier: Any, heads: Sequence[Head]) -> None:
        record = read_record(folder)
        self.history, self.notes = record["history"], record["notes"]
        self.tokenizer, self.heads, self.inputs = tokenizer, heads, frozenset(tokenizer.code_ids)
        self.device = device_type()
        self.networks = {
            head.subfolder: load_network(classifier, folder / head.subfolder).to(self.device).eval()
            for head in heads
            if head.subfolder in record["trained"]
        }

    @torch.inference_mode()
    @gpu_settings()
    def predict(self, timelines: Timelines) -> np.ndarray:
        risks = [np.full((len(timelines), len(head.horizons)), np.nan) for head in self.heads]
        for rows, batch in batches_by_length(self.tokenizer, timelines, self.device):
            for head, found in zip(self.heads, risks, strict=True):
                if head.subfolder in self.networks:
                    found[rows] = head.log_risks(self.networks[head.subfolder](**batch).logits.cpu()).double().exp()
        return np.hstack(risks)

    @torch.inference_mode()
    @gpu_settings()
    def explain(self, timelines: Timelines) -> Explanation:
        """The last layer's attention to each code, averaged over heads and over the positions that attend."""
        network, parts = self.networks[""], []
        network.set_attn_implementation("eager")
        # Small batches on a GPU too, because attention maps are large.
        for rows, batch in batches_by_length(self.tokenizer, timelines, self.device, TOKENS_AT_ONCE):
            attention = network(**batch, output_attentions=True).attentions[-1].mean(dim=1)
            present = batch["attention_mask"][..., None]
            attention = ((attention * present).sum(dim=1) / present.sum(dim=1)).cpu().numpy()
            codes = self.tokenizer.codes_at(batch["input_ids"].cpu().numpy())
            row, position = np.nonzero(codes)
            parts.append(
                pd.DataFrame({"sample": rows[row], "feature": codes[row, position], "weight": attention[row, position]})
            )
        network.set_attn_implementation("sdpa")
        table = pd.concat(parts).groupby(["sample", "feature"], as_index=False).sum()
        return Explanation(
            "attention", table.assign(feature=np.array(self.tokenizer.tokens)[table["feature"]], value=np.nan)
        )
