"""Tokenised `datasets` for a recipe. One rank writes them to the cache, and all ranks map that file."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import datasets
from datasets.arrow_writer import ArrowWriter
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase, TrainingArguments

from recipes.common.data.cache import cached_table
from recipes.common.data.first_row import print_first_row
from recipes.common.data.sources import Source, find_sources
from recipes.common.mistakes import Mistake
from recipes.common.models import load_config
from recipes.common.rows.columns import PlacedRow
from recipes.common.settings import Settings
from recipes.common.tally import Tally
from recipes.common.tokens import RowTokenizer, TokenSequence, tokenised
from recipes.common.tokens.loading import load_tokenizer
from recipes.common.tokens.packing import PACKABLE_MODEL_TYPES, collate, packed

_SHUFFLE_BUFFER = 1000


@dataclasses.dataclass
class Data:
    tokenizer: PreTrainedTokenizerBase
    train: datasets.Dataset | datasets.IterableDataset
    held_out: datasets.Dataset | None
    is_packed: bool
    stream_tally: Tally | None = None  # fills up during training
    collate: Callable = collate
    is_generated: bool = False  # the rows are prompts, and the trainer counts the tokens of its completions


def load_data(settings: Settings, args: TrainingArguments) -> Data:
    """Reads and checks the data. Call it before the model loads, so that a mistake costs seconds."""
    if settings.streaming and args.max_steps <= 0:
        raise Mistake("A stream has no known length. Set max_steps, or turn streaming off.")
    if not args.should_save:
        datasets.disable_progress_bars()
    train_source, held_out_source = find_sources(settings)
    settings = dataclasses.replace(settings, packing=_fit_to_model(settings, args))
    tokenizer = load_tokenizer(settings.model_name_or_path, settings.chat_template, settings.trust_remote_code)
    builder = _Builder(settings, args, tokenizer)

    stream_tally = Tally() if settings.streaming else None
    if stream_tally is not None:
        train = builder.streamed(train_source, stream_tally)
    elif (train := builder.cached("Training", train_source)) is None:
        raise _nothing_left(train_source)
    held_out = None
    if held_out_source:
        held_out = (builder.in_memory if settings.streaming else builder.cached)("Held out", held_out_source)
    if args.should_save:
        print_first_row(train_source, RowTokenizer(tokenizer, settings.max_length))
    return Data(tokenizer, train, held_out, bool(settings.packing), stream_tally)


def _nothing_left(source: Source, *reasons: str) -> Mistake:
    return Mistake(
        "\n  ".join([f"{source.name} leaves nothing to train on. Raise max_length, or check the rows.", *reasons])
    )


def _fit_to_model(settings: Settings, args: TrainingArguments) -> bool:
    """Checks the length against the model's configuration, and says whether to pack."""
    config = load_config(settings)
    is_known = type(config).__module__.startswith("transformers.")  # remote code may take a known type's name
    if is_known and config.model_type in PACKABLE_MODEL_TYPES and not args.use_cache:
        return settings.packing is not False
    if settings.packing:
        cause = "With use_cache" if args.use_cache else f"In a {config.model_type} model"
        raise Mistake(f"{cause}, packed documents may attend to each other. Set packing to false.")
    return False


@dataclasses.dataclass
class _Builder:
    settings: Settings
    args: TrainingArguments
    tokenizer: PreTrainedTokenizerBase

    def streamed(self, source: Source, tally: Tally) -> datasets.IterableDataset:
        # Wrong columns, and a stream with nothing to learn, show now, before the model loads.
        start = Tally()
        if next(tokenised(source.rows(start), self.tokenizer, self.settings.max_length, start), None) is None:
            raise _nothing_left(source, *start.lines())

        def generate() -> Iterator[TokenSequence]:
            return self._sequences(source.rows(tally), tally)

        stream = datasets.IterableDataset.from_generator(generate, features=self._features())
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return stream.shuffle(seed=seed, buffer_size=_SHUFFLE_BUFFER)

    def cached(self, title: str, source: Source) -> datasets.Dataset | None:
        """None where no sequence is left."""
        folder = Path(datasets.config.HF_DATASETS_CACHE, "trainer-ext", self._fingerprint(title, source))
        table, summary = cached_table(folder, lambda path: self._write(source, path))
        self._report(title, source, Tally(**summary["tally"]), summary["num_tokens"], summary["num_sequences"])
        return datasets.Dataset.from_file(str(table)) if summary["num_sequences"] else None

    def in_memory(self, title: str, source: Source) -> datasets.Dataset | None:
        """For the few held-out rows of a stream, which has no version to key a cache by."""
        tally = Tally()
        sequences = list(self._sequences(source.rows(tally), tally))
        self._report(title, source, tally, sum(len(each["input_ids"]) for each in sequences), len(sequences))
        return datasets.Dataset.from_list(sequences, features=self._features()) if sequences else None

    def _report(self, title: str, source: Source, tally: Tally, num_tokens: int, num_sequences: int) -> None:
        if self.args.should_save:
            sizes = f"{num_tokens:,} tokens in {num_sequences:,} sequences"
            print(f"{title}: {tally.num_rows:,} rows of {source.name}, {sizes}", *tally.lines(), sep="\n  ")

    def _write(self, source: Source, table: Path) -> dict:
        tally = Tally()
        num_tokens = 0
        rows = tqdm(
            source.rows(tally),
            "Tokenising",
            unit=" rows",
            leave=False,
            delay=1,
            disable=self.args.disable_tqdm,
        )
        with rows, ArrowWriter(features=self._features(), path=str(table), writer_batch_size=256) as writer:
            for sequence in self._sequences(rows, tally):
                writer.write(sequence)
                num_tokens += len(sequence["input_ids"])
            num_sequences, _ = writer.finalize()
        return {"tally": dataclasses.asdict(tally), "num_tokens": num_tokens, "num_sequences": num_sequences}

    def _sequences(self, rows: Iterable[PlacedRow], tally: Tally) -> Iterator[TokenSequence]:
        sequences = tokenised(rows, self.tokenizer, self.settings.max_length, tally)
        return packed(sequences, self.settings.max_length) if self.settings.packing else sequences

    def _features(self) -> datasets.Features:
        names = ["input_ids", "labels", *(["position_ids"] if self.settings.packing else [])]
        return datasets.Features({name: datasets.List(datasets.Value("int32")) for name in names})

    def _fingerprint(self, title: str, source: Source) -> str:
        settings = [getattr(self.settings, field.name) for field in dataclasses.fields(Settings)]
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        tokenizer = (vocabulary, self.tokenizer.chat_template, self.tokenizer.special_tokens_map)
        code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
        return hashlib.sha256(repr((title, source.version, settings, tokenizer, code)).encode()).hexdigest()[:32]
