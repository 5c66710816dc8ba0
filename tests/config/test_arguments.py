import dataclasses
import inspect
import itertools
import random

import pytest
import transformers
from ranks import run_ranks
from transformers import HfArgumentParser, Trainer, TrainingArguments

from strategies.mesh.layout import RANK_ORDERS, Layout, split_evenly
from trainer_ext import AutoParallelArguments, AutoParallelTrainer
from trainer_ext.config.options import ParallelOptions
from trainer_ext.config.unsupported import RULES

# They keep their meaning on every layout, or are translated.
KEPT_FIELDS = """
    activation_checkpointing activation_checkpointing_kwargs adam_beta1 adam_beta2 adam_epsilon batch_eval_metrics
    bf16 data_seed dataloader_drop_last dataloader_multiprocessing_context dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers
    ddp_bucket_cap_mb ddp_find_unused_parameters ddp_timeout deepspeed disable_tqdm do_eval do_predict do_train
    enable_jit_checkpoint eval_accumulation_steps eval_delay eval_on_start eval_steps eval_strategy
    eval_use_gather_object fp16 fsdp fsdp_config full_determinism gradient_accumulation_steps gradient_checkpointing
    gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision
    hub_strategy hub_token ignore_data_skip include_for_metrics include_num_input_tokens_seen label_names
    label_smoothing_factor learning_rate length_column_name load_best_model_at_end local_rank log_level
    log_level_replica log_on_each_node logging_first_step logging_nan_inf_filter logging_steps logging_strategy
    lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_steps metric_for_best_model neftune_noise_alpha
    num_train_epochs optim_args optim_target_modules output_dir parallelism_config per_device_eval_batch_size
    per_device_train_batch_size prediction_loss_only project push_to_hub remove_unused_columns report_to
    restore_callback_states_from_checkpoint resume_from_checkpoint run_name save_only_model save_steps save_strategy
    save_total_limit seed skip_memory_metrics tf32 torch_compile torch_compile_backend torch_compile_mode
    torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id train_sampling_strategy
    use_cache use_cpu use_liger_kernel warmup_steps weight_decay
"""


@pytest.mark.parametrize(
    ("settings", "degrees"),
    [
        ({}, (8, 1, 1, 1)),
        ({"sharding": "stage2"}, (1, 8, 1, 1)),
        ({"sharding": "stage2", "sharding_parallel_degree": 2}, (4, 2, 1, 1)),
        ({"sharding": "none", "tensor_parallel_degree": 2}, (4, 1, 2, 1)),
        ({"sharding": 3, "tensor_parallel_degree": 2, "pipeline_parallel_degree": 2}, (1, 2, 2, 2)),
    ],
)
def test_degrees_follow_from_the_world_size(settings, degrees):
    assert ParallelOptions(**settings).resolve(8) == Layout(*degrees)


@pytest.mark.parametrize("spelling", ["stage2", "STAGE2", "2", 2, "zero2", "ZeRO2", "zero-2", ["stage2"], " stage2 "])
def test_spellings_of_a_stage(spelling):
    options = ParallelOptions(sharding=spelling)
    options.resolve(2)
    assert options.sharding == "stage2"


def test_rank_orders():
    assert Layout(2, 2, 2, 2).coordinates(0b0100) == dict.fromkeys(Layout.declared_axes(), 0) | {"pipeline": 1}
    assert Layout(2, 2, 2, 2, "sharding_first").coordinates(0b0100)["sharding"] == 1
    source = random.Random(0)
    for order in list(RANK_ORDERS) * 20:
        layout = Layout(*(source.randint(1, 4) for _ in range(4)), order)
        ranks = range(layout.world_size)
        assert [layout.rank_at(**layout.coordinates(rank)) for rank in ranks] == list(ranks)
        expected = list(range(layout.num_replicas)) * layout.tensor * layout.pipeline
        assert sorted(map(layout.replica_of, ranks)) == sorted(expected)


