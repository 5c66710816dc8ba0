"""Every run prints its first row as the model will learn it, since a wrong mask shows nowhere in the loss."""

import itertools
import sys

from recipes.common.data.sources import Source
from recipes.common.printing import printable
from recipes.common.tally import Tally
from recipes.common.tokens import RowTokenizer
from recipes.common.tokens.preview import Preview

_MAX_SEQUENCES = 3
_MAX_RUN_CHARACTERS = 600


def print_first_row(source: Source, rows: RowTokenizer) -> None:
    preview = Preview(rows.tokenizer, sys.stdout)
    for place, row in source.rows(Tally()):
        if titled := list(itertools.islice(rows.titled_sequences(place, row, Tally()), _MAX_SEQUENCES)):
            print(f"The first row; {preview.legend()}:")
            for title, sequence in titled:
                print(f"--- {printable(title)}", preview.text(sequence, _MAX_RUN_CHARACTERS), sep="\n")
            print("---")
            return
