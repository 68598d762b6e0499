"""Text in, summary out. A new writer is a subclass of `Writer`, and a line in `WRITERS`."""

WRITERS = {
    "auto": "fastdims.writers.auto:AutoWriter",
    "dims": "fastdims.writers.dims:DIMSWriter",
    "pretrained": "fastdims.writers.pretrained:TextSummarizer",
    "headline": "fastdims.writers.headline:HeadlineWriter",
    "lead": "fastdims.writers.lead:LeadWriter",
    "none": "",
}
"""By the name that `--writer` takes. A class is imported when it is chosen, so `--help` stays quick."""
