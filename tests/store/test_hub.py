"""Pushing and fetching through the real client, which reads its endpoint once and so gets its own process."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from fastdims import DIMS, InputError
from tests.corpora import text_model, text_rows, write_rows
from tests.store.mock_hub import TOKEN, mock_hub

PROGRAM = """
import json, sys
from huggingface_hub import constants, upload_file
from transformers import AutoConfig
from fastdims import DIMS, InputError, Summarizer
from fastdims.backbones.loading import load_part
from fastdims.training.evaluation import evaluate
from fastdims.training.loop import train

url, folder, data, out = sys.argv[1:]
assert constants.ENDPOINT == url
model = DIMS.from_pretrained(folder)
model.decoder.score.data.fill_(1)
first = model.push_to_hub("news").oid
model.decoder.score.data.fill_(2)
model.push_to_hub("someone/news", revision="next")
upload_file(path_or_fileobj=b"My own card", path_in_repo="README.md", repo_id="someone/news")
model.decoder.score.data.fill_(3)
model.push_to_hub("someone/news")
model.push_to_hub("team/open", private=False)

def score(name, **options):
    return DIMS.from_pretrained(name, **options).decoder.score[0].item()

train(data, data, out, {"epochs": 1, "learning_rate": 1e-12}, init="someone/news@next")
seen = {
    "first": first,
    "scores": [score("someone/news", revision=first), score("someone/news@next"), score("someone/news")],
    "tuned": score(out),
    "rows": evaluate("someone/news", data, revision="next", with_baselines=False)["rows"],
    "summarizer": Summarizer.from_pretrained("someone/news", revision="next")("w1 w2 w3").summary,
}
try:
    score("someone/news@never")
except InputError as error:
    seen["error"] = str(error)
try:
    Summarizer.from_pretrained("someone/news", revision="never")
except InputError as error:
    seen["summarizer's error"] = str(error)

versions = []
for layers in (1, 2):
    config = json.dumps({"model_type": "t5", "num_layers": layers}).encode()
    versions.append(upload_file(path_or_fileobj=config, path_in_repo="config.json", repo_id="team/open").oid)
seen["layers"] = [load_part(AutoConfig, f"team/open@{version}").num_layers for version in versions]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("hub")
    data = write_rows(folder / "rows.jsonl", text_rows(9))
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"))
    }
    with mock_hub() as hub:
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "home"), "HF_TOKEN": TOKEN}
        own |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", PROGRAM, hub.url, text_model(), data, folder / "tuned"]
        done = subprocess.run(command, env=inherited | own, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return hub.repositories, json.loads(done.stdout)


def test_each_revision_gives_its_own_weights_on_every_route(pushed):
    _, seen = pushed
    assert seen["scores"] == [1, 2, 3]
    assert (seen["tuned"], seen["rows"], seen["layers"]) == (pytest.approx(2), 9, [1, 2])
    assert seen["summarizer"].startswith("w") and "RevisionNotFound" in seen["summarizer's error"]
    assert "someone/news@never" in seen["error"] and "RevisionNotFound" in seen["error"]


def test_a_push_is_private_and_has_the_model_and_a_card_but_no_checkpoints(pushed):
    repositories, seen = pushed
    assert (repositories["someone/news"].private, repositories["team/open"].private) == (True, False)
    files = repositories["someone/news"].commits[seen["first"]]
    assert set(files) == {"README.md", "config.json", "model.safetensors", "vocabulary.json"}
    card = ModelCard(files["README.md"].decode())
    assert (card.data.library_name, card.data.pipeline_tag) == ("fastdims", "summarization")
    assert 'from_pretrained("someone/news")' in card.text


def test_a_card_of_ones_own_stays(pushed):
    repository = pushed[0]["someone/news"]
    assert repository.commits[repository.branches["main"]]["README.md"] == b"My own card"


def test_a_folder_has_no_revisions():
    with pytest.raises(InputError, match="only a model on the Hub"):
        DIMS.from_pretrained(text_model(), revision="v1")
