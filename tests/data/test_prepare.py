import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from fastdims.backbones import backbone
from fastdims.data import dataset, frame_shards, prepare, shards
from fastdims.data.dataset import Dataset
from fastdims.data.prepare import Recipe
from fastdims.data.shards import Prepared
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.io.images import read_image
from fastdims.model.config import EOS
from fastdims.settings import FrameSettings, Settings
from tests.corpora import (
    PIXELS,
    feature_rows,
    read_rows,
    save_timm_backbone,
    text_rows,
    video_rows,
    write_rows,
)
from tests.pretrained.tiny import cut_short
from tests.video.files import encode, pictures

FRAMES = FrameSettings(**PIXELS)


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_ROWS", 4)


def run(folder, rows=None, frames=FRAMES):
    if rows:
        write_rows(folder / "rows.jsonl", rows)
    return prepare.prepare(folder / "rows.jsonl", folder / "out", Recipe(frames))


def dataset_of(prepared, device="cpu"):
    vocabulary = Vocabulary.build(prepared.texts(), Settings().text)
    return Dataset(prepared, vocabulary, Settings(), torch.device(device)), vocabulary


def written(folder):
    return {(file.name, file.stat().st_mtime_ns) for file in (folder / "out/shards").iterdir()}


@pytest.mark.parametrize("fits", [False, True])
def test_batches_hold_what_the_manifest_says(tmp_path, monkeypatch, device, fits):
    monkeypatch.setattr(dataset, "_fits", lambda size, device: fits)
    rows = feature_rows(tmp_path, 30) + text_rows(14, seed=1)
    (tmp_path / rows[3]["features"]).write_text("not features")
    data, vocabulary = dataset_of(prepared := run(tmp_path, rows))
    assert len(prepared.shards) > 3
    assert [(row["row"], row["id"]) for row in read_rows(tmp_path / "out/skipped.jsonl")] == [(4, "r3")]
    del rows[3]
    batches = data.shuffled(np.arange(len(data)), 5, (0, 1))
    assert sorted(np.hstack(batches)) == list(range(len(rows)))
    for numbers in batches:
        batch = data.batch(numbers).to("cpu")
        assert batch.source.shape[1] == batch.source_length.max()
        for place, row in enumerate(rows[number] for number in numbers):
            words = row["content"].split()
            assert vocabulary.decode(batch.source[place].tolist(), words) == words
            assert vocabulary.decode(batch.target[place].tolist(), words) == row["title"].split()
            assert batch.target[place, 2] == EOS
            features = np.load(tmp_path / row["features"]) if "features" in row else np.zeros((0, 4))
            assert (batch.frame_count[place], batch.cover[place]) == (
                len(features),
                row.get("cover_index", -1),
            )
            assert np.array_equal(batch.frames[place, : len(features)], features)
            assert not batch.frames[place, len(features) :].any()


def test_the_label_is_the_candidate_most_like_the_cover(tmp_path):
    prepared = run(tmp_path, rows := video_rows())
    assert dataset_of(prepared)[0].cover.tolist() == [row["answers"]["shot"] for row in rows]
    assert 0.9 < prepared.cover_similarity < 1


def test_a_cover_that_matches_no_candidate_gives_no_label(tmp_path, caplog):
    rows = video_rows()
    ImageOps.invert(Image.open(rows[1]["cover"])).save(tmp_path / "other.png")
    prepared = run(tmp_path, [rows[0], rows[1] | {"cover": "other.png"}])
    assert dataset_of(prepared)[0].cover.tolist() == [rows[0]["answers"]["shot"], -1]
    assert (prepared.labelled, prepared.unmatched) == (1, 1) and prepared.cover_similarity > 0.9
    assert "1 rows match none" in caplog.text


def test_a_failed_row_is_tried_again_though_its_file_looks_the_same(tmp_path):
    rows = video_rows()
    whole, video = Path(rows[0]["video"]).read_bytes(), tmp_path / "own.mp4"

    def prepared_with(content):
        video.write_bytes(content)
        os.utime(video, (1, 1))  # as a change of permissions leaves its size and time
        return run(tmp_path, [rows[0] | {"video": "own.mp4"}, *rows[1:]]).skipped

    assert prepared_with(bytes(len(whole))) == 1
    before = written(tmp_path)
    assert prepared_with(bytes(len(whole))) == 1 and written(tmp_path) == before
    assert prepared_with(whole) == 0


def test_the_users_files_in_the_folder_are_kept(tmp_path):
    (tmp_path / "out/shards").mkdir(parents=True)
    own = [tmp_path / "out/shards/text-mine.safetensors", tmp_path / "out/skipped.jsonl"]
    for file in own:
        file.write_text("mine")
    with pytest.raises(InputError, match=r"skipped\.jsonl is in the way"):
        run(tmp_path, text_rows(3))
    own.pop().unlink()
    assert len(run(tmp_path)) == 3 and own[0].read_text() == "mine"


