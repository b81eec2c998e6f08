"""Real matrices to fit. The large ones are built once and cached in build/matrices.

Three come from pretrained models, which are downloaded from Hugging Face. The text ships
with Python. The two photographs ship with scikit-learn, and are by danielbuechele and
vultilion, under CC BY 2.0.
"""

import ast
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from sklearn import datasets

CACHE = Path(__file__).parents[2] / "build" / "matrices"


def token_activations() -> np.ndarray:
    """Return the output of distilgpt2's third block on the Python language reference."""
    from transformers import AutoModel, AutoTokenizer

    name, texts, length = "distilbert/distilgpt2", 240, 128
    text = " ".join(" ".join(topics.values()).split())
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    model = AutoModel.from_pretrained(name).requires_grad_(False)
    batches = tokens[: texts * length].reshape(texts, length).split(16)
    layers = [model(b, output_hidden_states=True).hidden_states[3] for b in batches]
    return np.concatenate(layers).reshape(texts * length, -1)


def sentence_embeddings() -> np.ndarray:
    """Return all-MiniLM-L6-v2's unit vectors for sentences from Python's docstrings."""
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name).requires_grad_(False)
    sentences, parts = _sentences(12_000), []
    for start in range(0, len(sentences), 128):
        batch = sentences[start : start + 128]
        tokens = tokenizer(batch, padding=True, return_tensors="pt")
        hidden = model(**tokens).last_hidden_state
        parts.append((hidden * tokens["attention_mask"][..., None]).sum(1))
    sums = np.concatenate(parts)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def patch_features() -> np.ndarray:
    """Return dinov2-small's features for the patches of 80 crops of two photographs."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
    # The model was trained on pixels standardised with ImageNet's statistics.
    pixels = (_crops(80, 224) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    batches = torch.tensor(pixels).float().permute(0, 3, 1, 2).split(8)
    # The first token stands for the whole image, not for a patch.
    features = [model(batch).last_hidden_state[:, 1:] for batch in batches]
    return np.concatenate(features).reshape(-1, model.config.hidden_size)


def image_patches() -> np.ndarray:
    """Return 50,000 colour patches of 16 × 16 pixels, as uint8."""
    return _crops(50_000, 16).reshape(50_000, -1)


LARGE: dict[str, Callable[[], np.ndarray]] = {
    "token activations": token_activations,
    "sentence embeddings": sentence_embeddings,
    "patch features": patch_features,
    "image patches": image_patches,
}
SMALL = "iris", "wine", "breast cancer", "digits"


def load(name: str) -> np.ndarray:
    """Return one of the `LARGE` or `SMALL` matrices, in its own type."""
    stem = name.replace(" ", "_")
    if name in SMALL:
        return getattr(datasets, f"load_{stem}")().data
    path = CACHE / f"{stem}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, LARGE[name]())
    return np.load(path)


def _sentences(count: int) -> list[str]:
    """Return distinct sentences from the standard library's docstrings, shuffled."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = "asyncio", "email", "idlelib", "logging", "tkinter", "unittest", "xml"
    paths = [*library.glob("*.py")]
    paths += [path for name in packages for path in (library / name).rglob("*.py")]
    texts = list(topics.values())
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                texts.append(ast.get_docstring(node) or "")
    split = (re.split(r"(?<=\.) ", " ".join(text.split())) for text in texts)
    found = sorted({each for text in split for each in text if 30 < len(each) < 200})
    return np.random.default_rng(0).permutation(found)[:count].tolist()


def _crops(count: int, size: int) -> np.ndarray:
    """Return squares from random places: all of one photograph, then all of the other."""
    rng, crops = np.random.default_rng(0), []
    for photo in datasets.load_sample_images().images:
        corners = rng.integers(np.array(photo.shape[:2]) - size, size=(count // 2, 2))
        crops += [photo[y : y + size, x : x + size] for y, x in corners]
    return np.stack(crops)
