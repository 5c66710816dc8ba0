# Train LoRA adapters for Qwen3-0.6B on chat, with loss on the answers only.
extends: llama-lora
model_name_or_path: Qwen/Qwen3-0.6B
learning_rate: 2e-4
