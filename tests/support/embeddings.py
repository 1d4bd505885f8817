"""An embedder whose scores can be worked out by hand."""

from langchain_core.embeddings import Embeddings

LETTERS = "abcd"


class Letters(Embeddings):
    """A text's vector counts its letters a, b, c and d. It notes each call."""

    def __init__(self):
        self.documents, self.queries = [], []

    def embed_documents(self, texts):
        self.documents.append(texts)
        return [vector_of(text) for text in texts]

    def embed_query(self, text):
        self.queries.append(text)
        return vector_of(text)


def vector_of(text):
    return [float(text.count(letter)) for letter in LETTERS]


def index(embed=None, **settings):
    return {"dims": len(LETTERS), "embed": embed or Letters(), "fields": ["text"]} | settings


def keys(items):
    return [item.key for item in items]
