"""The parts of `trainer-ext data`, `recipes` and `check` that know recipes. The command starts each as a program."""
