"""CEHR-BERT as a model plugin."""

from typing import Any, ClassVar, Literal

from omop_prognosis.training import EventTokenizer, SequenceModel, Size
from omop_prognosis_cehr_bert.networks import CehrBertConfig, CehrBertForPreTraining, CehrBertForSequenceClassification


class CehrBert(SequenceModel):
    sizes: ClassVar = {
        "paper": Size(layers=5, heads=8, hidden=128, pretrain_epochs=2, epochs=10, learning_rate=2e-4, patience=2),
        "laptop": Size(layers=2, heads=2, hidden=48, pretrain_epochs=1, epochs=4, learning_rate=1e-3, patience=2),
    }
    default_tokenizer: ClassVar = "cehr"
    pretrainer: ClassVar = CehrBertForPreTraining
    classifier: ClassVar = CehrBertForSequenceClassification

    size: Literal["laptop", "paper"] = "paper"

    def config(self, tokenizer: EventTokenizer, **shared: Any) -> CehrBertConfig:
        return CehrBertConfig(intermediate_size=4 * shared["hidden_size"], attention_probs_dropout_prob=0.0, **shared)
