"""Dynamic embeddings: tables keyed by raw ids, which grow as they train."""

from nbdist.ps.tables.bag import DynamicEmbeddingBag
from nbdist.ps.tables.collection import DynamicEmbeddingCollection
from nbdist.ps.tables.embedding import DynamicEmbedding
from nbdist.ps.tables.hashing import hash_strings
from nbdist.ps.tables.spec import TableFullError

__all__ = [
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "DynamicEmbeddingCollection",
    "TableFullError",
    "hash_strings",
]
