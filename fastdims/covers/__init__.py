"""From a video to the pictures that an editor would accept as its cover.

A new way to choose is a subclass of `CoverChooser`, and a line in `CHOOSERS`.
"""

CHOOSERS = {
    "dims": "fastdims.covers.dims:DIMSChooser",
    "image-text": "fastdims.covers.matching:ImageTextChooser",
    "clearest": "fastdims.covers.clearest:ClearestChooser",
}
"""By the name that `--chooser` takes. A class is imported when it is chosen, so `--help` stays quick."""
