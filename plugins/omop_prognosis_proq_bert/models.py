"""ProQ-BERT as model plugins."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field
from transformers import BertConfig

from omop_prognosis import ResolvedStudy, Task, UserError, landmarks
from omop_prognosis.training import (
    EventTokenizer,
    MaskedTokens,
    Network,
    PretrainingObjective,
    SequenceModel,
    Size,
    TrainingStage,
)
from omop_prognosis_proq_bert.distillation import DistillationStage
from omop_prognosis_proq_bert.networks import (
    ProqBertConfig,
    ProqBertForForecasting,
    ProqBertForSequenceClassification,
)
from omop_prognosis_proq_bert.objective import Forecasting
from omop_prognosis_proq_bert.paper_networks import FirstPositionBert, MaskedPositionBert
from omop_prognosis_proq_bert.paper_objective import LabValues
from omop_prognosis_proq_bert.paper_stages import probe_then_fine_tune
from omop_prognosis_proq_bert.paper_tokens import ProqTokenizer
from omop_prognosis_proq_bert.series_tokens import ProqSeriesTokenizer

_PAPER = Size(layers=6, heads=6, hidden=768, pretrain_epochs=64, epochs=64, learning_rate=1e-4, patience=5)
_SAMPLES_FOR_THE_FULL_RATE = 8000
# A smaller fall in the validation loss is often chance, and the teacher guards against overfitting.
_CLEAR_GAIN, _EVENTS_TO_SHOW_IT = 0.02, 100


class ProqBertPaper(SequenceModel):
    """The paper's tokens and network, saved as stock `transformers` classes."""

    sizes: ClassVar = {
        "paper": _PAPER,
        "laptop": Size(2, 2, 64, pretrain_epochs=8, epochs=1, learning_rate=3e-3, patience=2),
    }
    size_on_a_gpu: ClassVar = "paper"
    default_tokenizer: ClassVar = "proq"

    per_horizon: bool = True
    """Whether to fit one binary model for each horizon, in place of one model of hazards."""
    pretraining: Literal["lab-values", "masked-tokens"] | None = None
    """What the encoder learns first. By default it is lab values at laptop size, and masked tokens at the paper's."""
    as_in_format_2: ClassVar = {"pretraining": "masked-tokens"}

    @property
    def _on_lab_values(self) -> bool:
        return self.pretraining == "lab-values" if self.pretraining else self.preset == "laptop"

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"pretraining": "lab-values" if self._on_lab_values else "masked-tokens"}

    def network(self) -> Network:
        return Network(self._config, FirstPositionBert)

    def objective(self) -> PretrainingObjective:
        return LabValues() if self._on_lab_values else MaskedTokens(MaskedPositionBert)

    def stages(self, task: Task) -> list[TrainingStage]:
        stages = super().stages(task)
        return probe_then_fine_tune(stages[0], self.shape.batch_size) if self._on_lab_values else stages

    def implied_options(self, study: ResolvedStudy) -> dict[str, Any]:
        """A borrowed encoder is fine-tuned as suits its pre-training."""
        if (bundle := self.borrowed_encoder(study.registry)) is None:
            return {}
        return super().implied_options(study) | self.options_in(BertConfig.get_config_dict(bundle.folders.public)[0])

    @classmethod
    def options_in(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"pretraining": "lab-values" if "pretraining_targets" in config else "masked-tokens"}

    def _config(self, tokenizer: EventTokenizer, **shared: Any) -> BertConfig:
        if not tokenizer.state.get("max_length"):
            raise UserError("proq-bert-paper has position embeddings, so its tokenizer needs a `max_length`.")
        if self._on_lab_values and not isinstance(tokenizer, ProqTokenizer):
            raise UserError('Pre-training on lab values needs the `proq` tokenizer. Set pretraining="masked-tokens".')
        return BertConfig(
            intermediate_size=4 * shared["hidden_size"],
            max_position_embeddings=tokenizer.state["max_length"],
            # On a CPU, dropout on attention costs more than the attention itself.
            attention_probs_dropout_prob=0.1 if self.preset == "paper" else 0.0,
            # Dropout would blur the positions by which a decile finds its lab.
            hidden_dropout_prob=0.0 if self._on_lab_values else 0.1,
            **shared,
        )


