# Qwen3-30B-A3B on 8 GPUs of 80 GB, each with 16 of a layer's 128 experts. Not run on GPUs; tested on a tiny model.
# The experts multiply in fp32, which --tf32 true puts on the tensor cores. With --dtype bfloat16 --offload none they get
# transformers' fast grouped kernel and all state fits, but small updates are rounded away.
extends: llama2-7b
model_name_or_path: Qwen/Qwen3-30B-A3B

expert_parallel_degree: 8
sharding: stage2  # for the other weights, which are a twentieth of the model
per_device_train_batch_size: 4
gradient_accumulation_steps: 2  # 64 sequences a step, over 8 replicas
offload: optimizer  # 29 GiB of host memory for each GPU
learning_rate: 1e-5
