"""Deals the batches that one process would see to the replicas."""
