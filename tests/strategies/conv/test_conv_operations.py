"""Single layers and torch functions on strips, on real ranks, against the same call on the whole map."""

import copy
import random
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from strategies import registry
from strategies.conv.columns import WidthGroup
from strategies.conv.strip import Strip, make_full
from strategies.mesh.collectives import Group
from strategies.refusal import Refusal


def join():
    """A group of all ranks but the first, in reverse, so that no rank's place in it is its global rank."""
    dist.init_process_group("gloo")
    torch.set_default_dtype(torch.float64)
    members = dist.new_group(list(range(dist.get_world_size()))[:0:-1], sort_ranks=False)
    return Group(members) if dist.get_rank() else None


def on_group(size, check):
    def run():
        group = join()
        return group and check(group)

    return run_ranks(size + 1, run)[1:]


def differentiate(function, inputs, module):
    """The output, and the gradients of the input and the weights for a fixed, uneven loss."""
    output = make_full(function(inputs))
    weights = torch.arange(output.numel()).view(output.shape).sin().to(output.dtype)
    if output.requires_grad:
        (output * weights).sum().backward()
    return [output, inputs.grad, *(parameter.grad for parameter in module.parameters()), *module.buffers()]


def compare(split, whole, inputs, module, reference, **tolerances):
    got = differentiate(split, inputs.detach().clone().requires_grad_(inputs.requires_grad), module)
    torch.testing.assert_close(got, differentiate(whole, inputs, reference), **tolerances)


def random_convolution(source):
    draw, num_dims = source.randint, source.choice([1, 2, 2, 2, 3])
    groups, padding = source.choice([1, 1, 2, 3]), source.choice(["same", "valid", None, None, None])

    def sizes(low, high, last):
        return (*(draw(low, high) for _ in range(num_dims - 1)), draw(low, last))

    module = getattr(nn, f"Conv{num_dims}d")(
        groups * draw(1, 2),
        groups * draw(1, 2),
        sizes(1, 3, 7),
        stride=1 if padding == "same" else sizes(1, 2, 4),
        padding=padding or sizes(0, 2, 8),
        dilation=sizes(1, 2, 3),
        groups=groups,
        bias=draw(0, 1),
        padding_mode=source.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
    )
    module.weight.requires_grad_(draw(0, 5) > 0)
    inputs = torch.randn(draw(1, 2), module.in_channels, *[5] * (num_dims - 1), draw(19, 45))
    if num_dims > 1 and draw(0, 1):
        inputs = inputs.to(memory_format=torch.channels_last if num_dims == 2 else torch.channels_last_3d)
    dtype = source.choice([torch.float32, torch.float64])  # they run on different kernels
    return module.to(dtype), inputs.to(dtype).requires_grad_(draw(0, 3) > 0)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_conv_layer_equals_torchs(size):
    def check(group):
        source, num_split = random.Random(size), 0
        torch.manual_seed(size)
        for index in range(100):
            reference, inputs = random_convolution(source)
            module, ranks = copy.deepcopy(reference), WidthGroup(group, overlaps=index % 4 > 0, min_columns=1)
            module.forward = registry.lookup("layer", "conv")(module, ranks)
            tolerance = 1e-4 if inputs.dtype == torch.float32 else 1e-11
            try:
                compare(module, reference, inputs, module, reference, rtol=tolerance, atol=tolerance)
            except Exception as error:
                error.add_note(f"{reference} on {inputs.shape}")
                raise
            num_split += isinstance(module(inputs), Strip) and not ranks.gathered_by
        return num_split

    assert min(on_group(size, check)) > 90


