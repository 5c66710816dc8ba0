"""Context parallelism: attention and gated delta layers are split by heads, and all else by tokens."""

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
from strategies.modules.stack import ModelStructure, hidden_input, with_hidden_input
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients
from strategies.refusal import Refusal, refuse
from strategies.strategy import SplitModel, Strategy
from strategies.trials.harness import is_close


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
        self.survey = TokenMixers()
        self.by_heads = set[str]()
        name = type(structure.core).__name__
        try:
            if len(structure.stacks) != 1 or getattr(structure.config, "is_encoder_decoder", False):
                raise Refusal("it is not one stack of layers")
            if getattr(structure.core, "main_input_name", None) != "input_ids":
                raise Refusal("its input is not text")
            surveyed = ModelStructure.of(light_copy())
            self._light = ModelStructure.of(light_copy())
            device = next(surveyed.model.parameters()).device
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self.survey = _for_all_layers(MixerFinder(surveyed, access(surveyed), device).run(), structure)
        except Exception as error:  # the model's own code may raise anything
            cause = error if isinstance(error, Refusal) else f"a trial forward failed with {error!r}"
            self.problems.append(f"Context parallelism cannot split the rows of {name}: {cause}.")
            return
        module = structure.core.get_submodule
        self.by_heads = {
            each for each in self.survey.mixers if can_split_heads(module(each), layout.context * layout.tensor)
        }
        shares = (share for heads in self.survey.attentions.values() for share in split_heads(*heads, layout.tensor))
        if (fewest := min((len(share.query) for share in shares), default=layout.context)) < layout.context:
            self.problems.append(
                f"context_parallel_degree={layout.context} needs an attention head for each rank, and {name} has "
                f"{fewest}{' on a tensor rank' * (layout.tensor > 1)}. Lower it, and give the other ranks to sharding."
            )
        if has_sequence_parallel and self.survey.mixers:
            self.problems.append(
                f"{self._kinds(self.survey.mixers)} of {name} would need the tokens that sequence_parallel splits "
                "further. Set sequence_parallel=False."
            )

    def apply(self, split: SplitModel) -> None:
        topology = split.placements.topology
        # Of its own, since ranks whose tokens chose other experts may reduce gradients at other moments.
        group = topology.along([self.axis], thread=self.axis)
        if topology.cpu_world.size > 1:  # a dry run has nobody to compare with
            self._confirm(topology, group)
        self._cutter = self._cut_rows(
            split.structure, group, split.state, split.dropouts, topology.device, masks.TILE_ELEMENTS
        )
        split.call_contexts.append(self._cutter.active)
        if self.has_sequence_parallel or split.state.uses_operators:  # tiles would save nothing
            return
        names = {module: name for name, module in split.structure.core.named_modules()}
        for layer in split.structure.layers:
            for block in layer.children():
                # Ranks that share experts must call them equally often, and their numbers of tiles may differ.
                is_shared = topology.layout.expert > 1 and find_experts(block)
                if names[block] in self.survey.blocks and "forward" not in vars(block) and not is_shared:
                    block.forward = TiledForward(block, layer)  # type: ignore[assignment]

    def finish(self, split: SplitModel) -> None:
        self._cutter.close_layers([split.structure.core.get_submodule(name) for name in self.survey.tail])

    def describe(self) -> str | None:
        gathered = self.survey.mixers - self.by_heads
        return f"{self._kinds(gathered)} on gathered rows" if gathered else None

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
    ) -> RowCutter:
        survey = self.survey
        module = structure.core.get_submodule
        access = self.access(structure)
        exchange = Exchange(group, state)
        dropout = OwnDropout(group, device, dropouts)
        cutter = RowCutter(
            structure.layers, survey.dim, exchange, access, dropout, tile_elements if survey.attentions else None
        )
        for name in survey.attentions:
            access.route_attention(module(name), Ulysses(exchange))
        for name in survey.mixers:
            if name in self.by_heads:
                module(name).forward = DeltaByHeads(module(name), exchange)
            else:
                cutter.gather_for(module(name))
        return cutter

    def _confirm(self, topology: Topology, group: Group) -> None:
        """On every rank, since where state restarts at each cut, the first rank's results are right."""
        light = self._light
        device = topology.device
        name = type(self.structure.core).__name__
        inputs = sample(2, device, 4 * group.size + 15)
        state = LayerState(WeightGradients(is_fused=False))
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            want = _results(light, inputs)
            cutter = self._cut_rows(light, group, state, Dropouts([]), device, tile_elements=256)
            cutter.close_layers([light.core.get_submodule(each) for each in self.survey.tail])
            try:
                with cutter.active():
                    got = _results(light, inputs)
                is_alike = all(is_close(*pair, TOLERANCE) for pair in zip(got, want, strict=True))
                outcome = None if is_alike else "gave other outputs or gradients than whole rows do"
            except Exception as error:  # the model's own code, on all ranks alike
                outcome = f"raised {error!r}"
        del self._light
        outcomes = filter(None, topology.cpu_world.all_gather_object(outcome))
        refuse(
            f"A trial of {name} on rows that are cut {each}. Leave context_parallel_degree out; sharding with "
            "activation_checkpointing=True saves memory too."
            for each in list(outcomes)[:1]
        )


def _results(light: ModelStructure, inputs: dict[str, Any]) -> list[Tensor]:
    """The last hidden state, and its gradient at the first layer."""
    leaves = []

    def detach(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves.append(hidden_input(args, kwargs).detach().requires_grad_())
        return with_hidden_input(args, kwargs, leaves[0].clone())

    with light.layers[0].register_forward_pre_hook(detach, with_kwargs=True, prepend=True):
        hidden = light.base(**inputs)[0].clone()
    return [hidden, *torch.autograd.grad(hidden.sin().sum(), leaves)]


def _for_all_layers(survey: TokenMixers, structure: ModelStructure) -> TokenMixers:
    """The trial ran the first layer of each kind."""
    names = {module: name for name, module in structure.core.named_modules()}
    firsts: dict[Any, str] = {}
    twins: dict[str, str] = {}
    for layer in structure.layers:
        first = firsts.setdefault(kind_of(layer), names[layer])
        twins |= {
            f"{names[layer]}.{name}".rstrip("."): f"{first}.{name}".rstrip(".") for name, _ in layer.named_modules()
        }
    return TokenMixers(
        survey.dim,
        {name: survey.attentions[twin] for name, twin in twins.items() if twin in survey.attentions},
        {name for name, twin in twins.items() if twin in survey.mixers},
        {name for name, twin in twins.items() if twin in survey.blocks},
        survey.tail,
    )
