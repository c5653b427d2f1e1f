"""Hash tables that are filled once."""

from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ops.tables import DecimalText, FillTable, FixedTable, Lookup, OnlyBucket, TableSize

tf.reads(FillTable, "LookupTableImport", "LookupTableImportV2", "InitializeTable", "InitializeTableV2")
tf.reads(Lookup, "LookupTableFind", "LookupTableFindV2")
tf.reads(TableSize, "LookupTableSize", "LookupTableSizeV2")


@tf.views("HashTable", "HashTableV2")
def _table(n: Reading) -> View:
    n.ignore("use_node_name_sharing")
    container, name = n["container"], n["shared_name"] or (n["use_node_name_sharing"] and n.node.name)
    is_reference = n.node.op_type == "HashTable"
    return (FixedTable(n["key_dtype"], n["value_dtype"], (container, name) if name else None, is_reference),)


@tf.views("AsString")
def _as_string(n: Reading) -> View:
    require(n[0].dtype.is_integer, f"each runtime spells a {n[0].dtype} in its own way")
    return DecimalText(), n[0]


@tf.views("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")
def _hash(n: Reading) -> View:
    n.ignore("key")
    if n["num_buckets"] != 1:
        raise tf.unknown(n.node)
    return OnlyBucket(), n[0]
