"""Shards the batches that one process would see over the replicas."""
