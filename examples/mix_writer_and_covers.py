"""Any writer goes with any cover chooser: here, three pairs on one article.

python examples/mix_writer_and_covers.py DIMS_MODEL ARTICLE.txt VIDEO [IMAGE_TEXT_MODEL]
"""

import sys
from pathlib import Path

from fastdims import Summarizer
from fastdims.writers.lead import LeadWriter

model, article, video, *image_text_model = sys.argv[1:]
text = Path(article).read_text("utf-8")

# Your model writes, even if it was trained on text alone, and SigLIP chooses the cover.
mixed = Summarizer.from_pretrained(
    model, chooser="image-text", image_text_model=image_text_model[0] if image_text_model else None
)
pairs = {
    "DIMS and image-text": mixed,
    # Parts can be shared, so the image-text model loads once.
    "Lead and image-text": Summarizer(LeadWriter(), mixed.chooser),
    "Clearest frame only": Summarizer.load(writer="none", chooser="clearest"),
}
for name, summarizer in pairs.items():
    result = summarizer(text, video)
    print(f"{name}: frame {result.covers[0].index}. {result.summary}")
