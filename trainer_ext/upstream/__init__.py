"""The only package that names private parts of transformers, accelerate, peft and TRL, or knows their versions.

`parts.py` lists those parts, and `checks.py` looks at them before a feature that needs one is used.
"""
