from trainer_ext.cli._modules import start_module


def main(argv: list[str]) -> None:
    start_module("recipes.common.commands.show_rows", argv)
