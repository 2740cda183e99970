"""Pre-train a stock BERT on the output of `omop-prognosis tokenize STUDY`.

python examples/pretrain.py TOKENS ENCODER
"""

import sys
from pathlib import Path

from transformers import (
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    Trainer,
    set_seed,
)

from omop_prognosis import Tokenized
from omop_prognosis.training import OneDeviceArguments

tokens, out = Tokenized(Path(sys.argv[1])), sys.argv[2]
tokenizer = AutoTokenizer.from_pretrained(tokens.tokenizer_folder)
records = tokens.dataset("pretraining").select_columns(["input_ids"])  # training patients only

set_seed(0)
config = BertConfig(
    vocab_size=len(tokenizer),
    num_hidden_layers=2,
    num_attention_heads=2,
    hidden_size=32,
    intermediate_size=128,
    attention_probs_dropout_prob=0.0,
)
model = BertForMaskedLM(config)
model.accepts_loss_kwargs = False  # or gradient accumulation would multiply the loss
arguments = OneDeviceArguments(
    out,
    num_train_epochs=1,
    per_device_train_batch_size=16,
    learning_rate=2e-3,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer), records)
trainer.train()
if trainer.is_world_process_zero():
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
