"""RapidOCR reads rendered pages."""

import sys
from pathlib import Path

import numpy as np
from rapidocr import RapidOCR

engine = RapidOCR()
pages = [engine(path) for path in sorted(Path(sys.argv[1]).glob("page-*.png"))]
np.savez(
    sys.argv[2],
    texts=[text for page in pages for text in page.txts],
    scores=[score for page in pages for score in page.scores],
    boxes=np.concatenate([page.boxes for page in pages]),
)