def test_an_even_split_covers_everything_once():
    for count, num_parts in itertools.product(range(30), range(1, 9)):
        parts = split_evenly(count, num_parts)
        assert [index for part in parts for index in part] == list(range(count))
        assert len(parts[0]) - len(parts[-1]) in (0, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_degree": 3, "pipeline_parallel_degree": 2}, r"multiple of 6.*there are 8.*\(4, 2\)"),
        ({"sharding": "stage1", "sharding_parallel_degree": 3}, "It can be 1, 2, 4 or 8"),
        ({"sharding": "stage1 stage2"}, "several stages"),
        ({"sharding": "stage4"}, "Known: .*stage3"),
        ({"sharding_parallel_degree": 2}, "needs sharding"),
        ({"tensor_parallel_degree": 0}, "not a degree"),
        ({"pipeline_parallel_degree": 8_000_000}, "^tensor_parallel_degree=1 and .* multiple of 8000000"),
        ({"pipeline_parallel_degree": 2, "virtual_pp_degree": 10**7}, "virtual_pp_degree=10000000 make"),
        ({"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 10**9}, "accumulation_steps=1000000000 with"),
        ({"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 0}, "^gradient_accumulation_steps=0 is imp"),
        ({"per_device_train_batch_size": -1}, "per_device_train_batch_size=-1 is impossible"),
        ({"learning_rate": float("nan")}, "learning_rate=nan is impossible"),
        ({"sep_parallel_degree": 3}, "context_parallel_degree=3 need a multiple of 3"),
        ({"context_parallel_degree": 2, "sep_parallel_degree": 4}, "another name for context_parallel_degree"),
        ({"sequence_parallel": True}, "needs tensor_parallel_degree"),
        ({"virtual_pp_degree": 2}, "needs pipeline_parallel_degree"),
        ({"pipeline_parallel_degree": 2, "pipeline_schedule_mode": "2F2B"}, "Known: .*1F1B"),
        ({"pipeline_parallel_degree": 2, "pipeline_schedule_mode": "zbv"}, "virtual_pp_degree=2"),
        ({"pipeline_parallel_degree": 2, "pipeline_layers": [1, 1, 2]}, "must list 2 layer counts"),
        ({"hybrid_parallel_topo_order": "tp_first"}, "pp_first or sharding_first"),
        ({"sharding": "FULL_SHARD"}, 'FSDP\'s name. Use sharding="stage3"'),
        ({"deepspeed": "settings.json"}, "settings.json: this file cannot be read"),
        ({"parallelism_config": {"tp_size": 3}}, "tensor_parallel_degree=3 and .* multiple of 3"),
        ({"average_tokens_across_devices": False}, "refused with several replicas"),
        ({"sharding": "stage3", "bf16_full_eval": True}, "refused with a split model"),
        ({"sep_parallel_degree": 0, "auto_find_batch_size": True}, "(?s)2 problems.*auto_find.*sep_parallel"),
    ],
)
def test_mistakes_are_refused_before_any_rendezvous(monkeypatch, settings, message):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(ValueError, match=message):
        AutoParallelArguments("out", **settings)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("tp_size", "Use tensor_parallel_degree"),
        ("tensor_parallel_size", "Use tensor_parallel_degree"),
        ("pipeline_model_parallel_size", "Use pipeline_parallel_degree"),
        ("sequence_parallel_size", "Use context_parallel_degree"),
        ("zero_stage", "Use sharding\\."),
        ("data_parallel_degree", "Leave it out"),
    ],
)
def test_another_librarys_name_gets_ours(name, advice):
    with pytest.raises(TypeError, match=f"no argument {name}. {advice}"):
        AutoParallelArguments("out", **{name: 2})
    own = dataclasses.make_dataclass("Own", [("tp_size", int, 1)], bases=(AutoParallelArguments,))
    assert own("out", tp_size=2).tp_size == 2
    assert "tensor_parallel_degree" in inspect.signature(AutoParallelArguments).parameters


def test_flags_parse_and_ranks_know_their_replica():
    def parse(order):
        flags = "--output_dir out --pipeline_parallel_degree 2 --pipeline_layers 3 1 --sharding zero1"
        flags += f" --fused_grad_accumulation false --hybrid_parallel_topo_order {order}"
        (args,) = HfArgumentParser(AutoParallelArguments).parse_args_into_dataclasses(flags.split())
        assert (args.pipeline_layers, args.fused_grad_accumulation, args.sharding) == ([3, 1], False, "stage1")
        assert (args.data_parallel_degree, args.sharding_parallel_degree, args.dataset_world_size) == (1, 2, 2)
        with pytest.raises(AttributeError):
            args.dataset_rank = 0
        return args.dataset_rank

    assert run_ranks(4, lambda: (parse("pp_first"), parse("sharding_first"))) == [(0, 0), (1, 0), (0, 1), (1, 1)]


@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclasses.dataclass])
def test_a_mixed_in_class_keeps_its_fields_and_defaults(decorate):
    @dataclasses.dataclass
    class Theirs(TrainingArguments):
        learning_rate: float = 0.25
        tags: list = dataclasses.field(default_factory=list)
        max_length: int = 7

    @decorate
    class Mixed(AutoParallelArguments, Theirs):
        pass

    args = Mixed("out", max_length=9)
    assert (args.learning_rate, args.tags, args.max_length, args.tensor_parallel_degree) == (0.25, [], 9, 1)


def test_every_upstream_field_is_kept_or_refused():
    """A field that upstream adds fails here, until someone has decided what it means on a layout."""
    upstream = {field.name for field in dataclasses.fields(TrainingArguments)}
    assert upstream - {rule.field for rule in RULES} - set(KEPT_FIELDS.split()) == set()


def test_overrides_take_upstreams_parameters():
    assert callable(transformers.trainer_callback.CallbackHandler.call_event)
    for cls in AutoParallelTrainer.__mro__[: AutoParallelTrainer.__mro__.index(Trainer)]:
        for name, method in vars(cls).items():
            if inspect.isfunction(method) and hasattr(Trainer, name):
                ours = inspect.signature(method).parameters.values()
                named = [p.name for p in ours if p.kind == p.POSITIONAL_OR_KEYWORD]
                assert named == list(inspect.signature(getattr(Trainer, name)).parameters)[: len(named)], name
