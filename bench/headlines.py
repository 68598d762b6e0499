"""The headline writer on a corpus: its ROUGE beside the lead sentence's, or its speed beside `generate`.

python -m bench.headlines quality news.jsonl --rows 300 --level character --out headlines.jsonl
python -m bench.headlines speed news.jsonl --rows 10
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

import torch
import transformers

from fastdims.data.manifest import Row
from fastdims.inference.story import Story
from fastdims.settings import DEFAULT_HEADLINE_MODEL
from fastdims.training.metrics import ROUGE_TYPES, bootstrap_interval, rouge
from fastdims.writers.headline import HeadlineWriter
from fastdims.writers.instructed.lexicon import START
from fastdims.writers.lead import LeadWriter


class WithinLexicon(transformers.LogitsProcessor):
    """The headline writer's constraint and scores, for `generate`."""

    def __init__(self, task, prompt_length):
        self.lexicon, self.prompt_length = task.lexicon, prompt_length
        self.states = {(): START}
        self.seconds = 0.0

    def __call__(self, input_ids, scores):
        vocabulary, start = self.lexicon.vocabulary, time.perf_counter()
        result = torch.full_like(scores, -torch.inf)
        for row, tokens in enumerate(input_ids[:, self.prompt_length :].tolist()):
            path = tuple(tokens)
            state = () if self.lexicon.end in path else self.states.get(path, ())
            if not state:
                continue
            costs = torch.from_numpy(self.lexicon.costs(state, path))
            log_probs = scores[row, vocabulary].log_softmax(-1) - costs
            for token, log_prob in zip(vocabulary, log_probs.tolist(), strict=True):
                if following := self.lexicon.advance(state, token):
                    self.states[*path, token], result[row, token] = following, log_prob
        self.seconds += time.perf_counter() - start
        return result


def generated(model, writer, story):
    """What transformers' own model and search write for a story, and the seconds spent in the constraint."""
    task, decoding = writer.task(story), writer.decoding
    before, after = writer.chat.around_article(task.request)
    prompt, end = torch.tensor([before + task.lexicon.source_tokens + after]), task.lexicon.end
    constraint = WithinLexicon(task, prompt.shape[1])
    options = {"length_penalty": decoding.length_penalty, "early_stopping": True} if task.beams > 1 else {}
    [row] = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        logits_processor=[constraint],
        num_beams=task.beams,
        do_sample=False,
        max_new_tokens=8 * decoding.max_length,
        eos_token_id=end,
        pad_token_id=end,
        **options,
    )
    state = constraint.states.get(tuple(row[prompt.shape[1] :].tolist()))
    return state[0].text if state else None, constraint.seconds


def quality(writer, rows, stories, options):
    written = [draft.summary for draft in writer.write(stories)]
    if options.out:
        lines = [
            json.dumps(row | {"headline": line}, ensure_ascii=False)
            for row, line in zip(rows, written, strict=True)
        ]
        options.out.write_text("\n".join(lines), "utf-8")
    texts = {
        "lead sentence": [draft.summary for draft in LeadWriter().write(stories)],
        "lead, as a headline": [draft.summary for draft in LeadWriter(headline=True).write(stories)],
        "headline writer": written,
    }
    titles = [row["title"] for row in rows]
    f1 = {name: 100 * rouge(titles, lines, options.level)[..., -1] for name, lines in texts.items()}
    print(f"{len(rows)} rows, {sum(bool(story.notes) for story in stories)} of which fell back to the lead")
    print("F1 of", *ROUGE_TYPES)
    for name, scores in f1.items():
        gain = (scores - f1["lead sentence"])[:, -1:]
        low, high = bootstrap_interval(gain).flatten()
        print(name, scores.mean(0).round(1), f"ROUGE-L gain {gain.mean():+.1f} ({low:+.1f} to {high:+.1f})")


def speed(writer, rows, stories, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(writer.name, dtype=writer.dtype)
    ways = {
        "fastdims": lambda story: (writer.write([story])[0].summary, 0),
        "generate": lambda story: generated(model, writer, story),
    }
    for way in ways.values():  # loads the weights, and has ours read the examples
        way(stories[0])
    seconds, texts = {name: [] for name in ways}, {name: [] for name in ways}
    for story in stories:
        for name, way in ways.items():
            start = time.perf_counter()
            text, excused = way(story)  # `generate` is not charged for our constraint
            seconds[name].append(time.perf_counter() - start - excused)
            texts[name].append(text)
    for name, times in seconds.items():
        print(f"{name}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")
    same = sum(ours == theirs for ours, theirs in zip(*texts.values(), strict=True))
    print(f"{same} of {len(rows)} are the same text")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("corpus", type=Path, help="JSON lines with a title and a content")
    parser.add_argument("--rows", type=int, help="a seeded random sample of this many")
    parser.add_argument("--level", choices=["word", "character"], default="word")
    parser.add_argument("--model", default=DEFAULT_HEADLINE_MODEL)
    parser.add_argument("--out", type=Path, help="where to write the headlines")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.corpus.read_text("utf-8").split("\n") if line]
    if options.rows:
        rows = random.Random(0).sample(rows, options.rows)
    stories = [Story(Row(number, str(number), content=row["content"])) for number, row in enumerate(rows)]
    measure = quality if options.measure == "quality" else speed
    measure(HeadlineWriter(options.model, "cpu"), rows, stories, options)


if __name__ == "__main__":
    main()
