"""The base classes through which `AutoParallelTrainer` saves and resumes. Each builds on those before it:

model_saving, divergence, data_position, saving, resuming.
"""
