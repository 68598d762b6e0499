"""Run as a program, so that it starts cold: threads summarise beside one that does work of its own.

Prints their results, those of the same jobs done one by one, and what the bystander saw.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from fastdims import Summarizer

bart, siglip, open_clip, dims, video, *articles = sys.argv[1:]


def concept_summarizer():
    from fastdims.concepts import ConceptModel, ConceptSummarizer
    from fastdims.writers.pretrained import TextSummarizer

    model = ConceptModel.untrained(["the red boat", "a green door", "salt"], siglip)
    summarizer = ConceptSummarizer(model, TextSummarizer(bart))
    return lambda article, video: summarizer(video, article, segments=[(0, 4), (4, 9)], covers=1)


MAKERS = [
    lambda: Summarizer.untrained(bart, siglip),
    lambda: Summarizer.untrained(bart, open_clip, beams=3),
    lambda: Summarizer.from_pretrained(dims),
    concept_summarizer,
]


def summarize(summarizer, article):
    return summarizer(article, video).to_dict()


def stand_by(stop):
    own, seen = torch.Generator().manual_seed(0), set()
    while not stop.wait(0.001):
        drawn = torch.rand(1)
        seen.add((str(drawn.dtype), drawn.equal(torch.rand(1, generator=own))))
    return sorted(seen)


sys.setswitchinterval(1e-4)
torch.manual_seed(0)
stop = threading.Event()
with ThreadPoolExecutor(16) as pool:
    bystander = pool.submit(stand_by, stop)
    try:
        separate = list(pool.map(lambda make: summarize(make(), articles[0]), MAKERS * 2))
        jobs = [(shared, article) for shared in [make() for make in MAKERS] for article in articles]
        cold, warm = (list(pool.map(lambda job: summarize(*job), jobs)) for _ in range(2))
    finally:
        stop.set()
serial = [summarize(*job) for job in jobs]
print(
    json.dumps(
        {"separate": separate, "cold": cold, "warm": warm, "serial": serial, "seen": bystander.result()}
    )
)
