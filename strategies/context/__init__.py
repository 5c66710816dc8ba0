"""Context parallelism: between the first layer and the last, a rank holds one run of every row's tokens."""
