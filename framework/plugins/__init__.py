"""The hooks, and the installed plugins and backends."""
