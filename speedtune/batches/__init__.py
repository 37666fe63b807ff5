"""A plan for how a setting makes its batches, and the code that carries each route out."""
