"""fastembed embeds passages with a model in a local folder."""

import sys
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding

folder = Path(sys.argv[1])
model = TextEmbedding(
    "sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(folder / "minilm")
)
passages = (folder / "passages.txt").read_text().splitlines()
np.savez(sys.argv[2], embeddings=list(model.embed(passages, batch_size=32)))