class ProqBert(SequenceModel):
    """One position for each code's series, one model of hazards for all horizons, and a tree model as its teacher."""

    sizes: ClassVar = {
        "paper": _PAPER,
        "gpu": Size(2, 4, 128, pretrain_epochs=2, epochs=4, learning_rate=2e-3, batch_size=64, patience=4),
        "laptop": Size(1, 4, 64, pretrain_epochs=2, epochs=4, learning_rate=3e-3, batch_size=64, patience=4),
    }
    size_on_a_gpu: ClassVar = "gpu"
    default_tokenizer: ClassVar = "proq-series"
    checkpoint_options: ClassVar = {"landmarks": 0, "teacher": ""}

    size: Literal["laptop", "gpu", "paper"] | None = None  # type: ignore[assignment]
    """A preset of the next eight options. By default it is "gpu" where there is one, and "laptop" elsewhere."""
    pretraining_samples: int = Field(60_000, ge=1)
    """About how many moments in the training patients' records to forecast from, at 1 to 20 a person."""
    landmarks: int = Field(50_000, ge=0)
    """Up to about how many further samples to train on first, from later in the training patients' time at risk."""
    teacher: str = "xgboost"
    """The model that it is distilled from, beside the outcomes, or "" for none."""

    @property
    def pretrains(self) -> bool:
        return True  # landmarks need whole records, even with a borrowed encoder

    def requires(self, others: Sequence[str]) -> Sequence[str]:
        return [self.teacher] if self.teacher else []

    def network(self) -> Network:
        return Network(self._config, ProqBertForSequenceClassification, weight_decay=0.01, linear_probe=True)

    def objective(self) -> PretrainingObjective:
        return Forecasting(ProqBertForForecasting, self.pretraining_samples)

    def _config(self, tokenizer: EventTokenizer, **shared: Any) -> ProqBertConfig:
        if not isinstance(tokenizer, ProqSeriesTokenizer):
            raise UserError("proq-bert needs the `proq-series` tokenizer.")
        return ProqBertConfig(
            channels=tokenizer.channels,
            hinges=True,
            reads_order=True,
            pooler_size=4 * shared["hidden_size"],
            series_dropout=0.03,
            shrinkage=0.05,
            first_code_id=tokenizer.first_code_id,
            intermediate_size=2 * shared["hidden_size"],
            attention_probs_dropout_prob=0.0,
            hidden_dropout_prob=0.0,
            **shared,
        )

    def scaled_down(self, share: float) -> Self:
        counts = {"landmarks": self.landmarks, "pretraining_samples": self.pretraining_samples}
        return self.model_copy(update={name: math.ceil(share * count) for name, count in counts.items()})

    def fine_tuning_sequences(self, task: Task) -> float:
        later = len(landmarks(task, self.landmarks)[0]) if self.landmarks else 0
        return super().fine_tuning_sequences(task) * (1.5 if self.teacher else 1) + later

    def fine_tuning_rate(self, samples: int) -> float:
        """The peak learning rate on this many training `samples`. A small cohort should move the encoder little."""
        return self.shape.learning_rate * min(1, (samples / _SAMPLES_FOR_THE_FULL_RATE) ** 0.5)

    def stages(self, task: Task) -> list[TrainingStage]:
        """Landmarks first, since they are not the cohort's own samples. The last stage may outgrow a blind teacher."""
        rate, (own,) = self.shape.learning_rate, super().stages(task)
        own = replace(own, learning_rate=self.fine_tuning_rate(len(own.timelines)), least_gain=0)
        stages = [own]
        if self.landmarks and len((extra := landmarks(task, self.landmarks))[0]):
            stages.insert(0, TrainingStage("landmarks", *extra, 1, rate, least_gain=0, ends_with_probe=True))
        if not self.teacher:
            return stages
        teacher = task.members[self.teacher][0]
        taught = [
            DistillationStage(**vars(stage), horizons=task.horizons, teacher_risks=teacher.risks(stage.timelines))
            for stage in stages
        ]
        events = task.labels.case(task.horizons[-1])[task.validation].sum()
        gain = _CLEAR_GAIN * max(1, _EVENTS_TO_SHOW_IT / max(events, 1))
        alone = replace(
            own,
            name="fine-tuning without the teacher",
            epochs=-(-own.epochs // 2),
            least_gain=gain,
            learning_rate=rate,
        )
        return [*taught, alone]
