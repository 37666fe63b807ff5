"""speedtune's tables as they are at the newest migration."""

import sqlalchemy as sa

VERSION_TABLE = "speedtune_version"
"""speedtune tracks its revision in this table, apart from Optuna's own `alembic_version`."""
REVISIONS = ("0001",)
"""The revisions are listed here, oldest first, so that reading a store does not import Alembic."""

metadata = sa.MetaData()

results = sa.Table(
    "speedtune_results",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("request_key", sa.String(64), nullable=False, index=True),
    sa.Column("data_key", sa.String(64), nullable=False, index=True),
    sa.Column("record", sa.JSON, nullable=False),
)
