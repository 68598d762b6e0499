"""Videos in which each two-second shot has a colour, and the sentence that names it."""

import numpy as np

from tests.pretrained.tiny import prose, scene, write_video

COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200), "yellow": (200, 200, 0)}
SENTENCES = {
    "red": "a red wall",
    "green": "the green door opens",
    "blue": "blue river",
    "yellow": "a yellow light",
}
SAID = [prose(4, seed) for seed in range(3)]
SRT = "".join(
    f"{at + 1}\n00:00:0{2 * at},200 --> 00:00:0{2 * at + 1},800\n{said}\n\n" for at, said in enumerate(SAID)
)


def shot(colour, seed):
    return np.array(COLOURS[colour]) + 0.2 * scene(seed, 36, 64)


def film(path, colours, seed, subtitles=None):
    return write_video(
        path, [shot(colour, seed) for colour in colours for _ in range(20)], subtitles=subtitles
    )
