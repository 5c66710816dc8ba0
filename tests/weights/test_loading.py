"""`load_lazily` gives the model that `from_pretrained` does, and a rank reads only its part."""

import functools

import pytest
import torch
import transformers
from parity import PP2, STAGE3, TP2, Script, assert_matches_reference, text_rows, tiny_model
from ranks import run_ranks
from safetensors.torch import load_file, save_file

from trainer_ext import load_lazily
from trainer_ext.weights.lazy import LazyParameter


def saved(folder, family="llama", **settings):
    tiny_model(family, **settings).save_pretrained(folder, max_shard_size="30KB")
    return str(folder)


def both_ways(folder, model_class=transformers.AutoModelForCausalLM, **kwargs):
    models = []
    for load in (functools.partial(load_lazily, model_class=model_class), model_class.from_pretrained):
        torch.manual_seed(1)
        models.append(load(folder, **kwargs))
    return models


def assert_same_model(lazy, eager):
    for kind in ("named_parameters", "named_buffers"):
        got, want = dict(getattr(lazy, kind)()), dict(getattr(eager, kind)())
        assert list(got) == list(want)
        for name in want:
            assert got[name].dtype == want[name].dtype and torch.equal(got[name], want[name]), name


@pytest.mark.parametrize(
    ("family", "settings", "kwargs"),
    [
        ("llama", {}, {"dtype": torch.bfloat16}),
        ("gpt2", {}, {}),
        ("gemma3_text", {}, {}),  # buffers for two rotary tables and an embedding scale
        ("mixtral", {"num_local_experts": 3}, {}),  # experts are fused as they load
    ],
)
def test_it_is_the_model_of_from_pretrained(tmp_path, family, settings, kwargs):
    lazy, eager = both_ways(saved(tmp_path, family, **settings), **kwargs)
    assert all(isinstance(p, LazyParameter) and p.dtype == eager.dtype for p in lazy.parameters())
    tokens = torch.tensor([[3, 4, 5, 6]])
    assert torch.equal(lazy(tokens).logits, eager(tokens).logits)
    assert_same_model(lazy, eager)


def test_a_base_models_files_get_the_prefix_and_a_new_head(tmp_path):
    tiny_model("gpt2").transformer.save_pretrained(tmp_path)
    lazy, eager = both_ways(tmp_path, transformers.AutoModelForSequenceClassification, num_labels=3)
    assert [name for name, p in lazy.named_parameters() if not isinstance(p, LazyParameter)] == ["score.weight"]
    assert_same_model(lazy, eager)


@pytest.mark.parametrize("shift", [0, 1])
def test_two_stored_copies_of_a_tied_weight_are_tied_if_equal(tmp_path, shift):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + shift
    save_file(weights, tmp_path / "both")
    (tmp_path / "both").replace(tmp_path / "model.safetensors")
    lazy, eager = both_ways(tmp_path)
    assert (lazy.lm_head.weight is lazy.model.embed_tokens.weight) == (shift == 0)
    assert_same_model(lazy, eager)


def test_changing_a_weight_reads_that_weight_alone(tmp_path):
    models = both_ways(saved(tmp_path, tie_word_embeddings=True))
    for model in models:
        torch.manual_seed(2)
        model.resize_token_embeddings(80, mean_resizing=False)
        model.model.norm.weight.data.mul_(2)
    read = {name for name, p in models[0].named_parameters() if not isinstance(p, LazyParameter)}
    assert read == {"model.embed_tokens.weight", "model.norm.weight"}
    assert_same_model(*models)


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match="takes no device_map: the trainer places the model"):
        load_lazily(saved(tmp_path), device_map="auto")
    file = sorted(tmp_path.glob("model-*"))[1]
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"{file.name} is cut short"):
        load_lazily(tmp_path)


