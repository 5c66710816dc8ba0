"""`trainer-ext recipes`: list the recipes, or print one's settings to start a file of your own."""

import argparse

from recipes.common.files.settings_files import RECIPES_FOLDER, find_settings, shipped_recipes
from recipes.common.mistakes import plain_errors


def main() -> None:
    parser = argparse.ArgumentParser(prog="trainer-ext recipes", description="List the recipes.")
    parser.add_argument("name", nargs="?", help="print this recipe's settings instead")
    if name := parser.parse_args().name:
        print(find_settings(name).read_text(encoding="utf-8"), end="")
        return
    for name, path in shipped_recipes().items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<18}{summary}")
    print(f"\nTheir scripts and settings are in {RECIPES_FOLDER}")


if __name__ == "__main__":
    with plain_errors():
        main()
