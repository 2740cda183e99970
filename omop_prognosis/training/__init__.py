"""The public glue between timelines and Hugging Face, for tokenizer and model plugins and for users' scripts."""

from typing import TYPE_CHECKING

from omop_prognosis.lazy import exports

if TYPE_CHECKING:
    from omop_prognosis.training.batches import IGNORED as IGNORED
    from omop_prognosis.training.batches import MaskingCollator as MaskingCollator
    from omop_prognosis.training.batches import PaddingCollator as PaddingCollator
    from omop_prognosis.training.encoder import Dropout as Dropout
    from omop_prognosis.training.encoder import encode as encode
    from omop_prognosis.training.lean import OneDeviceArguments as OneDeviceArguments
    from omop_prognosis.training.metrics import PAPER_METRICS as PAPER_METRICS
    from omop_prognosis.training.metrics import compute_metrics as compute_metrics
    from omop_prognosis.training.metrics import load_metric as load_metric
    from omop_prognosis.training.model import Lesson as Lesson
    from omop_prognosis.training.model import SequenceModel as SequenceModel
    from omop_prognosis.training.model import Size as Size
    from omop_prognosis.training.modules import GivenEmbeddings as GivenEmbeddings
    from omop_prognosis.training.modules import encode_given as encode_given
    from omop_prognosis.training.modules import masked_token_loss as masked_token_loss
    from omop_prognosis.training.tokenizer import SPECIAL_TOKENS as SPECIAL_TOKENS
    from omop_prognosis.training.tokenizer import Encoded as Encoded
    from omop_prognosis.training.tokenizer import EventTokenizer as EventTokenizer
    from omop_prognosis.training.tokenizer import MaxLength as MaxLength

__getattr__, __all__ = exports(__file__)
