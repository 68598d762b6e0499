"""A changed DIMS, trained and scored as the commands would: a second layer reads the article's words.

python examples/changed_architecture.py TRAIN.jsonl TEST.jsonl OUT [EPOCHS]
"""

import sys

from torch import nn

from fastdims import DIMS
from fastdims.nn import BiLSTM
from fastdims.training.evaluation import evaluate
from fastdims.training.loop import train


class DeeperDIMS(DIMS):
    def __init__(self, config):
        super().__init__(config)
        width = 2 * config.hidden_size
        self.second_layer = BiLSTM(width, config.hidden_size)
        self.norm = nn.LayerNorm(width)

    def encode(self, batch):
        encoding = super().encode(batch)
        reread, _ = self.second_layer(encoding.words, batch.source_length)
        return encoding._replace(words=self.norm(encoding.words + reread))


train_file, test_file, out, *rest = sys.argv[1:]

train(train_file, None, out, {"epochs": rest[0]} if rest else {}, model_class=DeeperDIMS)
scores = evaluate(out, test_file, model_class=DeeperDIMS)["systems"]["DIMS"]
print(f"ROUGE-L {scores['word_rougeL']['mean']:.1f}")

model = DeeperDIMS.from_pretrained(out)
print(f"{type(model).__name__} has {sum(weight.numel() for weight in model.parameters()):,} weights")