class LazyUnlessUpstream(Script):
    """The twin loads with `from_pretrained`. On a layout, reading a weight whole is a failure."""

    def trainer(self, layout, folder):
        def load(*args, **kwargs):
            if layout is None:
                # On a GPU it would fetch kernels from the hub, which our layouts go without.
                return kwargs.pop("model_class").from_pretrained(*args, **kwargs, use_kernels=False)
            # Only rank 0 draws the reference run's new weights.
            torch.manual_seed(torch.initial_seed() + torch.distributed.get_rank())
            return load_lazily(*args, **kwargs)

        def build():
            torch.manual_seed(3)
            return self.model(load)

        with pytest.MonkeyPatch.context() as patch:
            if layout:
                patch.setattr(LazyParameter, "load", lambda self: pytest.fail(f"{self.key} was read whole"))
            return Script.trainer(self.but(model=build), layout, folder)


@pytest.mark.parity
def test_a_tied_model_with_fused_projections_trains_as_its_reference(tmp_path):
    folder = saved(tmp_path, "gpt2")
    script = LazyUnlessUpstream(lambda load: load(folder, model_class=transformers.AutoModelForCausalLM))
    assert_matches_reference(script, TP2, PP2, STAGE3, {})


@pytest.mark.parity
def test_lora_and_a_new_head_train_as_their_reference(tmp_path):
    folder = saved(tmp_path)

    def build(load):
        import peft

        model = load(folder, model_class=transformers.AutoModelForSequenceClassification)
        adapters = peft.LoraConfig(r=2, task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, adapters)

    assert_matches_reference(LazyUnlessUpstream(build, text_rows(task="SequenceClassification")), TP2, PP2, STAGE3)


@pytest.mark.parity
def test_fused_experts_are_read_and_saved_under_sharding(tmp_path):
    folder = saved(tmp_path, "mixtral", num_local_experts=3, num_hidden_layers=2)
    script = LazyUnlessUpstream(lambda load: load(folder, model_class=transformers.AutoModelForCausalLM))
    assert_matches_reference(script, STAGE3)


@pytest.mark.parity
def test_a_weight_changed_on_rank_0_alone_is_everyones(tmp_path):
    folder = saved(tmp_path / "model")

    def build():
        model = load_lazily(folder)
        if torch.distributed.get_rank() == 0:
            model.model.norm.weight.data.fill_(7)
        return model

    norms = run_ranks(2, lambda: Script(build).trainer(TP2, tmp_path).model.model.norm.weight.tolist())
    assert norms == [[7.0] * 32] * 2


def test_hub_look_ups_do_not_grow_with_the_shards(tmp_path):
    def count_requests():
        import hashlib
        import http.server
        import json
        import threading

        import huggingface_hub

        requests, commit = [], "a" * 40

        class Hub(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append(self.path)
                parts = self.path.partition("?")[0].split("/")
                file = tmp_path / parts[2] / parts[-1]
                if parts[1] == "api":
                    body = json.dumps([] if "tree" in parts else {"id": "/".join(parts[3:5]), "sha": commit}).encode()
                else:
                    body = file.read_bytes() if file.is_file() else None
                self.send_response(404 if body is None else 200)
                headers = (
                    {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": hashlib.sha1(body).hexdigest()}
                )
                for item in (headers | {"X-Repo-Commit": commit, "Content-Length": len(body or b"")}).items():
                    self.send_header(*item)
                self.end_headers()
                self.wfile.write(body if body and self.command == "GET" else b"")

            do_HEAD = do_GET

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def to_local_hub(request):
            request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=server.server_port)

        huggingface_hub.get_session().event_hooks["request"].append(to_local_hub)
        counts = []
        for name, size in (("few", "100KB"), ("many", "10KB")):
            tiny_model().save_pretrained(tmp_path / name, max_shard_size=size)
            for _ in ("downloads", "finds the cache filled"):
                requests.clear()
                load_lazily(f"nobody/{name}", cache_dir=tmp_path / "cache")
            counts.append(len(requests))
        return counts

    ((few, many),) = run_ranks(1, count_requests)
    assert 0 < few == many
