"""The plan for how a setting makes its batches, and a batcher that implements each route."""
