# Train LoRA adapters for SmolLM2-135M-Instruct to prefer chosen answers, with DPO.
extends: llama-lora
script: dpo.py
sample_data: pairs

beta: 0.1
learning_rate: 1e-4
