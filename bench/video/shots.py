"""How well and how fast shots are found, in footage that is edited here so that its cuts are known.

python -m bench.video.shots FOLDER TAKE... [--seed N]

Each TAKE is a video with no cut, or FILE:START:END in seconds. The edits are kept in FOLDER.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import av
import numpy as np

from fastdims.video import probe, shots

RATE, HEIGHT, WIDTH = 25, 270, 480
SECONDS = 120
DISSOLVE_SHARE, DISSOLVE_FRAMES = 0.1, 20
TOLERANCE = 0.5  # seconds between a cut and the one found
_FIXED = {"preset": "veryfast", "sc_threshold": "0"}
ENCODINGS = {
    "h264-scenecut.mp4": ("libx264", {"preset": "veryfast", "g": "250"}),
    "h264-fixed-2s.mp4": ("libx264", _FIXED | {"g": "50"}),
    "h264-fixed-10s.mp4": ("libx264", _FIXED | {"g": "250"}),
    "h264-intra.mp4": ("libx264", {"preset": "ultrafast", "g": "1"}),
    "vp9-fixed-5s.webm": (
        "libvpx-vp9",
        {"deadline": "realtime", "cpu-used": "8", "g": "125", "keyint_min": "125", "crf": "33", "b": "600k"},
    ),
}


def read_take(take):
    path, *times = take.split(":")
    start, end = map(float, times or (0, 20))
    with av.open(path) as container:
        frames = container.decode(video=0)
        rate = container.streams.video[0].guessed_rate
        return [
            frame.to_ndarray(width=WIDTH, height=HEIGHT, format="yuv420p")
            for frame in islice(frames, round(start * rate), round(end * rate))
        ]


def edit(takes, seed):
    """Pictures in shots of 1.5 to 8 s, and the times of their cuts."""
    random, pictures, cuts, previous = np.random.default_rng(seed), [], [], None
    while len(pictures) < SECONDS * RATE:
        previous = random.choice([number for number in range(len(takes)) if number != previous])
        take = takes[previous]
        length = min(round(random.uniform(1.5, 8) * RATE), len(take))
        first = random.integers(len(take) - length + 1)
        shot = take[first : first + length]
        overlap = DISSOLVE_FRAMES if pictures and random.random() < DISSOLVE_SHARE else 0
        for step in range(overlap):
            share = (step + 1) / (overlap + 1)
            blend = (1 - share) * pictures[step - overlap] + share * shot[step]
            pictures[step - overlap] = blend.astype(np.uint8)
        cuts.append((len(pictures) - overlap / 2) / RATE)
        pictures += shot[overlap:]
    return pictures, cuts[1:]


def encode(pictures, path, encoder, options):
    with av.open(path, "w") as container:
        stream = container.add_stream(encoder, RATE, options, width=WIDTH, height=HEIGHT)
        stream.codec_context.thread_count = 1
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "yuv420p")))
        container.mux(stream.encode())


def score(found, cuts):
    """Precision and recall. Cuts are too far apart for one to be found twice."""
    hits = sum(any(abs(time - cut) <= TOLERANCE for time in found) for cut in cuts)
    return hits / max(len(found), 1), hits / len(cuts)


def report(path, cuts):
    """A column for each bound: all pixels, the share that an hour of 1080p gets, and none."""
    pixels, cells = probe(path).frames * HEIGHT * WIDTH, []
    for share in (np.inf, shots.DECODED_SHARE, 0):
        began = time.process_time()
        found = [shot.start for shot in shots.scan_shots(path, max_pixels=share * pixels)[1:]]
        precision, recall = score(found, cuts)
        cells.append(f"{precision:.2f} / {recall:.2f}, {time.process_time() - began:.2f} s")
    print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("takes", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = options.folder / str(options.seed)
    if not (listed := folder / "cuts.txt").exists():
        folder.mkdir(parents=True, exist_ok=True)
        pictures, cuts = edit([read_take(take) for take in options.takes], options.seed)
        for name, (encoder, settings) in ENCODINGS.items():
            encode(pictures, folder / name, encoder, settings)
        np.savetxt(listed, cuts)
    for name in ENCODINGS:
        report(folder / name, np.loadtxt(listed))
