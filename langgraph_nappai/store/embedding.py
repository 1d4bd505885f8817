"""From texts to vectors of length 1, stored as little-endian float32."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings
from langgraph.store.base import IndexConfig, ensure_embeddings, get_text_at_path
from numpy.typing import NDArray

from langgraph_nappai.core import inputs
from langgraph_nappai.core.steps import Steps, Wait
from langgraph_nappai.store import checks
from langgraph_nappai.store.writing import Change

FLOAT = np.dtype("<f4")
Vectors = NDArray[np.float32]


class Embedder:
    def __init__(self, index: IndexConfig) -> None:
        found = checks.settings(index, "index", ("dims", "embed", "fields"))
        self.dims = inputs.count(found.get("dims"), "index['dims']", least=1)
        embed = found.get("embed")
        if not (isinstance(embed, Embeddings | str) or callable(embed)):
            raise TypeError("index['embed'] must be an Embeddings, a function or a model's name")
        self.embeddings = ensure_embeddings(embed)
        self.fields = _paths(found.get("fields") or ["$"], "index['fields']")

    def texts(self, value: bytes, index: object) -> list[str]:
        """What is embedded of a value, given the `index` of its put."""
        if index is False:
            return []
        paths = self.fields if index is None or index is True else _paths(index, "index")
        parsed = json.loads(value)
        return list(dict.fromkeys(text for one in paths for text in get_text_at_path(parsed, one)))

    def with_vectors(self, changes: list[Change]) -> Steps[list[Change]]:
        """One call to the model, in which each text is once."""
        texts = list(dict.fromkeys(text for change in changes for text in change.texts))
        if not texts:
            return changes
        model = self.embeddings
        given = yield Wait(
            lambda: model.embed_documents(texts), lambda: model.aembed_documents(texts)
        )
        vectors = dict(zip(texts, self._normalized(given, len(texts)), strict=True))
        return [
            change._replace(vectors=b"".join(vectors[text].tobytes() for text in change.texts))
            for change in changes
        ]

    def queries(self, wanted: Iterable[str]) -> Steps[dict[str, Vectors]]:
        texts = list(dict.fromkeys(wanted))
        if not texts:
            return {}
        model = self.embeddings
        given = yield Wait(
            lambda: [model.embed_query(text) for text in texts],
            lambda: asyncio.gather(*map(model.aembed_query, texts)),
        )
        return dict(zip(texts, self._normalized(given, len(texts)), strict=True))

    def _normalized(self, given: Sequence[Any], count: int) -> Vectors:
        if len(given) != count:
            raise ValueError(f"the embedder returned {len(given)} vectors for {count} texts")
        for vector in given:
            if (size := len(vector) if hasattr(vector, "__len__") else 1) != self.dims:
                raise ValueError(
                    f"the embedder returned a vector of size {size}, "
                    f"and index['dims'] is {self.dims}"
                )
        vectors = np.array(given, dtype=np.float64).reshape(count, self.dims)
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
        if not np.isfinite(lengths).all():
            raise ValueError("the embedder returned a vector with NaN or infinity in it")
        # A zero vector stays as it is, and scores 0.
        unit: Vectors = (vectors / np.where(lengths > 0, lengths, 1)).astype(FLOAT)
        return unit


def _paths(given: Any, name: str) -> list[str]:
    paths = [given] if isinstance(given, str) else given
    if not isinstance(paths, list | tuple) or not all(isinstance(one, str) for one in paths):
        raise TypeError(f"{name} must be a list of paths, such as ['text']")
    return list(paths)
