import datetime
import shutil

import pytest
import safetensors.torch
import torch

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.models.pair import open_member
from tests import tiny


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), tiny.make_model())


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope type longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope type dynamic"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantised weights \(awq\)"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "config.json .* not valid"),
        ({"intermediate_size": 64}, "has the shape"),
        ({"num_hidden_layers": 3, "layer_types": None}, "layers.2.* is missing"),
        ({"num_hidden_layers": 1, "layer_types": None}, "layers.1.* has no place"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folder, changes, named):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        tiny.load_decoder(folder)


@pytest.mark.parametrize("stop", ["265", 265.0, [265, "<|im_end|>"]])
def test_a_stop_token_that_is_no_id_is_refused(folder, stop):
    tiny.edit_json(folder / "generation_config.json", eos_token_id=stop)
    with pytest.raises(UserError, match=r"eos_token_id .* no token id"):
        open_member("student", schema.Model(model=str(folder)), None, datetime.date.today())


def test_integer_weights_are_refused(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"quantised weights \(lm_head.weight is I8\)"):
        tiny.load_decoder(folder)


def test_pickled_weights_are_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="never opened"):
        tiny.load_decoder(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_that_is_cut_short_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with pytest.raises(UserError, match=name):
        tiny.load_decoder(folder)
