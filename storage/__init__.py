"""Alembic migrations of the tables that speedtune keeps beside Optuna's."""
