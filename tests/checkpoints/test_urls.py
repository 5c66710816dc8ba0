"""Checkpoints and models in S3. The server is on the loopback, and each rank has a working folder of its own."""

import collections
import functools
import itertools
import os
import random
import tempfile
import time
import traceback

import pytest
import torch
import transformers
from object_store import BUCKET, SECRET, S3Server, use_s3
from parity import ADAMW, PP2, STAGE3, TP2, Script, assert_alike, assert_same_updates, tiny_model
from ranks import GPU, ROOT, run_ranks
from safetensors.torch import load
from test_checkpoints import fixture_script, losses
from test_trust import listening
from test_users_work import WritesFiles, assert_overrides_are_called

from strategies.mesh.collectives import Group
from trainer_ext.checkpoints.claim import FolderClaim
from trainer_ext.cli import main
from trainer_ext.weights import ranges, storage
from trainer_ext.weights.files import files_in
from trainer_ext.weights.index import Boxes
from trainer_ext.weights.remote import locate

small = functools.partial(tiny_model, num_hidden_layers=2)
SCRIPT = Script(small, args=ADAMW | {"save_strategy": "steps", "save_steps": 1, "max_steps": 2})


@pytest.fixture
def server():
    yield (server := S3Server())
    server.stop()


def on_machines(count, server, function, *args, options=None, **kwargs):
    port = server.port

    def run():
        use_s3(port)
        with tempfile.TemporaryDirectory() as own:
            os.chdir(own)
            return function(*args, **kwargs)

    return run_ranks(count, run, **options or {})


def train(url, layout, resume=None, script=SCRIPT, **args):
    trainer = script.but(args=script.args | args).trainer(layout | {"checkpoint_dir": url}, "out")
    trainer.train(resume)
    return trainer


def weights_at(server, url):
    files = [name for name in server.names(url) if name.endswith(".safetensors")]
    return {key: tensor for name in files for key, tensor in load(server.get(f"{url}/{name}")).items()}


def assert_equal(got, want):
    assert want and got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