def test_the_cache_drops_what_was_used_longest_ago_but_nothing_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTDIMS_CACHE", str(cache := tmp_path / "cache"))
    (cache / "verdicts").mkdir(parents=True)

    def use(name):
        return prepare.load(write_rows(tmp_path / f"{name}.jsonl", text_rows(9)), Recipe(None))

    def cached():
        return sorted(entry.name[0] for entry in cache.glob("?-*"))

    held = use("a")
    size = sum(file.stat().st_size for file in (held.folder / "shards").iterdir())
    monkeypatch.setenv("FASTDIMS_CACHE_GB", str(3.5 * size / 1e9))
    for name in "bcbd":
        use(name)
    assert cached() == ["a", "b", "d"]
    prepare.load(write_rows(tmp_path / "a.jsonl", text_rows(9, seed=1)), Recipe(None))
    assert len(list(held.rows())) == 9  # another job changed the entry, and left these shards
    del held
    monkeypatch.setenv("FASTDIMS_CACHE_GB", "0")
    use("e")
    assert cached() == ["e"] and (cache / "verdicts").exists()


def test_an_image_that_rows_share_is_encoded_once(tmp_path, monkeypatch):
    images, encoded = [row["cover"] for row in video_rows()], []
    forward = backbone.Pixels.forward
    monkeypatch.setattr(
        backbone.Pixels, "forward", lambda self, x: encoded.append(len(x)) or forward(self, x)
    )
    data, _ = dataset_of(
        run(tmp_path, [row | {"frames": images, "cover": images[2]} for row in text_rows(30)])
    )
    assert sum(encoded) == len(images)
    assert data.cover.tolist() == [2] * 30


def test_only_what_changed_is_prepared_again(tmp_path, monkeypatch):
    rows = video_rows("train")
    rows[0]["video"] = shutil.copy(rows[0]["video"], str(tmp_path / "own.mp4"))

    def redone(*arguments, **options):
        before = written(tmp_path)
        prepared = run(tmp_path, *arguments, **options)
        assert len(written(tmp_path)) == 2 * len(prepared.shards)
        names = [name for name, _ in written(tmp_path) - before]
        return tuple(sum(name.startswith(kind) for name in names) for kind in ("text", "frames"))

    count = len(run(tmp_path, rows).shards)
    assert count > 2
    assert redone() == (0, 0)
    shutil.copy(rows[1]["video"], rows[0]["video"])
    assert redone() == (0, 1)
    assert redone([rows[0] | {"id": "new"}, *rows])[1] == 1
    monkeypatch.setattr(shards, "TOKENIZER", "another")
    assert redone() == (count, 0)
    assert redone(frames=replace(FRAMES, sampler="every_nth")) == (0, count)
    timm_frames = replace(FRAMES, count=2, backbone=save_timm_backbone(tmp_path / "net"))
    assert redone(frames=timm_frames) == (0, count)
    save_timm_backbone(tmp_path / "net")
    assert redone(frames=timm_frames) == (0, count)


def test_a_stopped_run_keeps_its_finished_shards(tmp_path, monkeypatch):
    write, calls = frame_shards.FrameEncoder.write, []

    def stop_at_the_third(*arguments):
        calls.append(arguments[0])
        if len(calls) == 3:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(frame_shards.FrameEncoder, "write", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, feature_rows(tmp_path, 30))
    with pytest.raises(InputError, match="finished"):
        Prepared.open(tmp_path / "out")
    assert len(run(tmp_path).shards) == len(calls) - 1


def test_worker_processes_write_the_same_shards(tmp_path, monkeypatch):
    def contents():
        return {file.name: file.read_bytes() for file in (tmp_path / "out/shards").iterdir()}

    run(tmp_path, text_rows(30))
    alone = contents()
    shutil.rmtree(tmp_path / "out")
    monkeypatch.setattr(prepare, "PARALLEL_BYTES", 0)
    run(tmp_path)
    assert contents() == alone


def test_a_newer_format_and_a_damaged_shard_are_refused(tmp_path):
    prepared = run(tmp_path, text_rows(5))
    assert Prepared.open(tmp_path / "out") == prepared
    prepared.path(prepared.shards[0].text).write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        dataset_of(prepared)
    assert len(dataset_of(run(tmp_path))[0]) == 5
    index = tmp_path / "out/prepared.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format 99 is newer"):
        Prepared.open(tmp_path / "out")


def test_a_corpus_of_links_is_not_taken_for_text_alone(tmp_path):
    with pytest.raises(InputError, match="fastdims download"):
        run(tmp_path, [row | {"video_url": "https://example.invalid/v.mp4"} for row in text_rows(3)])


def test_a_photo_is_turned_upright(tmp_path):
    image, exif = Image.new("L", (40, 20)), Image.Exif()
    image.paste(255, (0, 0, 20, 20))
    exif[0x0112] = 6  # its left edge is the top
    image.save(tmp_path / "a.png", exif=exif)
    pixels = read_image(tmp_path / "a.png", (40, 20))
    assert (pixels[:, :20] == 255).all() and not pixels[:, 20:].any()


def test_a_video_that_ends_early_is_used_and_named_on_every_run(tmp_path, caplog):
    video = cut_short(encode(tmp_path / "cut.mkv", pictures()))
    rows = [row | {"video": str(video)} for row in text_rows(2)]
    manifest = write_rows(tmp_path / "rows.jsonl", rows)
    for _ in ("encoded", "kept"):
        caplog.clear()
        assert prepare.prepare(manifest, tmp_path / "out", Recipe(FrameSettings(**PIXELS))).with_frames == 2
        assert caplog.text.count(f"{video} ends early") == 1
