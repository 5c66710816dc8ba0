"""FlashAttention 2's variable-length kernels on the CPU, below torch's own `varlen_attn`.

The refusals are those of `mha_varlen_fwd` and `mha_varlen_bwd` in its flash_api.cpp. What the real kernel would get
wrong in silence, such as a run that is longer than announced, is refused too.
"""

import itertools

import torch

_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def install():
    _library.impl("_flash_attention_forward", _forward, "CPU")
    _library.impl("_flash_attention_backward", _backward, "CPU")


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"FlashAttention: {message}")


def _check(query, key, value, query_edges, key_edges, longest_query, longest_key, dropout):
    _require(query.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(all(each.stride(-1) == 1 for each in (query, key, value)), "the last dimension must be contiguous")
    width = query.shape[-1]
    _require(width <= 256 and width % 8 == 0, "the head width must be a multiple of 8, and at most 256")
    _require(key.shape == value.shape and key.shape[-1] == width, "keys and values must have the queries' head width")
    _require(query.shape[1] % key.shape[1] == 0, "the number of key heads must divide that of query heads")
    _require(len(query_edges) == len(key_edges) > 1, "queries and keys need the same, positive number of runs")
    for edges, tokens, longest in ((query_edges, query, longest_query), (key_edges, key, longest_key)):
        _require(edges.dtype == torch.int32 and edges.is_contiguous(), "edges must be contiguous int32")
        _require(edges[0] == 0 and edges[-1] == len(tokens), "tokens outside the runs would be left unwritten")
        _require(0 <= edges.diff().min() <= edges.diff().max() <= longest, "a run is longer than announced")
    _require(longest_query > 0, "a launch needs at least one query")
    if dropout:
        raise NotImplementedError("The stand-in has no dropout, as `varlen_attn` has none.")


def _window(is_causal, settings):
    """How far a query sees to the left and to the right. -1 is no limit."""
    left, right = (settings.get(f"window_size_{side}") for side in ("left", "right"))
    return -1 if left is None else left, 0 if is_causal else -1 if right is None else right


def _runs(query, key, value, query_edges, key_edges, window, scale):
    """For each run: its rows, its columns, its probabilities, and its q, k and v in fp32 with heads first."""
    left, right = window
    for ends in zip(itertools.pairwise(query_edges.tolist()), itertools.pairwise(key_edges.tolist()), strict=True):
        rows, columns = (slice(*each) for each in ends)
        q, k, v = (each.float().transpose(0, 1) for each in (query[rows], key[columns], value[columns]))
        k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
        # The last query lines up with the last key.
        ahead = torch.arange(-k.shape[1], 0) - torch.arange(-q.shape[1], 0)[:, None]
        is_seen = ((ahead <= right) | (right < 0)) & ((-ahead <= left) | (left < 0))
        scores = (q @ k.mT * scale).masked_fill(~is_seen, -torch.inf)
        yield rows, columns, scores.softmax(-1).where(is_seen, 0), q, k, v  # a query that sees nothing gives zeros


def _scale(query, settings):
    return query.shape[-1] ** -0.5 if settings.get("scale") is None else settings["scale"]


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, query_edges, key_edges, longest_query, longest_key, dropout, is_causal, _, **settings):
    _check(query, key, value, query_edges, key_edges, longest_query, longest_key, dropout)
    window = _window(is_causal and longest_query > 1, settings)
    # It takes such a call for decoding, and reshapes the queries to one for each run.
    if longest_query == 1 and query.shape[1] > key.shape[1] and max(window) < 0:
        num_runs = len(query_edges) - 1
        _require(len(query) == num_runs, f"cannot reshape {len(query)} queries to {num_runs} runs of one")
    output = torch.empty_like(query)
    for rows, _, probabilities, _, _, v in _runs(
        query, key, value, query_edges, key_edges, window, _scale(query, settings)
    ):
        output[rows] = (probabilities @ v).transpose(0, 1)
    # Our backward needs no log-sum-exp. NaN shows any other reader that it is not computed.
    log_sum_exp = torch.full((query.shape[1], len(query)), torch.nan)
    return output, log_sum_exp, torch.zeros(2, dtype=torch.uint64), torch.zeros(()), torch.zeros(0)


@torch.autocast("cpu", enabled=False)
def _backward(grad, query, key, value, output, _log_sum_exp, *others, **settings):
    query_edges, key_edges, longest_query, longest_key, dropout, is_causal, *_ = others
    _check(query, key, value, query_edges, key_edges, longest_query, longest_key, dropout)
    _require(grad.dtype == output.dtype == query.dtype, "the output and its gradient must have the queries' dtype")
    _require(grad.shape == output.shape == query.shape, "the output and its gradient must have the queries' shape")
    scale = _scale(query, settings)
    grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))
    heads_by_key = (key.shape[1], query.shape[1] // key.shape[1])
    for rows, columns, probabilities, q, k, v in _runs(
        query, key, value, query_edges, key_edges, _window(is_causal, settings), scale
    ):
        grad_run = grad[rows].float().transpose(0, 1)
        grad_probabilities = grad_run @ v.mT
        mean = (probabilities * grad_probabilities).sum(-1, keepdim=True)
        grad_scores = probabilities * (grad_probabilities - mean) * scale
        grad_query[rows] = (grad_scores @ k).transpose(0, 1)
        for target, terms in ((grad_key, grad_scores.mT @ q), (grad_value, probabilities.mT @ grad_run)):
            target[columns] = terms.unflatten(0, heads_by_key).sum(1).transpose(0, 1)
    return grad_query, grad_key, grad_value
