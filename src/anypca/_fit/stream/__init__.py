"""Batches that are seen once: their moments are merged, and solved on demand."""
