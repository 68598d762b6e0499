"""DIMS in a training loop of your own. The folder that it saves works with every command.

python examples/own_loop.py TRAIN.jsonl VALID.jsonl OUT [EPOCHS]
"""

import sys

import torch
from torch.utils.data import DataLoader

from fastdims import DIMS
from fastdims.training.dataset import ManifestDataset, collate

train_file, valid_file, out, *rest = sys.argv[1:]
epochs = int(rest[0]) if rest else 10
device = "cuda" if torch.cuda.is_available() else "cpu"

train = ManifestDataset(train_file)
model = DIMS.from_dataset(train).to(device)
valid = ManifestDataset(valid_file, model)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1)

for epoch in range(1, epochs + 1):
    model.train()
    for batch in DataLoader(train, batch_size=48, shuffle=True, collate_fn=collate):
        loss = model(batch.to(device)).total / len(batch.source)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 2.0)
        optimizer.step()

    model.eval()
    with torch.no_grad():
        total = sum(model(batch.to(device)).total for batch in DataLoader(valid, 48, collate_fn=collate))
    print(f"Epoch {epoch}: validation loss {total / len(valid):.2f}")

model.save_pretrained(out)
