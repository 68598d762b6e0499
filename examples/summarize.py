"""An article and its video to a summary, three covers and a page, with no training.

python examples/summarize.py ARTICLE.txt VIDEO OUT [SUMMARIZER [IMAGE_TEXT_MODEL]]
"""

import sys
from pathlib import Path

from fastdims import Summarizer

article, video, out, *model_names = sys.argv[1:]

summarizer = Summarizer.untrained(*model_names)
result = summarizer(Path(article).read_text("utf-8"), video, covers=3)
page = result.save(out, inputs=[article])

print(result.summary)
for cover in result.covers:
    print(f"{cover.path}: at {cover.seconds:.1f} s, score {cover.score:.3f}")
print(page)
