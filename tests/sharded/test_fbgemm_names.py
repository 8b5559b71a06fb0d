"""The classes that stand in for FBGEMM's, in one process, beside the real ones."""

import copy
import enum
import importlib
import inspect
import re

import pytest
import torch

import jagforge_ops
from devtools import ROOT
from jagforge_tables import Optimizer
from jagforge_tables.fbgemm import MODULES, optimizers, options
from jagforge_tables.fbgemm.codec import QuantizedCommCodec
from jagforge_tables.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    SparseType,
    WeightDecayMode,
)
from jagforge_tables.fbgemm.tables import DenseTables, FusedTables
from support import assert_same, optional_module, t

TRAINING = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
ROWWISE, ADAM = EmbOptimType.EXACT_ROWWISE_ADAGRAD, EmbOptimType.ADAM
CALL = (t(1, 2, 1, 0), t(0, 3, 4))


def fused(location=EmbeddingLocation.HOST, kind=FusedTables, **chosen):
    tables = kind([(3, 4, location, ComputeDevice.CPU)] * 2, **chosen)
    for table in tables.split_embedding_weights():
        table.fill_(1.0)
    return tables


def stepped(tables, call=CALL, gradient=1.0):
    (tables(*call) * gradient).sum().backward()
    return tables.split_embedding_weights()[0][:, 0].tolist()


def defaults(function):
    found = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    return {name: getattr(value, "name", value) for name, value in found.items()}


@pytest.mark.parametrize("module", MODULES)
def test_each_name_is_fbgemms_with_its_values(peer, module):
    theirs = importlib.import_module(module)
    for name, ours in MODULES[module].items():
        their = getattr(theirs, name)
        if isinstance(ours, enum.EnumMeta):
            assert {m.name: m.value for m in ours} == {m.name: m.value for m in their}
            assert issubclass(ours, int) == issubclass(their, int)
        elif not isinstance(ours, type):
            assert ours == their


