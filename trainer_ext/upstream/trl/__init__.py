"""What TRL's trainers need on a layout, a subject to a file. `trl_rules.py` says which trainer needs which."""
