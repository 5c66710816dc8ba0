# QLoRA of Llama-3 70B on 2 GPUs of 48 GB: 4 bits, 2 stages. Not run on GPUs; tested on a tiny model.
extends: llama2-7b
script: lora.py
model_name_or_path: meta-llama/Meta-Llama-3-70B
max_length: 2048

quantization: nf4
lora_rank: 16
lora_alpha: 32
learning_rate: 1e-4

sharding: none
pipeline_parallel_degree: 2
gradient_accumulation_steps: 16  # 16 sequences a step, over 1 replica
