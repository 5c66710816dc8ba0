"""Data parallelism: replicas that see different micro-batches and sum their gradients.

The sharding stages run on FSDP2, which needs care in these places:

- It reduces when dX ends, so after a deferred dW we run its post-backward again (`compat.py`).
- A tied weight wrapped with each of two chunks would become two weights, so it gets a part of its own. So does an
  untied head, which halves the largest buffers of the collectives.
- Replicas may use different parameters, so unused ones are reduced as zeros. One all-reduce of flags a step then resets
  to None every gradient that no rank produced, or AdamW would decay a weight that the upstream `Trainer` leaves alone.
- Replicas may skip different layers (`order.py`), and a unit's weights must have one dtype (`parts.py`).
- Parameters that share their memory stay whole, since both updates must land in the same numbers (`at_rest.py`).
"""
