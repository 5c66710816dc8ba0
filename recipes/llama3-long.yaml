# Llama-3.1 8B on rows of 131,072 tokens, on 8 GPUs that share each row. Not run on GPUs; tested on a tiny model.
extends: llama2-7b
model_name_or_path: meta-llama/Llama-3.1-8B
max_length: 131072

context_parallel_degree: 8
gradient_accumulation_steps: 8  # a million tokens a step, on the one replica