def test_the_defaults_are_fbgemms(peer):
    for module, name in (
        (TRAINING, "DenseTableBatchedEmbeddingBagsCodegen"),
        ("fbgemm_gpu.quantize_comm", "QuantizedCommCodec"),
    ):
        their = defaults(getattr(importlib.import_module(module), name))
        assert [*defaults(MODULES[module][name]).items()] == [*their.items()]
    theirs = defaults(importlib.import_module(TRAINING).SplitTableBatchedEmbeddingBagsCodegen)
    ours = defaults(FusedTables) | optimizers.DEFAULTS
    for lacking in options.LACKING.values():
        ours |= lacking
    del ours["options"]
    ours |= {"learning_rate": fused().get_learning_rate()}
    assert (ours.pop("bounds_check_mode"), theirs.pop("bounds_check_mode")) == ("FATAL", "WARNING")
    assert ours == {name: value for name, value in theirs.items() if name not in options.SATISFIED}


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ({"location": EmbeddingLocation.MANAGED_CACHING}, "caches or unified memory"),
        ({"location": EmbeddingLocation.MANAGED}, "caches or unified memory"),
        ({"location": EmbeddingLocation.MTIA}, "MTIA"),
        ({"cache_algorithm": CacheAlgorithm.LFU}, "caches (cache_algorithm=LFU)"),
        ({"cache_precision": SparseType.FP16}, "caches (cache_precision=FP16)"),
        ({"weights_precision": SparseType.INT8}, "INT8 as the precision of a table"),
        ({"output_dtype": SparseType.INT8}, "INT8 as output_dtype"),
        ({"optimizer": EmbOptimType.NONE}, "the optimizer NONE"),
        ({"weight_decay": 0.1}, "weight_decay=0.1 for EXACT_SGD"),
        ({"momentum": 0.9}, "momentum=0.9 for EXACT_SGD"),
        ({"optimizer": ADAM, "max_norm": 1.0}, "max_norm=1.0 for ADAM"),
        ({"optimizer": ROWWISE, "weight_decay": 0.1}, "NONE: set that to L2 or DECOUPLE"),
        (
            {"optimizer": ADAM, "weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.L2},
            "L2: set that to NONE or DECOUPLE",
        ),
        ({"optimizer": ROWWISE, "weight_decay_mode": WeightDecayMode.COUNTER}, "mode COUNTER"),
        ({"max_gradient": 0.5}, "set gradient_clipping=True"),
        *(({name: 7}, f"({name}=7)") for names in options.LACKING.values() for name in names),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_we_lack_is_refused(chosen, words):
    with pytest.raises(NotImplementedError, match=f"do not support .*{re.escape(words)}"):
        fused(**chosen)


def test_other_requests_that_we_cannot_meet_are_refused():
    with pytest.raises(TypeError, match="no option 'betas'"):
        fused(betas=(0.9, 0.99))
    tables = fused()
    for request, words in (
        (lambda: fused(optimizer=Optimizer("adam"), eps=0.1), "eps beside an Optimizer"),
        (lambda: tables(*CALL, feature_requires_grad=t(1, 0)), "feature_requires_grad"),
        (lambda: tables(*CALL, hash_zch_identities=t(1)), "hash_zch_identities"),
        (lambda: tables.update_hyper_parameters({"lower_bound": 1}), "lower_bound"),
        (lambda: tables.reset_embedding_weight_momentum(t(0), t(0, 1), t(0), t(0)), "pruning"),
        (lambda: setattr(tables, "weights_dev", torch.ones(1)), "replacing their storage"),
        (lambda: DenseTables([(3, 4)], use_mtia=True), "MTIA"),
        (lambda: QuantizedCommCodec(SparseType.FP8), "FP8 as the precision of a collective"),
        (lambda: QuantizedCommCodec(SparseType.FP16, output_dtype=SparseType.BF16), "gives FP32"),
        (MODULES["fbgemm_gpu.tbe.ssd"]["SSDTableBatchedEmbeddingBags"], "tables on SSD"),
    ):
        with pytest.raises(NotImplementedError, match=words):
            request()


@pytest.mark.parametrize(
    ("choice", "given", "expected"),
    [
        ("EXACT_ADAGRAD", {"eps": 0.5, "weight_decay": 0.0}, Optimizer("adagrad", eps=0.5)),
        ("PARTIAL_ROWWISE_ADAM", {"beta1": 0.5}, Optimizer("partial_rowwise_adam", beta1=0.5)),
        ("LAMB", {"weight_decay": 0.5}, Optimizer("lamb", weight_decay=0.5)),
        ("PARTIAL_ROWWISE_LAMB", {"beta2": 0.5}, Optimizer("partial_rowwise_lamb", beta2=0.5)),
        ("LARS_SGD", {"eta": 0.5, "momentum": 0.0}, Optimizer("lars", eta=0.5, momentum=0.0)),
    ],
)
def test_the_optimizers_that_no_case_trains_get_their_settings(choice, given, expected):
    assert optimizers.make_optimizer(EmbOptimType[choice], WeightDecayMode.NONE, given) == expected


@pytest.mark.parametrize(("mode", "rows"), [("L2", [1, 0.9, 0.9]), ("DECOUPLE", [1, 0.85, 0.85])])
def test_the_mode_chooses_the_weight_decay_even_when_it_is_set_later(mode, rows):
    tables = fused(optimizer=ROWWISE, weight_decay_mode=WeightDecayMode[mode])
    tables.update_hyper_parameters({"lr": 0.1, "weight_decay": 0.5})
    assert stepped(tables) == pytest.approx(rows)
    squares = [0, 2.5**2, 1.5**2] if mode == "L2" else [0, 4, 1]
    assert tables.split_optimizer_states()[0][0].tolist() == squares


def test_clipping_and_the_rate_reach_the_update():
    tables = fused(optimizer=Optimizer("sgd", lr=2.0), gradient_clipping=True, max_gradient=0.25)
    assert stepped(tables, gradient=9.0) == [1, 0, 0.5]
    tables.set_learning_rate(1.0)
    assert stepped(tables, gradient=-9.0) == [1, 0.5, 0.75]


def test_a_bad_id_raises_unless_a_mode_asks_to_skip_it():
    call = (t(1, 3, 0), t(0, 2, 3))
    for chosen in ({}, {"bounds_check_mode": BoundsCheckMode.NONE}):
        with pytest.raises(RuntimeError, match="ids"):
            fused(**chosen)(*call)
    for mode in (BoundsCheckMode.WARNING, BoundsCheckMode.V2_IGNORE):
        tables = fused(bounds_check_mode=mode, learning_rate=1.0)
        assert stepped(tables, call) == [1, 0, 1]
        assert (tables.bounds_check_warning.item(), call[0].tolist()) == (1, [1, 3, 0])


def test_the_weights_are_where_their_location_says():
    for location, sizes in ((EmbeddingLocation.HOST, [24, 0]), (EmbeddingLocation.DEVICE, [0, 24])):
        tables = fused(location, device="meta", learning_rate=0.5)
        assert [len(tables.weights_host), len(tables.weights_dev)] == sizes
        assert tables.get_learning_rate() == 0.5


def test_a_shared_output_takes_pieces_anywhere_and_passes_on_the_others_gradient():
    tables, earlier = fused(learning_rate=1.0), torch.zeros(12, requires_grad=True)
    variable = {"batch_size_per_feature_per_rank": [[1], [1]], "vbe_output_offsets": t(8, 0)[None]}
    shared = tables(*CALL, **variable, vbe_output=earlier.clone())
    assert shared.tolist() == [1] * 4 + [0] * 4 + [3] * 4
    shared.backward(torch.tensor([1.0, 2.0, 3.0]).repeat_interleave(4))
    assert earlier.grad.tolist() == [0] * 4 + [2] * 4 + [0] * 4
    assert [w[:, 0].tolist() for w in tables.split_embedding_weights()] == [[1, -5, -2], [0, 1, 1]]
    with pytest.raises(ValueError, match="no room for 4 elements at 8"):
        tables(*CALL, **variable, vbe_output=torch.empty(11))


@pytest.mark.parametrize("precision", ["FP32", "FP16", "BF16"])
def test_a_collective_sends_what_fbgemm_sends(peer, precision):
    module = importlib.import_module("fbgemm_gpu.quantize_comm")
    ours, numbers = QuantizedCommCodec(SparseType[precision]), torch.tensor([0.1, -1e6, torch.inf])
    theirs = module.QuantizedCommCodec(module.SparseType[precision])
    assert_same(ours.encode(numbers), theirs.encode(numbers))
    assert_same(ours.decode(ours.encode(numbers)), theirs.decode(theirs.encode(numbers)))


def test_a_loss_scale_keeps_a_gradient_that_half_precision_would_lose():
    codec, tiny = QuantizedCommCodec(SparseType.FP16, loss_scale=2.0**20), torch.tensor([2.0**-30])
    assert codec.decode(codec.encode(tiny)).equal(tiny)


def test_copies_of_an_optimizer_are_equal_so_that_torchrec_batches_their_tables():
    own = Optimizer("ftrl", ROOT / "examples/ftrl.yaml", l1=0.1)
    assert len({own, copy.deepcopy(own), own.with_settings(l1=0.2)}) == 2


def test_an_installed_fbgemm_gives_up_its_tables_only_on_request_and_gets_them_back():
    kernels = optional_module("torchrec.distributed.batched_embedding_kernel")
    training = importlib.import_module(TRAINING)

    def classes():
        names = ("SplitTableBatchedEmbeddingBagsCodegen", "DenseTableBatchedEmbeddingBagsCodegen")
        return [getattr(module, name) for module in (training, kernels) for name in names]

    before = classes()
    theirs = fused(kind=before[0])
    with jagforge_ops.take_over():
        assert classes() == before
        with jagforge_ops.take_over(tables=True):
            with jagforge_ops.take_over(tables=True):
                ours = fused(pooling_mode=training.PoolingMode.MEAN)
            assert classes() == [FusedTables, DenseTables] * 2
            assert isinstance(theirs, FusedTables) and not isinstance(theirs, DenseTables)
            assert ours(*CALL).tolist() == [[1] * 8]
        assert classes() == before and not isinstance(theirs, FusedTables)
    jagforge_ops.take_over(tables=True).restore()
    assert classes() == before
    with pytest.raises(RuntimeError, match="has been restored"):
        ours(*CALL)


def test_torchrecs_unsharded_fused_collection_trains():
    torchrec = optional_module("torchrec")
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    config = torchrec.EmbeddingBagConfig(3, 4, name="a", feature_names=["a"])
    with jagforge_ops.take_over(tables=True):
        model = FusedEmbeddingBagCollection([config], torch.optim.SGD, {"lr": 1.0})
        [weight] = model.state_dict().values()
        expected = weight - t(0, 2, 1)[:, None]
        batch = torchrec.KeyedJaggedTensor(["a"], t(1, 2, 1), lengths=t(3))
        model(batch).values().sum().backward()
    torch.testing.assert_close(weight, expected)
