"""Finding the tables that PostgreSQL could not show as they were when the transaction began.

A transaction takes its snapshot before it locks any table, and then finds tables by the newest catalog. So one that
was truncated, rewritten or swapped in between reads as empty, with no error.
"""

from sqlalchemy import Connection

# A SELECT on a catalog sees the snapshot, while pg_identify_object and pg_relation_filenode see the present.
# Our locks keep the present from changing, so a reload that still waits for them is not counted.
_RELOADED = """
WITH locked AS (
    SELECT relation, present.schema, present.name, present.identity
    FROM pg_catalog.pg_locks, pg_catalog.pg_identify_object('pg_catalog.pg_class'::regclass, relation, 0) present
    WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'relation'
        AND present.schema <> 'pg_catalog' AND present.type !~ 'index'
),
-- The partitions of each table and the query of each view, with the transaction that last tried to remove them.
parts AS (
    SELECT inhparent AS relation, xmax AS remover FROM pg_catalog.pg_inherits
    UNION ALL
    SELECT ev_class, xmax FROM pg_catalog.pg_rewrite
),
-- Rows hold 32 bits of a transaction's number, so the rest comes from the oldest one that the snapshot may miss.
removals AS (
    SELECT relation, oldest, age(mod(oldest, 1::bigint << 32)::text::xid)::bigint - age(remover) AS later_by
    FROM parts, pg_catalog.txid_snapshot_xmin(pg_catalog.txid_current_snapshot()) oldest
)
SELECT identity
FROM locked
LEFT JOIN pg_catalog.pg_class earlier ON earlier.oid = relation
LEFT JOIN pg_catalog.pg_namespace earlier_schema ON earlier_schema.oid = relnamespace
WHERE (nspname::text, relname::text, relfilenode)
    IS DISTINCT FROM (schema, name, coalesce(pg_catalog.pg_relation_filenode(relation), 0))
UNION
SELECT identity
FROM locked JOIN removals USING (relation)
WHERE CASE WHEN later_by >= 0 THEN pg_catalog.txid_status(oldest + later_by) = 'committed' END
ORDER BY identity
"""


def reloaded_tables(connection: Connection) -> list[str]:
    """Name the tables and views that the transaction has read, and that were replaced after its snapshot."""
    if connection.dialect.name != "postgresql":
        return []
    return list(connection.exec_driver_sql(_RELOADED).scalars())
