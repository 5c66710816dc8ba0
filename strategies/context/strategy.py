"""Context parallelism: each rank holds a slice of every row's tokens, and all the weights.

Attention and gated delta layers trade tokens for heads with an all-to-all, and back. Any other module that mixes
tokens runs on gathered rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from strategies.context import masks
from strategies.context.access import Access
from strategies.context.attention import Ulysses
from strategies.context.delta import DeltaByHeads, can_split_heads
from strategies.context.exchange import Exchange
from strategies.context.mixers import TOLERANCE, MixerFinder, TokenMixers, sample
from strategies.context.rows import RowCutter
from strategies.context.tiles import TiledForward
from strategies.layers.fused_modules import kind_of
from strategies.layers.rank_dropout import OwnDropout
from strategies.mesh.attention_heads import split_heads
from strategies.mesh.collectives import Group
from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.modules.dropouts import Dropouts
from strategies.modules.experts import find_experts
from strategies.modules.layer_hooks import restore_order
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, hidden_input, with_hidden_input
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients
from strategies.refusal import Refusal
from strategies.strategy import SplitModel, Strategy
from strategies.trials.harness import Failure, attempt, gradients_of, is_close, run_trial


class ContextParallel(Strategy):
    axis = "context"

    def __init__(
        self,
        structure: ModelStructure,
        layout: Layout,
        light_copy: Callable[[], nn.Module],
        access: Callable[[ModelStructure], Access],
        *,
        has_sequence_parallel: bool,
    ) -> None:
        """`light_copy` gives a model for trials, which runs one layer of each kind."""
        super().__init__()
        self.structure = structure
        self.access = access
        self.has_sequence_parallel = has_sequence_parallel
        self.mixing = TokenMixers()
        self.by_heads = set[str]()
        name = type(structure.core).__name__
        found = attempt(lambda: self._find_mixers(light_copy))
        if isinstance(found, Failure):
            self.problems.append(f"Context parallelism cannot split the rows of {name}: {found.reason}.")
            return
        self.mixing = found
        module = structure.core.get_submodule
        self.by_heads = {
            each for each in self.mixing.mixers if can_split_heads(module(each), layout.context * layout.tensor)
        }
        shares = (share for heads in self.mixing.attentions.values() for share in split_heads(*heads, layout.tensor))
        fewest = min((len(share.query) for share in shares), default=layout.context)
        if fewest < layout.context:
            where = " on a tensor rank" if layout.tensor > 1 else ""
            self.problems.append(
                f"context_parallel_degree={layout.context} needs an attention head for each rank, and {name} has "
                f"{fewest}{where}. Lower it, and give the other ranks to sharding."
            )
        if has_sequence_parallel and self.mixing.mixers:
            self.problems.append(
                f"{self._kinds(self.mixing.mixers)} of {name} would need the tokens that sequence_parallel splits "
                "further. Set sequence_parallel=False."
            )

    def apply(self, split: SplitModel) -> None:
        topology = split.placements.topology
        # A communicator of its own, since ranks whose tokens chose other experts may reduce gradients at other moments.
        group = topology.along([self.axis], thread=self.axis)
        if topology.cpu_world.size > 1:  # a dry run has nobody to compare with
            self._confirm(topology, group)
        self._cutter = self._cut_rows(
            split.structure, group, split.state, split.dropouts, topology.device, masks.TILE_ELEMENTS, split.patches
        )
        split.call_contexts.append(self._cutter.active)
        if self.has_sequence_parallel or split.state.uses_operators:  # tiles would save nothing
            return
        names = {module: name for name, module in split.structure.core.named_modules()}
        for layer in split.structure.layers:
            for block in layer.children():
                # Ranks that share experts must call them equally often, and their numbers of tiles may differ.
                is_shared = topology.layout.expert > 1 and find_experts(block)
                if names[block] in self.mixing.blocks and "forward" not in vars(block) and not is_shared:
                    tiled = TiledForward(block, layer, split.state.whole)
                    split.patches.set(block, "forward", tiled, "long rows run in tiles")

    def finish(self, split: SplitModel) -> None:
        restore_order(split.structure.layers)
        self._cutter.split_tail([split.structure.core.get_submodule(name) for name in self.mixing.tail])

    def regions(self) -> dict[nn.Module, set[nn.Module]]:
        regions = {layer: set(layer.modules()) for layer in self.structure.layers}
        return regions | {self._cutter.owner: self.structure.after_layers}

    def describe(self) -> str | None:
        gathered = self.mixing.mixers - self.by_heads
        return f"{self._kinds(gathered)} on gathered rows" if gathered else None

    def _find_mixers(self, light_copy: Callable[[], nn.Module]) -> TokenMixers | Failure:
        structure = self.structure
        if len(structure.stacks) != 1 or getattr(structure.config, "is_encoder_decoder", False):
            raise Refusal("it is not one stack of layers")
        if getattr(structure.core, "main_input_name", None) != "input_ids" or structure.config is None:
            raise Refusal("its input is not text")
        light = ModelStructure.of(light_copy())
        if len(light.stacks) != 1:
            raise Refusal("its layers are not alike")
        self._light = ModelStructure.of(light_copy())  # for `_confirm`, made while the model is still unsplit
        device = next(light.model.parameters()).device
        found = run_trial(MixerFinder(light, self.access(light), device).run, device, has_gradients=False)
        return found if isinstance(found, Failure) else _for_all_layers(found, structure)

    def _kinds(self, names: set[str]) -> str:
        return ", ".join(sorted({type(self.structure.core.get_submodule(name)).__name__ for name in names}))

    def _cut_rows(
        self,
        structure: ModelStructure,
        group: Group,
        state: LayerState,
        dropouts: Dropouts,
        device: torch.device,
        tile_elements: int,
        patches: Patches,
    ) -> RowCutter:
        mixing = self.mixing
        module = structure.core.get_submodule
        access = self.access(structure)
        exchange = Exchange(group, state)
        dropout = OwnDropout(group, device, dropouts)
        mask_tile = tile_elements if mixing.attentions else None
        cutter = RowCutter(structure, mixing.dim, exchange, access, dropout, mask_tile, patches)
        for name in mixing.attentions:
            access.route_attention(module(name), Ulysses(exchange), patches)
        for name in mixing.mixers:
            if name in self.by_heads:
                patches.set(
                    module(name), "forward", DeltaByHeads(module(name), exchange), "it runs on this rank's heads"
                )
            else:
                cutter.gather_for(module(name))
        return cutter

    def _confirm(self, topology: Topology, group: Group) -> None:
        """Runs the light copy on split rows, over the real group, and refuses unless that matches whole rows.

        Every rank compares, since a state that wrongly restarts at each slice still gives the first rank right results.
        """
        light = self._light
        del self._light
        device = topology.device
        inputs = sample(2, device, 4 * group.size + 15)
        state = LayerState(WeightGradients(is_fused=False))

        def compare() -> None:
            want = _results(light, inputs)
            cutter = self._cut_rows(light, group, state, Dropouts([]), device, 256, Patches())
            cutter.split_tail([light.core.get_submodule(each) for each in self.mixing.tail])
            with cutter.active():
                got = _results(light, inputs)
            if not all(is_close(*pair, TOLERANCE) for pair in zip(got, want, strict=True)):
                raise Refusal("a trial gave other outputs or gradients than whole rows do")

        for outcome in topology.cpu_world.all_gather_object(run_trial(compare, device)):
            if isinstance(outcome, Failure):
                raise Refusal(
                    f"Context parallelism cannot split the rows of {type(self.structure.core).__name__}: "
                    f"{outcome.reason}. Leave context_parallel_degree out; sharding with "
                    "activation_checkpointing=True saves memory too."
                )


def _results(light: ModelStructure, inputs: dict[str, Any]) -> list[Tensor]:
    """The last hidden state, and its gradient at the first layer."""
    leaves = []

    def detach(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves.append(hidden_input(args, kwargs).detach().requires_grad_())
        return with_hidden_input(args, kwargs, leaves[0].clone())

    with light.layers[0].register_forward_pre_hook(detach, with_kwargs=True, prepend=True):
        hidden = light.base(**inputs)[0].clone()
    return [hidden, *gradients_of([hidden.sin().sum()], leaves)]


def _for_all_layers(mixing: TokenMixers, structure: ModelStructure) -> TokenMixers:
    """The trial ran the first layer of each kind. This extends what it found to the others."""
    names = {module: name for name, module in structure.core.named_modules()}
    firsts: dict[Any, str] = {}
    twins: dict[str, str] = {}
    for layer in structure.layers:
        first = firsts.setdefault(kind_of(layer), names[layer])
        twins |= {
            f"{names[layer]}.{name}".rstrip("."): f"{first}.{name}".rstrip(".") for name, _ in layer.named_modules()
        }
    return TokenMixers(
        mixing.dim,
        {name: mixing.attentions[twin] for name, twin in twins.items() if twin in mixing.attentions},
        {name for name, twin in twins.items() if twin in mixing.mixers},
        {name for name, twin in twins.items() if twin in mixing.blocks},
        mixing.tail,
    )
