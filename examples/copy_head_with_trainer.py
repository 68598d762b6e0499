"""Fine-tunes a pretrained model with a copy head to write headlines, and scores it.

python examples/copy_head_with_trainer.py TRAIN.jsonl TEST.jsonl OUT [--model NAME] [--bf16] [--no-copy-head]

Each line of the two files has a "title" and a "content". `Trainer` needs the accelerate package.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

import fastdims
from fastdims.memory import tune_memory
from fastdims.training.metrics import rouge

ARTICLE_TOKENS, TITLE_TOKENS = 96, 32  # a headline comes from the first sentences

parser = argparse.ArgumentParser()
for name in ("train", "test", "out"):
    parser.add_argument(name, type=Path)
parser.add_argument("--model", default="facebook/bart-base")
parser.add_argument("--epochs", type=float, default=1)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--bf16", action="store_true", help="faster on processors that have bfloat16")
parser.add_argument("--no-copy-head", action="store_true", help="train the model as it is, to compare")
options = parser.parse_args()
tune_memory()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(options.model)
if not options.no_copy_head:
    model = fastdims.with_copy_head(model)
model.generation_config.update(num_beams=4, min_length=0, max_length=TITLE_TOKENS)


def read(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def tokenize(row):
    article = tokenizer(row["content"], truncation=True, max_length=ARTICLE_TOKENS)
    title = tokenizer(text_target=row["title"], truncation=True, max_length=TITLE_TOKENS)
    return {**article, "labels": title.input_ids}


trainer = transformers.Seq2SeqTrainer(
    model,
    transformers.Seq2SeqTrainingArguments(
        options.out,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        warmup_steps=0.1,
        per_device_train_batch_size=16,
        bf16=options.bf16,
        use_cpu=not torch.accelerator.is_available(),
        predict_with_generate=True,
        logging_steps=10,
        save_strategy="no",
    ),
    data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=[tokenize(row) for row in read(options.train)],
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model()

test = read(options.test)
tokens = trainer.predict([tokenize(row) for row in test]).predictions
tokens[tokens == -100] = tokenizer.pad_token_id
headlines = tokenizer.batch_decode(tokens, skip_special_tokens=True)
(options.out / "headlines.json").write_text(json.dumps(headlines, indent=1))
f1_scores = rouge([row["title"] for row in test], headlines)[..., -1].mean(0)
print("ROUGE-1 {:.1f}, ROUGE-2 {:.1f}, ROUGE-L {:.1f}".format(*100 * f1_scores))
