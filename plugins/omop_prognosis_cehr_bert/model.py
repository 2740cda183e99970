"""CEHR-BERT as a model plugin."""

from typing import Any, ClassVar

from omop_prognosis.training import EventTokenizer, MaskedTokens, Network, PretrainingObjective, SequenceModel, Size
from omop_prognosis_cehr_bert.networks import CehrBertConfig, CehrBertForPreTraining, CehrBertForSequenceClassification


def _config(tokenizer: EventTokenizer, **shared: Any) -> CehrBertConfig:
    return CehrBertConfig(intermediate_size=4 * shared["hidden_size"], attention_probs_dropout_prob=0.0, **shared)


class CehrBert(SequenceModel):
    """CEHR-BERT (Pang et al., 2021): conditions, procedures and drugs in order, with time and age, and no labs."""

    sizes: ClassVar = {
        "paper": Size(layers=5, heads=8, hidden=128, pretrain_epochs=2, epochs=10, learning_rate=2e-4, patience=2),
        "laptop": Size(layers=2, heads=2, hidden=48, pretrain_epochs=1, epochs=4, learning_rate=1e-3, patience=2),
    }
    size_on_a_gpu: ClassVar = "paper"
    default_tokenizer: ClassVar = "cehr"

    def network(self) -> Network:
        return Network(_config, CehrBertForSequenceClassification)

    def objective(self) -> PretrainingObjective:
        return MaskedTokens(CehrBertForPreTraining)
