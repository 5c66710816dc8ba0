"""What TRL uses of vLLM, whose own wheels need CUDA: an `LLM` for colocation, and a server for TRL's client.

Both keep the tensors that they are sent, and generate with a plain transformers model that is loaded from those. They
refuse what would crash vLLM or make it stale: an unknown name, another shape, work while asleep, an old prefix cache.
"""

import contextlib
import functools
import importlib.machinery
import inspect
import json
import os
import sys
import time
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import ModuleType, SimpleNamespace

import ranks
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

VERSION = "0.32.0"
LOOPBACK = "127.0.0.1"


def install():
    """In this process, before TRL's trainers are imported."""
    contents = {
        "vllm": {"__version__": VERSION, "LLM": LLM, "SamplingParams": sampling_params, "RequestOutput": object},
        "vllm.sampling_params": {"StructuredOutputsParams": dict},
        "vllm.utils.network_utils": {"get_ip": lambda: LOOPBACK},
        "vllm.distributed.weight_transfer.nccl_common": {"trainer_init": _accept_server},
        "vllm.distributed.weight_transfer.packed_tensor": {"packed_nccl_broadcast_producer": _send_weights},
    }
    for name, attributes in contents.items():
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update(attributes, __spec__=importlib.machinery.ModuleSpec(name, None))
    if not torch.cuda.is_available():  # TRL's client insists on one for NCCL, which a socket replaces here
        from trl.generation.vllm_client import VLLMClient

        join = inspect.unwrap(VLLMClient.init_communicator)
        VLLMClient.init_communicator = functools.wraps(join)(lambda self, device: join(self, "cuda"))


def sampling_params(max_tokens, n=1, temperature=1.0, logprobs=None, seed=None, stop_token_ids=(), **_):
    return SimpleNamespace(**locals())


class Weights:
    def __init__(self, folder):
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self.tensors = load_file(Path(folder, "model.safetensors"))
        self.has_old_prefixes = False
        self._model = None

    def load(self, name, tensor):
        assert name in self.tensors, f"There is no module or parameter named {name!r}"
        assert type(tensor) is torch.Tensor and tensor.shape == self.tensors[name].shape, name
        self.tensors[name] = tensor.to("cpu", torch.float32, copy=True)
        self.has_old_prefixes = True
        self._model = None

    def discard(self):
        self.tensors = {name: torch.full_like(tensor, torch.nan) for name, tensor in self.tensors.items()}
        self._model = None

    @torch.no_grad()
    def complete(self, prompt, params, index=0):
        """Tokens, and their log-probabilities. With a seed, completion `index` of a request gets seed + index."""
        assert not self.has_old_prefixes, "The prefix cache is from older weights"
        if self._model is None:
            cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
            with torch.random.fork_rng(devices=[]):
                self._model = cls.from_pretrained(None, config=self.config, state_dict=dict(self.tensors))
        generator = None if params.seed is None else torch.Generator().manual_seed(params.seed + index)
        tokens, logprobs = [], []
        while len(tokens) < params.max_tokens and not (tokens and tokens[-1] in params.stop_token_ids):
            logits = self._model(torch.tensor([[*prompt, *tokens]]), use_cache=False).logits[0, -1]
            assert logits.isfinite().all(), "Some weights were not loaded again after sleeping"
            scores = (logits / (params.temperature or 1)).log_softmax(0)
            token = scores.exp().multinomial(1, generator=generator) if params.temperature else scores.argmax()
            tokens.append(int(token))
            logprobs.append(float(scores[tokens[-1]]))
        return tokens, logprobs


class LLM:
    def __init__(self, model, tensor_parallel_size, distributed_executor_backend, seed, enable_sleep_mode, **_):
        assert (tensor_parallel_size, distributed_executor_backend) == (1, "external_launcher")
        if dist.is_initialized():  # vLLM takes its rank from these, and makes groups of all ranks
            assert (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) == (dist.get_rank(), dist.get_world_size())
            dist.new_group(backend="gloo")
        transformers.set_seed(seed)  # it samples from the global generators, too
        self.weights = Weights(model)
        self.can_sleep = enable_sleep_mode
        self.asleep = set()
        self.num_prompts = 0
        runner = SimpleNamespace(
            model=SimpleNamespace(load_weights=self._load_weights),
            reload_weights=lambda weights_iterator, is_checkpoint_format: self._load_weights(weights_iterator),
        )
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner)),
            reset_encoder_cache=lambda: None,
            model_config=SimpleNamespace(max_model_len=self.weights.config.max_position_embeddings),
        )

    def sleep(self, level):
        assert self.can_sleep and level == 2
        self.asleep = {"weights", "kv_cache"}
        self.weights.discard()

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def reset_prefix_cache(self):
        self.weights.has_old_prefixes = False

    def generate(self, prompts, sampling_params, use_tqdm):
        assert not self.asleep, f"{self.asleep} are asleep"
        self.num_prompts += len(prompts)
        return [self._answer(prompt["prompt_token_ids"], sampling_params) for prompt in prompts]

    def _answer(self, prompt, params):
        tokens, scores = self.weights.complete(prompt, params)
        logprobs = [{t: SimpleNamespace(logprob=score, rank=1)} for t, score in zip(tokens, scores, strict=True)]
        output = SimpleNamespace(token_ids=tokens, logprobs=None if params.logprobs is None else logprobs)
        return SimpleNamespace(prompt_token_ids=prompt, outputs=[output])

    def _load_weights(self, weights):
        assert "weights" not in self.asleep, "The weights' memory is not mapped"
        for name, tensor in weights:
            self.weights.load(name, tensor)


