"""A fitted sequence model. It batches by length itself, because `Trainer.predict` would return such rows shuffled."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from omop_prognosis.extending.interfaces import Explanation, Fitted
from omop_prognosis.timeline.timelines import Timelines
from omop_prognosis.training.batches import Batch, padded
from omop_prognosis.training.heads import Head
from omop_prognosis.training.tokenizer import EventTokenizer

RECORD = "training.json"
_TOKENS_AT_ONCE = 4096
_SAMPLES_SORTED_TOGETHER = 8192


class FittedSequenceModel(Fitted):
    def __init__(self, folder: Path, tokenizer: EventTokenizer, classifier: Any, heads: Sequence[Head]) -> None:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        self.history, self.notes = record["history"], record["notes"]
        self.tokenizer, self.heads, self.inputs = tokenizer, heads, frozenset(tokenizer.code_ids)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.networks = {
            head.subfolder: classifier.from_pretrained(folder / head.subfolder, use_safetensors=True)
            .to(self.device)
            .eval()
            for head in heads
            if head.subfolder in record["trained"]
        }

    def _tables(self, timelines: Timelines) -> Iterator[pa.Table]:
        held: list[pa.RecordBatch] = []
        for batch in self.tokenizer.record_batches(timelines):
            held.append(batch)
            if sum(map(len, held)) >= _SAMPLES_SORTED_TOGETHER:
                yield pa.Table.from_batches(held).combine_chunks()
                held = []
        if held:
            yield pa.Table.from_batches(held).combine_chunks()

    def _batches(self, timelines: Timelines) -> Iterator[tuple[np.ndarray, Batch]]:
        """Samples of like length, with their positions in `timelines`."""
        done = 0
        for table in self._tables(timelines):
            lengths = table["length"].to_numpy()
            waiting = np.argsort(-lengths, kind="stable")
            while len(waiting):
                rows, waiting = np.split(waiting, [max(1, _TOKENS_AT_ONCE // lengths[waiting[0]])])
                present = np.arange(lengths[rows[0]]) < lengths[rows, None]
                part = table.drop_columns("length").take(rows)
                batch = {
                    name: padded(part[name].combine_chunks().flatten().to_numpy(), present)
                    for name in part.column_names
                }
                batch["attention_mask"] = torch.from_numpy(present).long()
                yield done + rows, {name: tensor.to(self.device) for name, tensor in batch.items()}
            done += len(lengths)

    @torch.inference_mode()
    def predict(self, timelines: Timelines) -> np.ndarray:
        risks = [np.full((len(timelines), len(head.horizons)), np.nan) for head in self.heads]
        for rows, batch in self._batches(timelines):
            for head, found in zip(self.heads, risks, strict=True):
                if head.subfolder in self.networks:
                    found[rows] = head.log_risks(self.networks[head.subfolder](**batch).logits).cpu().double().exp()
        return np.hstack(risks)

    @torch.inference_mode()
    def explain(self, timelines: Timelines) -> Explanation:
        """The last layer's attention to each code, averaged over heads and over the positions that attend."""
        network, parts = self.networks[""], []
        network.set_attn_implementation("eager")
        for rows, batch in self._batches(timelines):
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
