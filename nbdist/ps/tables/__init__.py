"""Dynamic embeddings: tables keyed by raw ids, which grow as they train."""

from nbdist.ps.tables.bag import DynamicEmbeddingBag
from nbdist.ps.tables.embedding import DynamicEmbedding
from nbdist.ps.tables.hashing import hash_strings
from nbdist.ps.tables.spec import TableFullError

__all__ = ["DynamicEmbedding", "DynamicEmbeddingBag", "TableFullError", "hash_strings"]
