# Train LoRA adapters for SmolLM2-135M to add two numbers, with GRPO and a reward that checks the sum.
extends: llama
script: grpo.py

num_generations: 8
max_completion_length: 4
per_device_train_batch_size: 16  # completions
gradient_accumulation_steps: 1
per_device_eval_batch_size: 32
learning_rate: 3e-4
