"""Decides whether a model's layers skip padding and share prefixes, and says why not."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from strategies.mesh.collectives import Group
from strategies.modules.dropouts import Dropouts
from strategies.modules.known_code import is_known_function, unknown_modules
from strategies.modules.outline import all_modules
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.refusal import Refusal
from strategies.tensors.token_map import TokenMap
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.fast_paths.attention_functions import is_flash
from trainer_ext.model.fast_paths.readers import Reader
from trainer_ext.model.fast_paths.token_mapper import Shortcuts, TokenMapper
from trainer_ext.model.fast_paths.token_trial import TokenVerdict

_INSIST = "skip_padding=True turns it on"


def wants_to_skip(skip_padding: bool | None, reader: Reader) -> bool:
    """Whether padding is skipped in a model that allows it."""
    return reader not in (Reader.USERS_CODE, Reader.EVERY_POSITION) if skip_padding is None else skip_padding


class CodeVerdicts(Protocol):
    """What `UserCode` says of a model."""

    is_present: bool
    sees_masks: bool
    sees_padding: str | None

    def refresh(self) -> None: ...


class TokenShortcuts:
    """For the trained model, or a frozen one. Whoever calls `active` refreshes `code` first."""

    def __init__(
        self,
        structure: ModelStructure,
        tokens: TokenMap,
        verdict: TokenVerdict,
        code: CodeVerdicts,
        options: ParallelOptions,
    ) -> None:
        self.structure = structure
        self.verdict = verdict
        self.code = code
        self.skip_padding = options.skip_padding
        self.share_prefixes = options.share_prefixes
        self.mapper = TokenMapper(structure, tokens)
        self._dropouts = Dropouts([structure.model])

    def why_padding_stays(self, reader: Reader) -> str | None:
        if self.skip_padding is False:
            return "skip_padding is False"
        if self.verdict.layers or self.skip_padding:
            return self.verdict.layers
        if reader is Reader.USERS_CODE:
            return f"your loss may read padded positions; {_INSIST}"
        if reader is Reader.EVERY_POSITION:
            return f"the trainer logs a mean over padded positions too; {_INSIST}"
        if self.verdict.loss and (reader is Reader.MODELS_LOSS or self.mapper.is_classifier):
            return self.verdict.loss
        if reader is Reader.MODELS_LOSS and self.mapper.is_classifier:
            return f"its loss is not a language model's; {_INSIST}"
        if self.code.sees_padding:
            return f"{self.code.sees_padding} may read it; {_INSIST}"
        return None

    def is_meant_to_skip(self, reader: Reader) -> bool:
        """But for a user's code in the model. So all ranks get the same answer, whatever hooks one of them has."""
        return not self.verdict.layers and wants_to_skip(self.skip_padding, reader)

    def why_prefixes_repeat(self, reader: Reader, is_training: bool = True) -> str | None:
        return self._why_not_to_look(reader) or self._why_tokens_differ(is_training)

    def gains_from_other_batches(self, reader: Reader) -> bool:
        """Whether rows would share more if they changed micro-batches, and would each get the same outputs there."""
        # Such rotary tables depend on the length of the batch.
        kinds = " ".join(str(vars(module).get("rope_type")) for module in all_modules(self.structure.model))
        depends_on_batch = "dynamic" in kinds or "longrope" in kinds
        return reader is Reader.ANY_OUTPUT and not depends_on_batch and self.why_prefixes_repeat(reader) is None

    def require_sharing(self, reader: Reader, world: Group) -> None:
        """As training begins, when a trainer has turned dropout off, or put noise on the embeddings. Collective."""
        reasons = world.all_gather_object(self.why_prefixes_repeat(reader)) if self.share_prefixes else []
        if reason := next(filter(None, reasons), None):
            name = type(self.structure.core).__name__
            raise Refusal(f"share_prefixes=True cannot keep the result of {name}: {reason}. Leave it out.")

    @contextlib.contextmanager
    def active(self, reader: Reader, describes_masks: bool = False, returns_outputs: bool = False) -> Iterator[None]:
        """`describes_masks`: also where no token is left out. `returns_outputs`: the user gets them, as predictions."""
        shortcuts = self._choose(reader, returns_outputs)
        is_of_use = describes_masks or shortcuts.reader is not None or shortcuts.may_share is not None
        with Patches() as patches:
            if reader is Reader.NEXT_TOKENS and shortcuts.reader and not returns_outputs:
                patches.set(self.structure.config, "use_cache", False, "a teacher's cache is never read")
            with (self.mapper.active if is_of_use and self._can_map() else self.mapper.using)(shortcuts):
                yield

    def _can_map(self) -> bool:
        own = self.mapper.own_attention
        if self.verdict.attention or (self.code.sees_masks and not self.skip_padding):
            return False
        if own == "sdpa" or not is_flash(own):
            return own == "sdpa"
        functions = ALL_ATTENTION_FUNCTIONS.get(own), ALL_MASK_ATTENTION_FUNCTIONS.get(own)
        return all(each is not None and is_known_function(each) for each in functions)

    def _choose(self, reader: Reader, returns_outputs: bool) -> Shortcuts:
        skips = self.why_padding_stays(reader) is None
        if returns_outputs and (reader is Reader.USERS_CODE or not skips):
            return Shortcuts()

        def may_share() -> bool:
            # A user's loss may have hooked or patched the model since its code was judged.
            has_changed = reader is Reader.USERS_CODE and unknown_modules(self.structure.model)
            return not has_changed and self._why_tokens_differ(None) is None

        reads = Reader.ANY_OUTPUT if returns_outputs else Reader.NEXT_TOKENS if self.skip_padding else reader
        looks = self._why_not_to_look(reader) is None
        return Shortcuts(reads if skips else None, may_share if looks else None, not self.verdict.routers)

    def _why_not_to_look(self, reader: Reader) -> str | None:
        if self.share_prefixes is False:
            return "share_prefixes is False"
        if self.verdict.prefixes:
            return self.verdict.prefixes
        if self.code.is_present or self.code.sees_padding:
            return f"{self.code.sees_padding or 'your code on the embeddings'} may treat rows differently"
        is_wanted = self.share_prefixes or (reader is Reader.EVERY_POSITION and self.skip_padding is None)
        return None if is_wanted or self.why_padding_stays(reader) is None else "padding is computed"

    def _why_tokens_differ(self, is_training: bool | None) -> str | None:
        """None stands for each module's own mode."""

        def is_on(module: object) -> bool:
            return getattr(module, "training", True) if is_training is None else is_training

        if any(is_on(module) for module, name in self._dropouts.rates if getattr(module, name)):
            return "dropout draws a mask for each row"
        embedding = self.structure.embedding_and_head[0]
        if embedding is not None and hasattr(embedding, "neftune_noise_alpha") and is_on(embedding):
            return "NEFTune adds noise to each row"
        return None
