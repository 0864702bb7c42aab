"""Adapters and FP8 checkpoints load as the whole models that they stand for."""

import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import opd_jax
from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.models import exporting, fp8, lora, source, weights
from tests import reference, tiny
from tests.models import families
from tests.models.test_decoder import logits_error
from tests.step import stepping


def assert_same_weights(folder, expected):
    ours, theirs = (weights.by_name(tiny.load_decoder(own)) for own in (folder, expected))
    assert ours.keys() == theirs.keys()
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-6), ours, theirs)


def save_adapter(folder, base, **options):
    """Also saves the model that peft merges from it."""
    described = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | options)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), described)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter", tiny.save_model(folder / "merged", model.merge_and_unload())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), tiny.make_model())


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True, "bias": "all"},
        {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {"layers.0.*": 20}},
        {"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_an_adapter_loads_as_peft_merges_it(base, options, tmp_path):
    assert_same_weights(*save_adapter(tmp_path, base, **options))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_so_does_one_of_a_model_with_a_tower(family, tmp_path):
    adapter, merged = save_adapter(tmp_path, families.save(tmp_path / "base", family))
    assert_same_weights(adapter, merged)


def test_an_adapter_of_an_adapter_follows_a_change_to_their_base(base, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    first, merged = save_adapter(tmp_path / "first", own)
    second, expected = save_adapter(tmp_path / "second", merged)
    tiny.edit_json(second / "adapter_config.json", base_model_name_or_path=str(first))
    assert_same_weights(second, expected)
    before = source.open_model(str(second)).revision()
    tiny.save_model(own, tiny.make_model(seed=5))
    assert source.open_model(str(second)).revision() != before


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_dora": True}, "use_dora.*merge_and_unload"),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"lora_alpha": "16"}, "lora_alpha a number without quotes"),
        ({"alpha_pattern": {"*q_proj": 4}}, "regular expressions"),
        ({"base_model_name_or_path": "/nowhere"}, "/nowhere.*base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "another model as its base"),
        ({"base_model_name_or_path": "{own}"}, "another model as its base"),
        ({"base_model_name_or_path": "{other}"}, "does not fit its base at model.layers.0"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(base, pair, changes, named, tmp_path):
    adapter, _ = save_adapter(tmp_path, base)
    places = {"{own}": str(adapter), "{other}": str(pair.teacher)}
    tiny.edit_json(
        adapter / "adapter_config.json", **{k: places.get(str(v), v) for k, v in changes.items()}
    )
    with pytest.raises(UserError, match=named):
        tiny.load_decoder(adapter)


def test_new_adapters_on_an_adapter_export_as_one_that_peft_loads(base, tmp_path):
    first, _ = save_adapter(tmp_path, base, target_modules=["q_proj", "up_proj"])
    settings = schema.Lora(rank=2, targets=("q_proj", "o_proj"))
    model = lora.start(tiny.load_decoder(first), settings, stepping.mesh(), 0)
    model = lora.with_trainable(model, jax.tree.map(lambda x: x + 0.05, lora.trainable(model)))
    files = source.open_model(str(first))
    exporting.export_adapter(model, tmp_path / "both", settings=settings, source=files)
    assert (
        logits_error(model, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "both")) < 1e-4
    )


def test_a_folder_with_a_model_and_an_adapter_is_ambiguous(base, tmp_path):
    adapter, merged = save_adapter(tmp_path, base)
    with pytest.raises(UserError, match="both a whole model and an adapter"):
        tiny.load_decoder(shutil.copytree(adapter, merged, dirs_exist_ok=True))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_moe", "gemma3", "olmo3"])
def test_our_adapter_loads_here_and_in_peft_and_trains_on(family, pair, tmp_path):
    own = families.pair(pair, tmp_path, family, "smollm3")
    result = opd_jax.train(own.config({"lora.rank": 4}), tmp_path / "run")
    assert result.metrics[-1]["signal/sampler_logprob_gap"] < 1e-4
    assert_same_weights(result.adapter_path, result.export_path)
    start, exported = reference.load(own.student), reference.load(result.export_path)
    adapted = peft.PeftModel.from_pretrained(reference.load(own.student), result.adapter_path)
    before, *after = (
        reference.logits(x, [1, 2], [3, 4]).detach() for x in (start, exported, adapted)
    )
    assert (after[0] - after[1]).abs().max() < 1e-4 < 1e-2 < (after[0] - before).abs().max()

    changes = dict.fromkeys(("student.model", "teacher.model"), str(result.adapter_path))
    again = opd_jax.train(
        own.config(changes | {"teacher.model": str(result.export_path)}), tmp_path / "again"
    )
    assert again.metrics[0]["train/loss"] < 1e-6
    assert type(reference.load(again.export_path)) is type(exported)


def in_fp8(weight, block):
    """Returns the rounded weight, a scale for each block, and the values that the two stand for."""
    *experts, outputs, inputs = weight.shape
    rows, columns = block[0] or outputs, block[1] or inputs
    scale = 0.01 + 0.01 * torch.rand(*experts, -(-outputs // rows), -(-inputs // columns))
    spread = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[
        ..., :outputs, :inputs
    ]
    rounded = (weight / spread).to(torch.float8_e4m3fn)
    return rounded, scale.squeeze() if block == (0, 0) else scale, rounded.float() * spread


@pytest.mark.parametrize("block", [["128", "128"], 128, [0, 0]])
def test_a_block_size_that_is_not_whole_numbers_is_refused(block):
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    with pytest.raises(UserError, match="size of its FP8 blocks"):
        fp8.dequantised({}, config, "model")


BY_BLOCK = {"quant_method": "fp8", "weight_block_size": [10, 14]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


@pytest.mark.parametrize(
    ("family", "config", "block", "suffix"),
    [
        ("qwen3_moe", BY_BLOCK, (10, 14), "_scale_inv"),
        ("qwen3_5_moe", BY_BLOCK, (10, 14), "_scale_inv"),
        ("mistral", COMPRESSED, (1, 0), "_scale"),
        ("mistral", {"quant_method": "fp8"}, (0, 0), "_scale"),
    ],
)
def test_fp8_loads_as_its_values_and_exports_unquantised(family, config, block, suffix, tmp_path):
    exact = families.save(tmp_path / "exact", family)
    folder, file = shutil.copytree(exact, tmp_path / "fp8"), "model.safetensors"
    tensors = safetensors.torch.load_file(exact / file)
    stored = dict(tensors)
    for name in [name for name in tensors if "_proj" in name and tensors[name].ndim > 1]:
        stored[name], stored[name + suffix], tensors[name] = in_fp8(tensors[name], block)
        stored[name.replace(".weight", "") + ".input_scale"] = torch.tensor(1.0)
    safetensors.torch.save_file(tensors, exact / file)
    safetensors.torch.save_file(stored, folder / file)
    tiny.edit_json(folder / "config.json", quantization_config=config)
    assert_same_weights(folder, exact)

    files, out = source.open_model(str(folder)), tmp_path / "out"
    exporting.export(
        tiny.load_decoder(folder), out, source=files, template="", stop_ids=[], dtype="float32"
    )
    assert "quantization_config" not in (out / "config.json").read_text()
    assert_same_weights(out, exact)

    safetensors.torch.save_file(
        {k: x for k, x in stored.items() if not k.endswith(suffix)}, folder / file
    )
    with pytest.raises(UserError, match="in FP8, without scales"):
        tiny.load_decoder(folder)
