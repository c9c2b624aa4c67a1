"""An ordinary Hugging Face script, which trains a language model on the text of Python's licence.

It knows nothing of Reprise. With `--model distilbert/distilgpt2` it fine-tunes that model, and without it trains a
tiny one from scratch.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, Trainer, TrainingArguments

CONTEXT = 32

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--steps", type=int, default=40)
arguments = parser.parse_args()

text = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text()
if arguments.model:
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
else:
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = AutoModelForCausalLM.from_config(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    tokens = list(text.encode())
blocks = [{"input_ids": block, "labels": block} for block in torch.tensor(tokens).split(CONTEXT)[:-1]]

settings = TrainingArguments(
    "out",
    max_steps=arguments.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=5e-5 if arguments.model else 3e-3,
    eval_strategy="steps",
    eval_steps=0.5,
    logging_steps=0.25,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(model, settings, train_dataset=blocks[6:], eval_dataset=blocks[:6])
result = trainer.train()
trainer.save_model()
trainer.save_metrics("train", result.metrics)
