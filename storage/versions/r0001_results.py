"""The table of results."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "speedtune_results",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("request_key", sa.String(64), nullable=False, index=True),
        sa.Column("data_key", sa.String(64), nullable=False, index=True),
        sa.Column("record", sa.JSON, nullable=False),
    )
