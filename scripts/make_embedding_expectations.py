"""Write what sentence-transformers makes of the tests' tiny embedding checkpoints. It needs that library and torch."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from fixtures.embedding_models import CASES, EXPECTED, TEXTS, TOO_LONG, write


def expectations(folder: Path) -> dict[str, list[list[float]]]:
    model = SentenceTransformer(str(folder), device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32})
    embeddings = {
        "plain": model.encode(TEXTS),
        "query": model.encode(TEXTS[:1], prompt_name="query"),
        "truncated": model.encode([TOO_LONG]),
        "eight_dimensions": model.encode(TEXTS, truncate_dim=8, normalize_embeddings=True),
    }
    return {name: rows.astype(float).round(6).tolist() for name, rows in embeddings.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cases = {name: expectations(write(Path(scratch, name), **files)) for name, files in CASES.items()}
    EXPECTED.write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
