"""One SQLite file, with speedtune's results beside Optuna's studies."""
