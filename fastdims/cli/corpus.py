"""The commands that make data ready."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastdims.cli import options


def download(
    data: Annotated[Path, Argument(help="Rows with video_url and image_url, such as VMSMO's train.json.")],
    out: Annotated[Path, Option(help="The folder for the media, the manifest and the list of dead links.")],
    workers: Annotated[int, Option(min=1, max=256, help="Downloads at once.")] = 16,
    timeout: Annotated[float, Option(min=0.01, help="Seconds that a server may stay silent.")] = 30,
    retries: Annotated[int, Option(min=0, max=20)] = 3,
    max_megabytes: Annotated[float, Option(min=0, help="Of one file.")] = 1000,
    allow_private: Annotated[
        bool, Option("--allow-private", help="Follow links to this machine and to private networks.")
    ] = False,
    column: options.Columns = None,
) -> None:
    """Fetch the videos and covers that a corpus links to. Run it again to resume."""
    from fastdims.data.download import download
    from fastdims.data.fetch import Limits

    limits = Limits(
        timeout=timeout, retries=retries, max_bytes=int(max_megabytes * 2**20), allow_private=allow_private
    )
    done = download(data, out, limits, workers=workers, columns=options.column_names(column))
    print(f"Wrote {done.rows:,} rows to {done.manifest}.")
    if done.dead:
        print(f"{done.dead:,} links are dead: see {done.dead_links}.")


def prepare(
    data: Annotated[Path, Argument(help="A manifest: JSON Lines, JSON, CSV or TSV.")],
    out: Annotated[Path, Option(help="The folder for the prepared data.")],
    preset: options.Preset = None,
    backbone: options.Backbone = None,
    config: options.Config = None,
    setting: options.Set = None,
    column: options.Columns = None,
    device: options.Device = None,
) -> None:
    """Split the text into words and encode the frames. Run it again to resume or update."""
    from fastdims.data.prepare import Recipe, prepare
    from fastdims.runtime import distributed
    from fastdims.settings import Settings

    settings = Settings.preset(preset).change(options.changes(config, setting, backbone=backbone))
    frames = settings.frames if settings.model.sees_video else None
    with distributed.process_group(device):
        columns = options.column_names(column)
        done = prepare(
            data,
            out,
            Recipe(frames=frames, need_title=settings.model.summary, columns=columns, device=device),
        )
        if distributed.rank() == 0:
            print(
                f"Prepared {len(done):,} rows in {out}: {done.with_frames:,} with frames, "
                f"{done.labelled:,} with a cover, {done.skipped:,} skipped."
            )
            if done.unmatched:
                print(f"{done.unmatched:,} covers match none of their row's frames, and give no label.")
            if done.cover_similarity is not None:
                print(f"Mean cosine of a cover and its closest frame: {done.cover_similarity:.3f}")
