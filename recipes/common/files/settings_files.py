"""Find and read YAML settings. Values stay as they were typed, until their setting's type is known."""

from pathlib import Path
from typing import NamedTuple

import yaml

from recipes.common.files.decoding import TextFile
from recipes.common.mistakes import Mistake, did_you_mean

RECIPES_FOLDER = Path(__file__).parents[2]


class Entry(NamedTuple):
    node: yaml.Node
    path: Path
    place: str

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise Mistake(f"{self.place}: this setting takes one value, not a list or a mapping.")
        return self.node.value


def shipped_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in RECIPES_FOLDER.glob("*.yaml")))


def split_source(argv: list[str]) -> tuple[str | None, list[str]]:
    """A command line is an optional recipe name or YAML file, then flags."""
    return (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else (None, argv)


def find_settings(source: str, folder: Path = Path()) -> Path:
    recipes = shipped_recipes()
    name = source.lower().replace("_", "-")
    if name in recipes:
        return recipes[name]
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path
    if path.suffix.lower() in (".yaml", ".yml"):
        raise Mistake(f"{path} doesn't exist. Give the path of a YAML file, from {Path.cwd()}.")
    raise Mistake(f"There is no recipe named {source!r}.{did_you_mean(source, recipes)} Known: {', '.join(recipes)}.")


def read_settings(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Entry]:
    """A file's entries, over those of the recipe or file that it `extends`."""
    entries = _entries(path)
    if "extends" not in entries:
        return entries
    extends = entries.pop("extends")
    try:
        base = find_settings(extends.text(), path.parent)
    except Mistake as mistake:
        raise Mistake(f"{extends.place}: {mistake}") from None
    chain = (*extended_by, path.resolve())
    if base.resolve() in chain:
        raise Mistake(f"{extends.place}: `extends` goes round in a circle, back to {base}. Remove one link.")
    return read_settings(base, chain) | entries


def _entries(path: Path) -> dict[str, Entry]:
    file = TextFile(path)
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    lines = [text.replace("\xa0", " ").rstrip() for _, text in file.lines()]
    if lines and lines[0].startswith("```"):
        raise Mistake(f"{file.place(1)}: this is a Markdown code fence. Remove both ``` lines.")
    try:
        root = yaml.compose("\n".join(lines), Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # A scanner notices late, so the start of what it was reading is the line to look at.
        mark = (isinstance(error, yaml.scanner.ScannerError) and error.context_mark) or error.problem_mark
        line = min(mark.line if mark else 0, len(lines) - 1)
        raise Mistake(
            f"{file.place(line + 1)}: {lines[line][:60]!r} is not valid YAML ({error.problem}). "
            "Write `name: value` on each line, and indent with spaces."
        ) from None
    except yaml.YAMLError as error:
        raise Mistake(f"{path}: this is not valid YAML ({error}).") from None
    if not isinstance(root, yaml.MappingNode):
        raise Mistake(f"{path} has no settings. Write `name: value` on each line, as in `max_steps: 10`.")
    entries: dict[str, Entry] = {}
    for key, node in root.value:
        name = str(key.value).strip().lower().replace("-", "_")
        place = file.place(key.start_mark.line + 1)
        if name in entries:
            raise Mistake(f"{place}: {name} is set already ({entries[name].place}). Keep one of the two.")
        entries[name] = Entry(node, path, place)
    return entries
