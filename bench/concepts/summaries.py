"""Phase II on YouCook2: the paper's Table 5, with a control of random concepts."""

import hashlib
from pathlib import Path

import torch

from bench.concepts.accuracy import features, rows_of, untuned
from bench.concepts.common import cached, parser, shown_videos
from fastdims.cli.concepts import rouge_table
from fastdims.concepts import ConceptConfig, fine_tune
from fastdims.concepts.evaluation import condition_prompts, rouge_report
from fastdims.concepts.features import distinct_sentences
from fastdims.concepts.model import SegmentEmbeddings
from fastdims.concepts.training import fit_model
from fastdims.settings import DEFAULT_SUMMARIZER, Decoding
from fastdims.writers.pretrained import TextSummarizer

HELD_OUT = 100
CHUNK = 50


def concept_model(options):
    """What `train` gives, but from the cached features; its training videos; and the videos to score."""
    config = ConceptConfig()
    pairs, scored_pairs = features(options, config)
    videos, scored = shown_videos(options, "training"), shown_videos(options, "validation")
    sentences, _ = distinct_sentences(videos)
    if options.held_out:
        held = torch.arange(len(pairs.target)) < sum(len(video.shown_steps) for video in videos[:HELD_OUT])
        sentences = [sentences[index] for index in pairs.target[~held].unique().tolist()]
        pairs, scored_pairs = rows_of(pairs, ~held), rows_of(pairs, held)
        videos, scored = videos[HELD_OUT:], videos[:HELD_OUT]
    encoder = untuned(config.encoder)
    model = fit_model(videos, sentences, pairs, config, encoder)
    learned = model.matcher.embed_segments(scored_pairs.segments, encoder.device)
    model.remember(scored, SegmentEmbeddings.of(scored_pairs.segments, learned))
    return model, videos, [video for video in scored if video.transcript]


def summaries(options, summarizer, texts, prompts):
    def of_chunk(texts, prompts):
        chunk = [*texts, *filter(None, prompts)]
        key = hashlib.sha256(repr((Path(summarizer.name).name, summarizer.decoding, chunk)).encode())
        return cached(options, f"summaries {key.hexdigest()[:16]}", lambda: summarizer(texts, prompts))

    chunks = [slice(start, start + CHUNK) for start in range(0, len(texts), CHUNK)]
    return [summary for rows in chunks for summary in of_chunk(texts[rows], prompts[rows])]


def main(options):
    model, training, scored = concept_model(options)
    name = options.summarizer
    if options.fine_tune:
        folder = options.cache / f"{Path(name).name}-{options.fine_tune}-{options.top}-{len(training)}"
        if not folder.exists():
            fine_tune(name, model, training, folder, epochs=options.fine_tune, top=options.top)
        name = str(folder)
    summarizer = TextSummarizer(name, decoding=Decoding(beams=options.beams))
    scored = scored[: options.videos]
    texts, prompts = [video.spoken() for video in scored], condition_prompts(model, scored, options.top)
    written = {condition: summaries(options, summarizer, texts, own) for condition, own in prompts.items()}
    written["predicted, with no summariser"] = prompts["predicted"]
    report = rouge_report([video.reference for video in scored], written)
    print(rouge_table({condition: report[condition] for condition in written}))
    too_long = sum(summarizer.reader.count(text) > summarizer.limit for text in texts)
    print(f"{report['videos']} videos, {too_long} longer than the encoder; {len(model.concepts)} concepts")
    print({key: value for key, value in report.items() if key.startswith("gain")})


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--summarizer", default=DEFAULT_SUMMARIZER)
    arguments.add_argument("--fine-tune", type=int, default=0, metavar="EPOCHS")
    arguments.add_argument("--beams", type=int)
    arguments.add_argument("--top", type=int)
    arguments.add_argument("--videos", type=int, default=100)
    main(arguments.parse_args())
