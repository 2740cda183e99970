"""The base of every tokenizer: fitted state in JSON, and a function of a batch of timelines."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import AfterValidator
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizer

from omop_prognosis.contract.codes import Code
from omop_prognosis.contract.timeline import Timeline
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.options import require_format
from omop_prognosis.timeline.derived import DerivedCodes

if TYPE_CHECKING:
    from datasets import Dataset

FORMAT = 3
SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}


def _room_for_one_event(length: int) -> int:
    if length and length < 16:
        raise ValueError("expected 16 or more, or 0 for no limit")
    return length


MaxLength = Annotated[int, AfterValidator(_room_for_one_event)]
"""The type of an option for the most tokens in a sequence: 16 or more, or 0 for no limit."""


@dataclass(frozen=True)
class Encoded:
    """The sequences of a batch, laid end to end.

    Attributes:
        offsets: Where each sample starts, and where the last ends.
        columns: `input_ids` and any others, with a number or a row of numbers for each token.
    """

    offsets: np.ndarray
    columns: Mapping[str, np.ndarray]


class EventTokenizer(PreTrainedTokenizer):
    """The base of a fitted tokenizer. A subclass needs `encode_timeline`.

    Args:
        state_file: The file that `from_pretrained` finds.
        state: The fitted state, as JSON. Its key "tokens" lists the vocabulary after the five special tokens. Codes
            come last, under their own names.
        **kwargs: For `PreTrainedTokenizer`.

    Attributes:
        tokens: The vocabulary, by id.
        ids: Each token's id.
        code_ids: The ids of those that are codes.
        first_code_id: The least of those.
    """

    vocab_files_names = {"state_file": "event_tokenizer.json"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, state_file: str | None = None, state: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self.state = state or json.loads(Path(state_file or "").read_text(encoding="utf-8"))
        require_format(self.state.setdefault("format", FORMAT), FORMAT, state_file)
        self.tokens = [*SPECIAL_TOKENS.values(), *self.state["tokens"]]
        self.ids = {token: number for number, token in enumerate(self.tokens)}
        self.code_ids = {token: number for token, number in self.ids.items() if Code.from_name(token)}
        self.first_code_id = min(self.code_ids.values(), default=len(self.tokens))
        super().__init__(**SPECIAL_TOKENS | kwargs)

    def encode_timeline(self, timeline: Timeline) -> Encoded:
        """The sequence of each sample in a `timeline`. It must not depend on the rest of the batch."""
        raise NotImplementedError

    def codes_at(self, input_ids: np.ndarray) -> np.ndarray:
        """For each position of `input_ids`, the id of the code that it speaks of, or 0."""
        return np.where(input_ids >= self.first_code_id, input_ids, 0)

    def ids_of(self, tokens: Iterable[str]) -> np.ndarray:
        """The ids of these `tokens`."""
        return np.array([self.ids[token] for token in tokens], np.int32)

    def _record_batch(self, timeline: Timeline) -> pa.RecordBatch:
        encoded = self.encode_timeline(timeline)
        offsets = encoded.offsets.astype(np.int32)
        columns = {
            name: pa.ListArray.from_arrays(offsets * int(np.prod(column.shape[1:])), column.ravel())
            for name, column in encoded.columns.items()
        }
        return pa.record_batch(columns | {"length": np.diff(offsets)})

    def record_batches(
        self, timelines: Timelines, extra_columns: pd.DataFrame | None = None
    ) -> Iterator[pa.RecordBatch]:
        """A row for each sample of `timelines`, with the same row of `extra_columns`."""
        extra = pa.RecordBatch.from_pandas(
            pd.DataFrame() if extra_columns is None else extra_columns, preserve_index=False
        )
        done = 0
        for batch in timelines.map(self._record_batch, DerivedCodes.window_for(self.code_ids)):
            for name in extra.schema.names:
                batch = batch.append_column(name, extra[name].slice(done, batch.num_rows))
            done += batch.num_rows
            yield batch

    def write(self, timelines: Timelines, path: Path, extra_columns: pd.DataFrame | None = None) -> tuple[int, int]:
        """Write `record_batches` to an Arrow stream at `path`, and return the numbers of tokens and of unknown ones."""
        tokens = unknown = 0
        writer = None
        for batch in self.record_batches(timelines, extra_columns):
            writer = writer or pa.ipc.new_stream(path, batch.schema)
            writer.write_batch(batch)
            ids = batch["input_ids"].values.to_numpy()
            tokens, unknown = tokens + len(ids), unknown + int(np.count_nonzero(ids == self.ids["[UNK]"]))
        if writer:
            writer.close()
        return tokens, unknown

    def dataset(
        self, timelines: Timelines, path: Path | None = None, extra_columns: pd.DataFrame | None = None
    ) -> "Dataset":
        """`record_batches` as a `Dataset`, in memory or mapped from `path`. Neither copies patients into a cache."""
        from datasets import Dataset

        if path is None:
            return Dataset(pa.Table.from_batches(self.record_batches(timelines, extra_columns)))
        self.write(timelines, path, extra_columns)
        return Dataset.from_file(str(path))

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    def get_vocab(self) -> dict[str, int]:
        return dict(self.ids)

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return text.split()

    def _convert_token_to_id(self, token: str) -> int:
        return self.ids.get(token, self.ids["[UNK]"])

    def _convert_id_to_token(self, index: int) -> str:
        return self.tokens[index]

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        """A sequence brings its own [CLS] and [SEP]."""
        return token_ids_0 + (token_ids_1 or [])

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        """Also as a word-level `tokenizer.json`, which `AutoTokenizer` loads without this package."""
        stem = f"{filename_prefix}-" if filename_prefix else ""
        state, words = (
            Path(save_directory, stem + name) for name in (self.vocab_files_names["state_file"], "tokenizer.json")
        )
        state.write_text(json.dumps(self.state), encoding="utf-8")
        stock = Tokenizer(models.WordLevel(self.ids, unk_token="[UNK]"))
        stock.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        stock.save(str(words))
        return str(state), str(words)

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> tuple[str, ...]:
        files = super().save_pretrained(save_directory, **kwargs)
        path = Path(files[0])
        config = json.loads(path.read_text(encoding="utf-8")) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        for local in ("backend", "state_file", "is_local", "local_files_only"):
            config.pop(local, None)
        path.write_text(json.dumps(config, indent=1), encoding="utf-8")
        return files