def _accept_server(init_info):
    """A socket stands for the NCCL group."""
    with Listener((init_info["master_address"], init_info["master_port"])) as listener:
        return SimpleNamespace(connection=listener.accept(), group=SimpleNamespace(store=None))


def _send_weights(iterator, group, src, post_iter_func):
    for tensor in map(post_iter_func, iterator):
        assert tensor.device.type == ranks.DEVICE, "NCCL sends tensors on the GPU"
        group.connection.send_bytes(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())


class _Server(HTTPServer):
    """Each route is a method, which takes the fields of the request."""

    def __init__(self, folder):
        super().__init__((LOOPBACK, 0), _Handler)
        self.weights = Weights(folder)
        self.is_updating = False

    def health(self):
        return {}

    def v1_models(self):
        return {"data": [{"id": "stand-in"}]}

    def server_info(self):
        model_config = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False, "quantization": None}
        return {"vllm_config": {"weight_transfer_config": {"backend": "nccl"}, "model_config": model_config}}

    def get_world_size(self):
        return {"world_size": 1}

    def init_weight_transfer_engine(self, init_info):
        assert init_info["master_address"] == LOOPBACK
        for _ in range(1000):  # until the trainer listens
            with contextlib.suppress(ConnectionRefusedError):
                self.trainer = Client((LOOPBACK, init_info["master_port"]))
                return
            time.sleep(0.02)
        raise TimeoutError("The trainer did not join")

    def start_weight_update(self):
        self.is_updating = True

    def update_weights(self, update_info):
        """It knows the tensors from the request alone, as their bytes come without names."""
        assert self.is_updating
        received = [bytearray(self.trainer.recv_bytes()) for _ in update_info["names"]]
        described = zip(update_info["names"], update_info["dtype_names"], update_info["shapes"], strict=True)
        for (name, dtype, shape), data in zip(described, received, strict=True):
            self.weights.load(name, torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape))

    def finish_weight_update(self):
        self.is_updating = False

    def reset_prefix_cache(self):
        self.weights.has_old_prefixes = False
        return {"success": True}

    def reset_encoder_cache(self):
        return {}

    def v1_completions(self, prompt, **settings):
        assert prompt and not self.is_updating
        params = sampling_params(**settings)
        return {"choices": [self._choice(ids, params, index) for ids in prompt for index in range(params.n)]}

    def _choice(self, prompt, params, index):
        tokens, scores = self.weights.complete(prompt, params, index)
        names = [f"token_id:{token}" for token in tokens]
        logprobs = {"tokens": names, "token_logprobs": scores, "top_logprobs": [None] * len(tokens)}
        logprobs = None if params.logprobs is None else logprobs
        return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        fields = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        route = self.path.partition("?")[0].strip("/").replace("/", "_")
        try:
            status, answer = 200, getattr(self.server, route)(**fields) or {}
        except Exception:
            status, answer = 400, {"error": traceback.format_exc()}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


def _serve(folder, pipe):
    server = _Server(folder)
    pipe.send(server.server_port)
    server.serve_forever()


@contextlib.contextmanager
def server(folder):
    """Runs one for the model in `folder`, and gives the arguments with which a trainer uses it."""
    own_end, other_end = ranks._context.Pipe()
    process = ranks._context.Process(target=_serve, args=(str(folder), other_end))
    process.start()
    try:
        assert own_end.poll(120), "The server did not start"
        yield {
            "use_vllm": True,
            "vllm_mode": "server",
            "vllm_server_base_url": f"http://{LOOPBACK}:{own_end.recv()}",
            "vllm_group_port": ranks.free_port(),
        }
    finally:
        process.kill()
        process.join()
