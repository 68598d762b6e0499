"""A generated corpus whose task needs every part of DIMS.

Each video shows ten things, one after another, in one place. The article names a person and one of the
things. The title needs the name (copied from the article) and the place (seen only in the video), and the
cover is the shot of the thing that the article names.
"""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from fastdims.io.files import json_line
from fastdims.io.outputs import Outputs, files_in
from fastdims.runtime.progress import track

SPLITS = {"train": 800, "valid": 100, "test": 200}
WIDTH, HEIGHT, FRAMES_PER_SHOT = 256, 144, 3

PLACES = {  # sky, ground
    "desert": ("#f7dfb0", "#d9a659"),
    "snow": ("#cfdbe6", "#ffffff"),
    "meadow": ("#9fd4f5", "#7bc96f"),
    "dark": ("#27305c", "#3d4470"),
}
THINGS: dict[str, list[tuple[str, str, tuple[int, ...]]]] = {  # shapes in a square of side 100
    "apple": [("line", "#5b3a1e", (50, 25, 56, 4)), ("ellipse", "#d62828", (10, 18, 90, 98))],
    "tree": [("rectangle", "#5b3a1e", (42, 70, 58, 100)), ("polygon", "#14632b", (50, 0, 95, 78, 5, 78))],
    "house": [("rectangle", "#b5651d", (8, 45, 92, 100)), ("polygon", "#5a1f14", (50, 2, 100, 45, 0, 45))],
    "boat": [
        ("polygon", "#1746a2", (0, 65, 100, 65, 80, 100, 20, 100)),
        ("polygon", "#e8e8e0", (50, 0, 88, 60, 50, 60)),
    ],
    "kite": [("line", "#444444", (50, 80, 35, 100)), ("polygon", "#d6249f", (50, 0, 92, 34, 50, 84, 8, 34))],
    "balloon": [("line", "#444444", (50, 70, 50, 100)), ("ellipse", "#6f2dbd", (16, 0, 84, 76))],
    "fish": [("ellipse", "#ff7b00", (0, 25, 78, 78)), ("polygon", "#ff7b00", (66, 52, 100, 24, 100, 80))],
    "star": [
        (
            "polygon",
            "#ffd60a",
            (50, 0, 63, 35, 100, 37, 71, 61, 81, 98, 50, 77, 19, 98, 29, 61, 0, 37, 37, 35),
        )
    ],
    "flag": [("line", "#444444", (8, 0, 8, 100)), ("rectangle", "#00a6a6", (10, 2, 98, 56))],
    "hat": [("rectangle", "#111111", (24, 12, 76, 80)), ("rectangle", "#111111", (0, 76, 100, 92))],
}

_NEWS = (
    "{name} has finished a picture of one {thing}.",
    "The painter {name} showed a {age} study of the {thing} on {day}.",
    "On {day}, visitors came to see the {thing} that {name} drew.",
    "This {age} {thing} is the latest work by {name}.",
)
_ASIDES = (
    "The show opens on {day}.",
    "Tickets sold out within an hour.",
    "Critics were kind.",
    "The gallery would not name a price.",
    "A small crowd waited outside.",
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")


def make_corpus(folder: Path, splits: dict[str, int] = SPLITS) -> None:
    """Writes SPLIT.jsonl for each split, with a video and a cover image for every row."""
    for split, count in splits.items():
        if _is_made(folder / (manifest := f"{split}.jsonl"), split):
            continue
        outputs = Outputs(folder, "demo")
        outputs.check(manifest)
        with outputs, outputs.staging() as staged:
            rows = [_make_row(staged, f"{split}-{n}") for n in track(range(count), f"Drawing {split} videos")]
            media = files_in(staged)
            (staged / manifest).write_bytes("".join(map(json_line, rows)).encode())
            outputs.move_in(staged, [*media, manifest])


def _is_made(manifest: Path, split: str) -> bool:
    """Whether it is one of these, and not some corpus of the user's."""
    if not manifest.is_file():
        return False
    with manifest.open("rb") as file:
        first = file.readline()
    return first.startswith(f'{{"id": "{split}-0"'.encode()) and b'"answers"' in first


def _make_row(folder: Path, row_id: str) -> dict[str, Any]:
    chance = random.Random(row_id)
    name = "".join(chance.choice("bdfgklmnprstvz") + chance.choice("aeiou") for _ in range(3)).capitalize()
    place, things = chance.choice(list(PLACES)), chance.sample(list(THINGS), len(THINGS))
    shot = chance.randrange(len(things))
    sentences = [chance.choice(_NEWS), *chance.sample(_ASIDES, chance.randint(1, 2))]
    chance.shuffle(sentences)
    blanks = {"day": chance.choice(_DAYS), "age": chance.choice(("new", "large", "bold"))}
    pictures = [_draw(thing, place, chance) for thing in things]
    video, cover = f"media/{row_id}.mp4", f"media/{row_id}.jpg"
    _write_video(folder / video, pictures)
    _draw(things[shot], place, chance).save(folder / cover)
    return {
        "id": row_id,
        "content": " ".join(sentences).format(name=name, thing=things[shot], **blanks),
        "title": f"{name} paints the {things[shot]} in the {place}",
        "video": video,
        "cover": cover,
        "answers": {"name": name, "place": place, "shot": shot},
    }


def _draw(thing: str, place: str, chance: random.Random) -> Image.Image:
    sky, ground = PLACES[place]
    image = Image.new("RGB", (WIDTH, HEIGHT), sky)
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((0, 100, WIDTH, HEIGHT), ground)
    scale = chance.uniform(1.1, 1.2)
    corner = WIDTH / 2 - 50 * scale + chance.uniform(-5, 5), HEIGHT / 2 - 50 * scale + chance.uniform(-3, 3)
    for shape, colour, points in THINGS[thing]:
        moved = [corner[axis % 2] + scale * value for axis, value in enumerate(points)]
        getattr(canvas, shape)(moved, fill=colour, **({"width": 4} if shape == "line" else {}))
    return image


def _write_video(path: Path, pictures: list[Image.Image]) -> None:
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAMES_PER_SHOT, {"preset": "ultrafast", "threads": "1"})
        stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
        converter = av.video.reformatter.VideoReformatter()
        for shot, picture in enumerate(pictures):
            frame = converter.reformat(av.VideoFrame.from_image(picture), format="yuv420p")
            for repeat in range(FRAMES_PER_SHOT):
                frame.pts = shot * FRAMES_PER_SHOT + repeat
                container.mux(stream.encode(frame))
        container.mux(stream.encode())