def test_a_run_goes_on_bit_for_bit_with_no_shared_folder(server):
    url = server.new_url()
    with_login = url.replace("://", f"://someone:{SECRET}@")
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    settings = best | {"eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 2, "max_steps": 3}
    script = SCRIPT.but(extras={"eval_dataset": SCRIPT.rows[:4], "callbacks": [WritesFiles()]})

    def run():
        with listening() as said:
            first = train(with_login, STAGE3 | {"async_save": True}, None, script, **settings)
            first.save_model(f"{with_login}-first")
            other_start = script.but(model=functools.partial(small, seed=1))
            second = train(with_login, STAGE3, "auto", other_start, **settings)
            second.save_model(f"{url}-second")
        assert first.state.best_model_checkpoint == second.state.best_model_checkpoint == f"{url}/checkpoint-1"
        assert SECRET not in "".join(said) and "anymore" not in "".join(said)
        assert set(os.listdir()) <= {"out"}

    on_machines(2, server, run, options={"device": GPU})
    assert server.top_names(url) == ["checkpoint-1", "checkpoint-3"]
    assert {"checkpoint-3/after-42", "checkpoint-3/deep/before-42"} <= set(server.names(url))
    assert_equal(weights_at(server, f"{url}-second"), weights_at(server, f"{url}-first"))
    for folder in (url, f"{url}-first"):
        assert not any(SECRET.encode() in server.get(f"{folder}/{name}") for name in server.names(folder))


@pytest.mark.wide
def test_layouts_take_turns_and_the_result_is_exported(server, tmp_path):
    url, script = server.new_url(), SCRIPT.but(args=SCRIPT.args | {"max_steps": 4})
    (want,) = run_ranks(1, script.outcome, None, tmp_path / "twin")
    for name in files_in(tmp_path / "twin/checkpoint-1"):
        server.put(f"{url}/0/checkpoint-1/{name}", (tmp_path / "twin/checkpoint-1" / name).read_bytes())

    def relay():
        storage.MAX_FILE_BYTES = 20_000
        for step, layout in enumerate([PP2, TP2, {}], 1):
            trainer = train(f"{url}/{step}", layout, f"{url}/{step - 1}/checkpoint-{step}", script)
        trainer.save_model(f"{url}/whole")
        if os.environ["RANK"] == "0":
            main(["export", f"{url}/2/checkpoint-4", str(tmp_path / "end")])
            main(["export", f"{url}/3/checkpoint-4", f"{url}/exported", "--max-shard-size", "20KB"])
        return {"logs": trainer.state.log_history}

    assert_alike(losses(on_machines(2, server, relay)[0]), losses(want))
    assert_same_updates(tmp_path, tmp_path / "twin", 1e-3)
    assert_equal(weights_at(server, f"{url}/exported"), weights_at(server, f"{url}/whole"))
    assert {"config.json", "model.safetensors.index.json"} <= set(server.names(f"{url}/exported"))


@pytest.mark.wide
@pytest.mark.parametrize("version", [1, 2])
def test_each_version_resumes_from_a_url(server, tmp_path, version):
    url, fixture = server.new_url(), ROOT / f"tests/fixtures/checkpoint-v{version}"
    for name in files_in(fixture):
        server.put(f"{url}/checkpoint-1/{name}", (fixture / name).read_bytes())
    run_ranks(1, fixture_script().outcome, None, tmp_path / "twin")
    script = fixture_script().but(model=functools.partial(fixture_script().model, seed=1))
    on_machines(1, server, lambda: train(url, {}, True, script).save_model(tmp_path / "end"))
    assert_same_updates(tmp_path, tmp_path / "twin", 1e-3)


@pytest.mark.wide
def test_a_rank_fetches_little_but_its_own_part(server):
    url = server.new_url()
    on_machines(1, server, lambda: train(url, {}, max_steps=1) and None)
    on_machines(2, server, lambda: train(url, STAGE3, True, save_strategy="no") and None)
    files = [name for name in server.names(url) if name.endswith(".safetensors")]
    total = sum(len(server.get(f"{url}/{name}")) for name in files)
    for rank in "01":
        own = [size for request, size in server.sent if request.key[-1] == rank and "safetensors" in request.path]
        assert 0.45 * total < sum(own) < 0.6 * total


@pytest.mark.wide
def test_a_resume_on_the_same_layout_takes_a_few_requests_a_file(server):
    url = server.new_url()
    on_machines(2, server, lambda: train(url, STAGE3, max_steps=1) and None)
    on_machines(2, server, lambda: train(url, STAGE3, True, save_strategy="no") and None)
    reads = [request for request, _ in server.sent if request.method == "GET" and "safetensors" in request.path]
    assert max(collections.Counter(reads).values()) == 2  # by rank and file: the header, and the tensors


def test_any_box_is_read_right(server):
    url = server.new_url()

    def run():
        ranges._REQUEST_BYTES, chance = 3000, random.Random(0)
        shapes = [(), (1,), (301,), (67, 33), (5, 7, 90)]
        dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.bool]
        whole = {f"{shape}{dtype}": torch.randn(shape).to(dtype) for shape in shapes for dtype in dtypes}
        storage.save_boxes(locate(url), "model", {name: Boxes.full(each) for name, each in whole.items()}, Group())
        stored = storage.StoredTensors(locate(url), "model")
        for _ in range(3):
            boxes = {
                name: tuple(slice(*sorted(chance.sample(range(size + 1), 2))) for size in tensor.shape)
                for name, tensor in whole.items()
            }
            got = {name: torch.empty_like(whole[name][box]) for name, box in boxes.items()}
            corners = {name: torch.Size(side.start for side in box) for name, box in boxes.items()}
            stored.read_into({name: Boxes(whole[name].shape, {corners[name]: got[name]}) for name in whole})
            assert_equal(got, {name: whole[name][box] for name, box in boxes.items()})

    on_machines(1, server, run)