class Swish(torch.autograd.Function):
    """A user's own function, whose backward needs the whole width."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return gain * x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        x, gain = ctx.saved_tensors
        slope = x.sigmoid() * (1 + x * (1 - x.sigmoid()))
        return gradient * gain * slope / gradient.square().mean(), (gradient * x * x.sigmoid()).sum()


def write_to_a_column(x, _):
    x[..., 3] = 0
    return x * 2


def write_through_a_gathered_view(x, _):
    transposed = x.transpose(1, 2)
    x.view(len(x), -1)[:, ::3].mul_(5)
    return transposed + 1


def write_beneath_a_gathered_view(x, _):
    flat = x.flatten(1)
    x.permute(0, 2, 3, 1).mul_(3)
    return flat


def write_to_a_whole_map(x, _):
    whole = torch.ones(x.shape)
    whole += x
    return whole


def change_the_gradient(x, _):
    x.register_hook(lambda gradient: gradient / gradient.sum(-1, keepdim=True).square().add(1))
    return x * 2


def add_in_place(x, m):
    y = m.conv(x)
    y += x
    return Swish.apply(F.relu(y, inplace=True), m.gain)


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear, self.prelu = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(4, 3), nn.PReLU(4)
        self.batch, self.group, self.layer = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4)
        self.cumulative = nn.BatchNorm2d(4, momentum=None, affine=False)
        self.instance = nn.InstanceNorm2d(4, affine=True)
        self.up = nn.ConvTranspose2d(4, 2, 2, 2)
        self.odd_up = nn.ConvTranspose2d(4, 2, 3, 3, padding=2, output_padding=1, dilation=2, groups=2)
        self.gain, self.positions = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(WIDTH))
        for parameter in self.parameters():
            nn.init.normal_(parameter)


WIDTH = 29
STAY_SPLIT = {
    "batch norm": lambda x, m: m.batch(m.batch(x + 100)),
    "batch norm, channels last": lambda x, m: m.batch(x.contiguous(memory_format=torch.channels_last)),
    "cumulative batch norm": lambda x, m: m.cumulative(m.cumulative(x).square()),
    "batch norm in evaluation": lambda x, m: m.batch.eval()(x),
    "group norm": lambda x, m: m.group(x),
    "instance norm": lambda x, m: m.instance(x),
    "channel-wise layers": lambda x, m: m.linear(m.layer(m.prelu(x).permute(0, 2, 3, 1))).movedim(3, 1),
    "transposed convolutions": lambda x, m: m.odd_up(torch.cat([m.up(x)] * 2, 1)),
    "max pool": lambda x, m: F.max_pool2d(-x.abs(), 3, 2, 1),
    "max pool with ties": lambda x, m: F.max_pool2d(x + (x.round() - x).detach(), 3, 1, 1),
    "max pool, rounded up": lambda x, m: F.max_pool2d(x, 2, dilation=(1, 3), ceil_mode=True),
    "max pool in 1d": lambda x, m: F.max_pool1d(x.flatten(1, 2), 2),
    "average pool": lambda x, m: F.avg_pool2d(x, 3, 2, 1),
    "average pool without padding": lambda x, m: F.avg_pool2d(x, (3, 5), 1, (1, 2), count_include_pad=False),
    "average pool, rounded up": lambda x, m: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
    "average pool with a divisor": lambda x, m: F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3),
    "average pool in 1d and 3d": lambda x, m: F.avg_pool1d(F.avg_pool3d(x[None], 2).flatten(1, 3), 2),
    "global pools": lambda x, m: F.adaptive_avg_pool2d(x, 1) + F.adaptive_max_pool2d(x, (2, 1)),
    "padding and cropping": lambda x, m: F.pad(F.pad(x, (-2, 3, 1, 0), value=7), (2, 1, 1, 1), "reflect"),
    "nearest": lambda x, m: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x, m: F.interpolate(x, size=(7, 4 * x.shape[-1]), mode="bilinear"),
    "bicubic": lambda x, m: F.interpolate(x, scale_factor=(1.5, 2), mode="bicubic"),
    "arithmetic": lambda x, m: (1 - x) / (2 + x**2) * m.gain + m.positions - torch.where(x > 0, x, -x.exp()),
    "a gate": lambda x, m: x * m.conv(x.mean((2, 3), keepdim=True)).sigmoid(),
    "sums": lambda x, m: x.sum() + x.mean(dim=-1).sum(1) + x.sum(1).mean([-1]),
    "norms": lambda x, m: (
        torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True) * torch.linalg.vector_norm(x, 1, 1, True)
    ),
    "along channels": lambda x, m: x.softmax(1).max(1).values + x.var(1, False) + x.logsumexp(dim=(1,)),
    "channel shuffle": lambda x, m: x.view(2, 2, 2, *x.shape[2:]).transpose(1, 2).reshape(x.size()),
    "pieces": lambda x, m: torch.stack([*x.chunk(2, 1), x[:, 1:3], torch.ones(2, 2, 6, WIDTH)], -1)[0, ..., None],
    "conversions": lambda x, m: (x > 0).type_as(x) * x.to(x.device) + x.data + x.new_ones(1).expand_as(x),
    "in place": add_in_place,
    "a hook": change_the_gradient,
    "a custom function": lambda x, m: Swish.apply(x, m.gain) + Swish.apply(x, m.gain).square() + x,
    "checkpointing": lambda x, m: checkpoint(lambda y: m.group(m.conv(y)).relu(), x, use_reentrant=False),
    "reentrant checkpointing": lambda x, m: checkpoint(lambda y: m.group(m.conv(y)), x, use_reentrant=True) + x,
}
GATHER = {
    "flatten": lambda x, m: x.flatten(2),
    "softmax": lambda x, m: x.softmax(-1),
    "amax": lambda x, m: x.amax((2, 3)),
    "var": lambda x, m: x.var(),
    "flip": lambda x, m: x.flip(-1) + x,
    "roll": lambda x, m: torch.roll(x, 2, 3),
    "cat": lambda x, m: torch.cat([x, x], -1),
    "layer_norm": lambda x, m: F.layer_norm(x, (WIDTH,), m.positions),
    "linear": lambda x, m: F.linear(x, m.positions[None]),
    "interpolate": lambda x, m: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "adaptive_avg_pool2d": lambda x, m: F.adaptive_avg_pool2d(x, 3),
    "__getitem__": lambda x, m: x[..., 1:] - x[..., :-1] + x[..., 0, None],
    "mul": lambda x, m: x[:, :, :1] * x[:, :, :1].transpose(2, 3),
    "cross_entropy": lambda x, m: F.cross_entropy(x, x.argmin(1)),
    "__setitem__": write_to_a_column,
    "view": write_through_a_gathered_view,
    "flatten ": write_beneath_a_gathered_view,
    "add_": write_to_a_whole_map,
}


def try_function(group, function):
    """The names of the operations that gathered, or what went wrong."""
    torch.manual_seed(0)
    reference, ranks = Weights(), WidthGroup(group, min_columns=2)
    module, inputs = copy.deepcopy(reference), torch.randn(2, 4, 6, WIDTH, requires_grad=True)
    try:
        compare(
            lambda x: function(Strip.of(x, ranks), module),
            lambda x: function(x.clone(), reference),
            *(inputs, module, reference),
            rtol=1e-10,
            atol=1e-10,
        )
    except Exception:
        return traceback.format_exc()
    return ranks.gathered_by


@pytest.fixture(scope="module")
def outcomes():
    functions = STAY_SPLIT | GATHER
    return on_group(3, lambda group: {name: try_function(group, each) for name, each in functions.items()})


@pytest.mark.parametrize("name", STAY_SPLIT | GATHER)
def test_a_function_gives_its_result_on_the_whole_map(outcomes, name):
    for outcome in outcomes:
        if isinstance(outcome[name], str):
            pytest.fail(outcome[name], pytrace=False)
        assert outcome[name] == ({name.strip()} if name in GATHER else set())


def test_dropout_masks():
    def check(group):
        torch.manual_seed(0)
        ranks, ones = WidthGroup(group), torch.ones(4, 8, 4, 32, requires_grad=True)
        strip = Strip.of(ones, ranks)
        replayed = checkpoint(F.dropout, strip, use_reentrant=False).full()
        replayed.sum().backward()
        masks = [F.dropout(strip), F.dropout(strip), F.dropout2d(strip), F.dropout(ones), replayed, ones.grad]
        return [mask.detach() for mask in make_full(masks)]

    ours, theirs = on_group(2, check)
    torch.testing.assert_close(ours, theirs)
    first, second, by_channel, _, replayed, gradient = ours
    assert first.mean().item() == pytest.approx(1, abs=0.1)
    assert not torch.equal(*first.chunk(2, -1))
    assert not torch.equal(first, second)
    assert torch.equal(by_channel, by_channel[..., :1, :1].expand_as(by_channel))
    assert by_channel.unique().tolist() == [0, 2]
    assert torch.equal(replayed, gradient)


def test_inference_mode_and_what_is_refused():
    def check(group):
        torch.manual_seed(0)
        ranks, module, inputs = WidthGroup(group), Weights(), torch.randn(2, 4, 6, WIDTH, requires_grad=True)
        with torch.inference_mode():
            for function in (add_in_place, write_through_a_gathered_view, write_beneath_a_gathered_view):
                got = make_full(function(Strip.of(inputs, ranks), module))
                torch.testing.assert_close(got, function(inputs.clone(), module))
        strip = Strip.of(inputs, ranks)
        with pytest.raises(Refusal, match="`retain_grad` cannot act"):
            strip.retain_grad()
        with pytest.raises(Refusal, match="`data` cannot act"):
            strip.data = inputs
        with pytest.raises(Refusal, match="create_graph=True"):
            torch.autograd.grad(module.conv(strip).sum(), inputs, create_graph=True)
        filled = torch.zeros_like(strip)
        filled[:, :2].copy_(strip[:, 2:])
        with pytest.raises(Refusal, match="through another view"):
            Swish.apply(filled, module.gain)
        return f"{strip}"

    assert on_group(2, check) == [f"Strip([2, 4, 6, 29], holding {part} of dim 3)" for part in ("15:29", "0:15")]
