"""Magika tells the type of every file in a folder."""

import sys
from pathlib import Path

import numpy as np
from magika import Magika

results = Magika().identify_paths(sorted((Path(sys.argv[1]) / "files").iterdir()))
labels, scores = [str(it.output.label) for it in results], [it.score for it in results]
np.savez(sys.argv[2], labels=labels, scores=scores)
