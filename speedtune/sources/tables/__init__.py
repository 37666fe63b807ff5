"""Data in rows and named columns: shards, Parquet, Arrow, Zarr and N5."""
