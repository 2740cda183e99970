"""ProQ-BERT as model plugins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from transformers import BertConfig

from omop_prognosis import Task, Timelines, UserError
from omop_prognosis.training import IGNORED, EventTokenizer, Lesson, PaddingCollator, SequenceModel, Size
from omop_prognosis_proq_bert.landmarks import landmarks
from omop_prognosis_proq_bert.networks import (
    ProqBertConfig,
    ProqBertForMaskedLM,
    ProqBertForSequenceClassification,
)
from omop_prognosis_proq_bert.paper_networks import FirstPositionBert, MaskedPositionBert
from omop_prognosis_proq_bert.series_tokens import CHANNELS

_PAPER = Size(layers=6, heads=6, hidden=768, pretrain_epochs=64, epochs=64, learning_rate=1e-4, patience=5)


class ProqBertPaper(SequenceModel):
    """Exactly the paper's model, saved as stock `transformers` classes."""

    sizes: ClassVar = {
        "paper": _PAPER,
        "laptop": Size(2, 2, 64, pretrain_epochs=3, epochs=6, learning_rate=1e-3, patience=2),
    }
    default_tokenizer: ClassVar = "proq"
    pretrainer: ClassVar = MaskedPositionBert
    classifier: ClassVar = FirstPositionBert

    size: Literal["laptop", "paper"] = "paper"
    per_horizon: bool = True

    def config(self, tokenizer: EventTokenizer, **shared: Any) -> BertConfig:
        if not tokenizer.state.get("max_length"):
            raise UserError("proq-bert-paper has position embeddings, so its tokenizer needs a `max_length`.")
        return BertConfig(
            intermediate_size=4 * shared["hidden_size"],
            max_position_embeddings=tokenizer.state["max_length"],
            # On a CPU, dropout on attention costs more than the attention itself.
            attention_probs_dropout_prob=0.1 if self.size == "paper" else 0.0,
            **shared,
        )


@dataclass
class ValueMaskingCollator(PaddingCollator):
    """Hides a lab's numbers and asks for its quantile token; of any other series, hides the code and asks for that."""

    mask_id: int
    first_code_id: int

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        batch = super().__call__(rows)
        ids, quantiles = batch["input_ids"], batch["quantile_ids"]
        chosen, is_lab = (torch.rand(ids.shape) < 0.15) & (ids >= self.first_code_id), quantiles > 0
        return batch | {
            "labels": torch.where(chosen, torch.where(is_lab, quantiles, ids), IGNORED),
            "input_ids": ids.masked_fill(chosen & ~is_lab, self.mask_id),
            "quantile_ids": quantiles.masked_fill(chosen & is_lab, self.mask_id),
            "values": batch["values"].masked_fill(chosen[..., None], 0),
        }


class ProqBert(SequenceModel):
    """One position for each code's series, one model of hazards for all horizons, and a tree model as its teacher."""

    sizes: ClassVar = {
        "paper": _PAPER,
        "laptop": Size(2, 4, 64, pretrain_epochs=2, epochs=3, learning_rate=3e-3, batch_size=64, patience=2),
    }
    default_tokenizer: ClassVar = "proq-series"
    pretrainer: ClassVar = ProqBertForMaskedLM
    classifier: ClassVar = ProqBertForSequenceClassification
    weight_decay: ClassVar = 0.01

    landmarks: int = Field(100_000, ge=0)  # further samples from the training patients' other dates
    teacher: str = "xgboost"  # a model whose risks it learns beside the outcomes; "" for none

    @property
    def pretrains(self) -> bool:
        return True  # landmarks need whole records, even with a borrowed encoder

    def requires(self, others: Sequence[str]) -> Sequence[str]:
        return [self.teacher] if self.teacher else []

    def config(self, tokenizer: EventTokenizer, **shared: Any) -> ProqBertConfig:
        return ProqBertConfig(
            channels=len(CHANNELS),
            first_code_id=tokenizer.first_code_id,
            intermediate_size=2 * shared["hidden_size"],
            attention_probs_dropout_prob=0.0,
            hidden_dropout_prob=0.0,
            **shared,
        )

    def corpus(self, task: Task) -> Timelines:
        """A look-back's worth of each record: up to the person's cutoff if they have one, else to their last record."""
        people = task.pretraining.samples.reset_index()[["index", "person_id", "cutoff_time"]]
        rows = people.merge(
            task.timelines.samples.astype({"cutoff_time": "Int64"}), "left", "person_id", suffixes=("_last", "")
        )
        cutoffs = rows["cutoff_time"].fillna(rows["cutoff_time_last"]).to_numpy("int64")
        return task.pretraining.earlier(rows["index"].to_numpy(), cutoffs).within(max(task.study.design.lookbacks))

    def masking_collator(self, tokenizer: EventTokenizer) -> Callable[..., Any]:
        return ValueMaskingCollator(tokenizer.ids["[MASK]"], tokenizer.first_code_id)

    def lessons(self, task: Task) -> list[Lesson]:
        """Landmarks first. They are not the cohort's own samples, so the last word goes to those."""
        lessons = super().lessons(task)
        if self.landmarks and len((extra := landmarks(task, self.landmarks))[0]):
            rate = lessons[0].learning_rate
            lessons = [Lesson("landmarks", *extra, 1, rate), replace(lessons[0], learning_rate=rate / 3)]
        if not self.teacher:
            return lessons
        return [replace(lesson, teacher=task.members[self.teacher][0].risks(lesson.timelines)) for lesson in lessons]
