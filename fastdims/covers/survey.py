"""A first look at a video: a few frames of every shot, of which the distinct ones go to a model."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fastdims.covers.candidates import spread_frames
from fastdims.covers.chooser import CANDIDATES_PER_COVER
from fastdims.covers.cover import Cover
from fastdims.covers.quality import SIDE, Looks, inspect_images
from fastdims.covers.ranking import SAME_VIEW, choose_covers
from fastdims.covers.refinement import Refiner
from fastdims.covers.shortlist import Shortlist

if TYPE_CHECKING:
    from fastdims.video import Frames, Sampler, Timeline

_BLURRED = 0.6  # of the video's usual sharpness
# Bounds on decoding, in pixels. A minute of 720p has 1.4e9, and takes a core most of a second.
_USUALLY_DECODED, _MAX_DECODED = 4e8, 2e9
_SCANNED_A_MINUTE, _MAX_SCANNED = 5e7, 4e8
_SECOND_LOOK = 200  # frames
# How many frames a model scores: a video's shots, up to the first bound, and other views up to the second.
_SHOTS_A_MINUTE, _MAX_SCORED = 12, 48
_VIEWS, _VIEWS_A_MINUTE = 8, 4


@dataclass
class Survey:
    """Finds the candidates of one video. It is a sampler, so that they can be read in any way.

    Args:
        video: Its file.
        count: How many covers are wanted.
        keep: Whether covers hold their decoded frames, so that they are not decoded again.
        required: Chooses frames that are read first, and are candidates however they look.

    Example:
        >>> survey = Survey("news.mp4", count=1, keep=True)
        >>> shortlist, pictures = survey.shortlist(survey.read(size=(224, 224)))
    """

    video: str
    count: int
    keep: bool
    required: "Sampler | None" = None
    required_count: int = field(default=0, init=False)
    shots: list[range] = field(default_factory=list, init=False)

    def __call__(self, timeline: "Timeline") -> list[int]:
        from fastdims.video import probe
        from fastdims.video.shots import scan_shots

        required, info = self.required_frames(timeline), probe(self.video)
        max_pixels = min(_SCANNED_A_MINUTE * max(timeline.duration / 60, 1), _MAX_SCANNED)
        self.shots = [shot.frames for shot in scan_shots(self.video, max_pixels=max_pixels)]
        spread = spread_frames(
            timeline,
            self.shots,
            at_least=CANDIDATES_PER_COVER * self.count,
            usual_cost=_USUALLY_DECODED / (info.height * info.width),
            max_cost=_MAX_DECODED / (info.height * info.width),
        )
        return [*required, *(frame for frame in spread if frame not in required)]

    def required_frames(self, timeline: "Timeline") -> list[int]:
        """A sampler of the required frames alone."""
        frames = [int(frame) for frame in self.required(timeline)] if self.required else []
        self.required_count, self.shots = len(frames), self.shots or [range(len(timeline))]
        return frames

    def read(self, size: tuple[int, int]) -> "Frames":
        """The frames to look at, in the (height, width) that a model takes and as previews."""
        from fastdims.video import read_frames

        return read_frames(self.video, self, size=size, preview=SIDE)

    def shortlist(self, frames: "Frames") -> tuple[Shortlist, Tensor]:
        """Take the frames that are worth a score: one of every shot, and then others that differ.

        Args:
            frames: Those that this sampler chose, with previews of `SIDE`.

        Returns:
            N candidates in the order of time, with no scores, and their pictures as uint8 [N, 3, H, W].

        Example:
            >>> shortlist, pictures = survey.shortlist(survey.read(size=(224, 224)))
        """
        looks = _looks(frames)
        if looks.blank.all():
            frames = self._with_a_second_look(frames)
            looks = _looks(frames)
        least_sharpness = _BLURRED * looks.usual_sharpness
        looks = looks.blurred_below(least_sharpness)
        rows = sorted(self._distinct(frames, looks), key=frames.indices.__getitem__)
        covers = [Cover(Path(self.video), frames.indices[row], frames.seconds[row], None) for row in rows]
        height, width = frames.data.shape[2:]
        refiner = Refiner(
            video=self.video,
            shots=self.shots,
            candidates=[cover.index for cover in covers],
            looks=looks.rows(rows),
            least_sharpness=least_sharpness,
            size=(height, width),
            keep=self.keep,
        )
        return Shortlist(covers, refiner.looks, refine=refiner), frames.data[rows]

    def _distinct(self, frames: "Frames", looks: Looks) -> list[int]:
        """Rows of `frames`."""
        indices, required = np.array(frames.indices), list(range(self.required_count))
        if looks.blank.all():
            return sorted({*required, *choose_covers(looks.sharpness, looks, 1)})
        shot_length = dict.fromkeys(required, 0)  # of the frames that stand for a shot
        for shot in self.shots:
            rows = np.flatnonzero((indices >= shot.start) & (indices < shot.stop)).tolist()
            if rows and not any(looks.sound[row] for row in rows if row in required):
                middle = (shot.start + shot.stop) / 2
                off_middle = abs(indices - middle)
                best = min(rows, key=lambda row: (looks.blank[row], looks.blurred[row], off_middle[row]))
                shot_length[best] = len(shot)
        # The golden ratio orders frames so that the first few, however many, are spread over the video.
        order = torch.from_numpy(indices.argsort().argsort() * (5**0.5 - 1) / 2 % 1)
        minutes, for_covers = max(frames.seconds) / 60, CANDIDATES_PER_COVER * self.count
        most_shots = min(len(required) + int(_SHOTS_A_MINUTE * max(minutes, 1)), _MAX_SCORED)
        most_views = min(_VIEWS + round(_VIEWS_A_MINUTE * minutes), _MAX_SCORED)

        rows = sorted(shot_length)
        shots = choose_covers(
            [shot_length[row] for row in rows], looks.rows(rows), most_shots, required, SAME_VIEW
        )
        chosen = [rows[number] for number in shots]
        chosen = choose_covers(order, looks, max(most_views, for_covers), chosen, SAME_VIEW)
        # A video that hardly changes still has to give its covers, and a model a choice.
        return choose_covers(order, looks, 2 * self.count + 2, chosen)

    def _with_a_second_look(self, frames: "Frames") -> "Frames":
        """With many more frames, for a video that has been blank so far."""
        from fastdims.video import Evenly, read_frames

        height, width = frames.data.shape[2:]
        options = {"size": (height, width), "preview": SIDE, "device": frames.data.device}
        more = read_frames(self.video, Evenly(_SECOND_LOOK), **options)  # type: ignore[arg-type]
        assert frames.preview is not None and more.preview is not None
        return replace(
            frames,
            data=torch.cat([frames.data, more.data]),
            preview=torch.cat([frames.preview, more.preview]),
            indices=frames.indices + more.indices,
            seconds=frames.seconds + more.seconds,
        )


def _looks(frames: "Frames") -> Looks:
    assert frames.preview is not None
    return inspect_images(frames.preview)
