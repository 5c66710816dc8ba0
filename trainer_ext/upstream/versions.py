"""The releases that the tests have run on. Any other is checked by a training step: see training/step_check.py."""

import importlib

TESTED = {
    "transformers": ("5.17.0", "5.22.2", "5.27.1"),
    "accelerate": ("1.12.0", "1.15.0", "1.16.0"),
}


def version_of(library: str) -> str:
    return importlib.import_module(library).__version__


def are_tested() -> bool:
    return all(version_of(library) in releases for library, releases in TESTED.items())


def installed() -> str:
    return " and ".join(f"{library} {version_of(library)}" for library in TESTED)


def advice() -> str:
    spans = " and ".join(f"{library} {each[0]} to {each[-1]}" for library, each in TESTED.items())
    return f"Upgrade trainer-ext, or install versions that it was tested with: {spans}."
