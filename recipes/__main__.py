"""`python -m recipes RECIPE [flags]` runs the script that a recipe's settings name."""

import runpy
import sys
from pathlib import Path

from recipes.common.files.settings_files import RECIPES_FOLDER, find_settings, read_settings, split_source
from recipes.common.mistakes import Mistake, plain_errors


def find_script(source: str | None) -> Path:
    entry = read_settings(find_settings(source)).get("script") if source else None
    if entry is None:
        return RECIPES_FOLDER / "finetune.py"
    for folder in (entry.path.parent, RECIPES_FOLDER):
        if (folder / entry.text()).is_file():
            return folder / entry.text()
    raise Mistake(
        f"{entry.place}: there is no script {entry.text()!r}. "
        "Name finetune.py, lora.py, dpo.py, grpo.py, or a script of your own beside this file."
    )


if __name__ == "__main__":
    with plain_errors():
        script = find_script(split_source(sys.argv[1:])[0])
    if script.parent != RECIPES_FOLDER:
        sys.path.insert(0, str(script.parent))  # as under `python script.py`
    runpy.run_path(str(script), run_name="__main__")
