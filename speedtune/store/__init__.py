"""The store: a SQLite file or PostgreSQL database that holds speedtune's results beside Optuna's studies."""
