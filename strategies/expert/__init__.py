"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them."""
