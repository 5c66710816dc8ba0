"""What setup.cfg declares, against what the code imports."""

import ast
import configparser
import importlib.metadata
import sys

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ranks import ROOT

PACKAGES = ["trainer_ext", "strategies", "recipes"]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def declared(lines):
    return {canonicalize_name(Requirement(line).name) for line in lines.splitlines() if line}


def imported():
    modules = set()
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    modules -= {*sys.stdlib_module_names, *PACKAGES, "_typeshed"}
    homes = importlib.metadata.packages_distributions()
    return {canonicalize_name(homes.get(module, [module])[0]) for module in modules}


def test_all_that_is_imported_is_declared_and_all_that_is_required_is_imported():
    required = declared(SETUP["options"]["install_requires"])
    extras = [lines for name, lines in SETUP["options.extras_require"].items() if name not in ("test", "docs")]
    used = imported()
    assert used - required - declared("\n".join(extras)) == set()
    assert required - used == set()


def test_a_wheel_takes_every_file_of_the_packages():
    """`find:` passes over a folder without `__init__.py`, which an editable install would still import."""
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            assert (path.parent / "__init__.py").exists(), path
            assert path.suffix == ".py" or (path.parent == ROOT / "recipes" and path.suffix == ".yaml"), path
