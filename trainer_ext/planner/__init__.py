"""Chooses a layout before a run starts.

It tries every data, sharding, expert and pipeline degree that divides the ranks, every tensor degree that fits in a
node, and every context degree that leaves a rank 8,192 tokens of a row. It combines them with the sharding stages,
sequence parallelism, 1 to 4 chunks, every registered schedule, micro-batches of 1 to 64 rows, and activation
checkpointing. It never offloads or quantizes unasked.

A layer is priced by running it on fake tensors, a collective as a ring over its slowest link less the computing that
overlaps it, and a step by simulating its schedule. The model is simpler than a run in these ways:

- It assumes AdamW, the default `amp_master_grad` and `fused_grad_accumulation`, and neither `torch_compile` nor
  `recompute`. It prices shared prefixes as if each row computed them. It leaves out loading data, evaluation and
  saving.
- It takes routing to be even, and prices experts at autocast's rate, though transformers multiplies fp32 ones in fp32.
- Under context parallelism, a layer runs on whole rows or is all split. Between stages only the hidden state counts.
- An encoder's and a decoder's rows have one length, and a tower counts by its weights alone. For encoder-decoders and
  layers that share keys it tries no sequence or context parallelism.
- An image model, or a layer that needs real values, cannot be traced. It then tries data parallelism and sharding
  only, sets half of the memory aside for activations, and says so.

In the code, `tracing` runs one layer and `profile` adds the rest of the model. `memory` and `timing` price one `Choice`
of layout, `search` finds the best, and `planning` and `auto` are the two ways in.
"""