@pytest.mark.wide
def test_damage_that_shows_only_in_loading_goes_back_a_checkpoint(server):
    url = server.new_url()
    noisy = functools.partial(train, url, STAGE3, neftune_noise_alpha=5.0)
    on_machines(2, server, lambda: noisy().save_model(f"{url}-unbroken"))
    file = "checkpoint-2/shards/optimizer-00001.safetensors"
    damaged = bytearray(server.get(f"{url}/{file}"))
    damaged[-3] ^= 1
    server.put(f"{url}/{file}", bytes(damaged))

    def run():
        with pytest.raises(ValueError, match=f"{file} has changed since it was saved"):
            noisy(f"{url}/checkpoint-2")
        (trainer := noisy("auto")).save_model(f"{url}-resumed")
        return trainer._resumed_folder.name

    assert on_machines(2, server, run) == ["checkpoint-1"] * 2
    assert server.get(f"{url}/_passed-over-{file}") == damaged
    assert_equal(weights_at(server, f"{url}-resumed"), weights_at(server, f"{url}-unbroken"))


@pytest.mark.wide
def test_overrides_get_folders(server):
    on_machines(2, server, assert_overrides_are_called, "out", checkpoint_dir=(url := server.new_url()))
    assert len(server.top_names(url)) == 1


@pytest.mark.wide
def test_the_hub_gets_a_folder_with_whole_weights(server):
    class Offline:
        def init_hf_repo(self, *args, **kwargs):
            self.hub_model_id, self.push_in_progress, self.pushed = "nobody/nothing", None, []

        def _push_from_checkpoint(self, folder):
            self.pushed.append(transformers.AutoModelForCausalLM.from_pretrained(folder).num_parameters())

    url = server.new_url()
    pushed = on_machines(2, server, lambda: train(url, TP2, None, SCRIPT.but(mixin=Offline), push_to_hub=True).pushed)
    assert pushed == [[small().num_parameters()] * 2, []]


@pytest.mark.wide
def test_passing_errors_and_slow_answers_only_take_time(server):
    url, count = server.new_url(), itertools.count()

    def disturb(_):
        turn = next(count) % 40
        time.sleep(0.3 * (turn == 10))
        return {0: 500, 20: 503}.get(turn)

    server.before = disturb

    def run():
        for resume in (None, True):
            train(url, STAGE3, resume, save_total_limit=1).save_model(f"{url}-{resume}")

    on_machines(2, server, run)
    assert next(count) > 100 and server.top_names(url) == ["checkpoint-2"]
    assert_equal(weights_at(server, f"{url}-True"), weights_at(server, f"{url}-None"))


@pytest.mark.wide
@pytest.mark.parametrize("fault", ["denied", "down"])
def test_a_store_that_fails_in_a_save_keeps_the_last_checkpoint(server, fault):
    url = server.new_url()
    with_login = url.replace("://", f"://someone:{SECRET}@")

    def fail(request):
        if request.method == "PUT" and request.path.endswith("checkpoint-2/shards/optimizer-00001.safetensors"):
            return 403 if fault == "denied" else server.stop()

    def run():
        os.environ["AWS_MAX_ATTEMPTS"] = "1"
        with pytest.raises(OSError, match=r"Rank \d could not write s3://made-up-bucket/\w+/checkpoint-2") as failure:
            train(with_login, STAGE3, save_total_limit=1)
        assert SECRET not in "".join(traceback.format_exception(failure.value))
        if fault == "down":  # which must not pass for an empty folder
            with pytest.raises(RuntimeError, match="Could not connect"):
                train(url, STAGE3, "auto", save_strategy="no")

    server.before = fail
    on_machines(2, server, run)
    server.before = lambda _: None
    if fault == "down":
        server.start()
    assert on_machines(2, server, lambda: train(url, STAGE3, "auto")._resumed_folder.name) == ["checkpoint-1"] * 2
    assert server.top_names(url) == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.wide
def test_what_would_fail_later_is_refused_at_the_start(server):
    url = server.new_url()

    def run():
        claim = FolderClaim(locate(url))
        with pytest.raises(ValueError, match=f"Another run is saving in {url}"):
            train(url, {})
        claim.release()
        with pytest.raises(ValueError, match="cannot be deleted"):
            train(f"{url}/locked", {})
        with pytest.raises(OSError, match="bucket does not exist"):
            train(url.replace(BUCKET, "no-such-bucket"), {})
        with pytest.raises(ValueError, match=r"fsspec cannot open nothing://host/run\. .*not known"):
            train("nothing://me:password@host/run", {})

    server.before = lambda request: 403 if request.method == "DELETE" and "locked" in request.path else None
    on_machines(1, server, run)
