import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from opd_jax.config import schema
from opd_jax.models import exporting, source
from opd_jax.types import Packed
from tests import tiny
from tests.step import stepping

SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 128, "factor": 4.0}
MODELS = {
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama, biases, no grouping": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "head_dim": 6},
    ),
    "llama 3": (
        "llama",
        {
            "head_dim": 32,
            "rope_parameters": SCALED
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "qwen2, unused window": ("qwen2", {"sliding_window": 4, "use_sliding_window": False}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen3, tied": ("qwen3", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3, tuned yarn": (
        "qwen3",
        {
            "attention_bias": True,
            "rope_parameters": SCALED
            | {"rope_type": "yarn", "beta_fast": 8.0, "truncate": False}
            | {"mscale": 1.5, "mscale_all_dim": 0.5},
        },
    ),
}
PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3, 2, 1, 70, 80], [200, 100, 50]]


def logits_error(decoder, model):
    """Over prompts of three lengths in one pack, against transformers reading each row alone."""
    responses = np.random.default_rng(0).integers(256, size=(4, 40))
    prompt_of_row, tokens, firsts = [0, 1, 1, 2], [], []
    for number, (*start, opening) in enumerate(PROMPTS):
        own = responses[np.equal(prompt_of_row, number)]
        last = len(tokens) + len(start) + own.size - 1
        tokens += [(token, n, last) for n, token in enumerate(start)]
        for response in own:
            firsts.append(len(tokens))
            read = enumerate([opening, *response[:-1]], len(start))
            tokens += [(token, n, firsts[-1] + 39) for n, token in read]
    real = np.ones((1, len(tokens)), bool)
    pack = Packed(*np.array(tokens).T[:, None], real, real, None, None, None, None)

    @jax.jit
    def logits(decoder):
        hidden = decoder(pack, jnp.float32)[0, np.add.outer(firsts, np.arange(40))]
        return hidden @ decoder.head_weight_VD.T

    with torch.no_grad():
        expected = [
            model(torch.tensor([[*PROMPTS[prompt], *response]])).logits[0, -41:-1]
            for prompt, response in zip(prompt_of_row, responses, strict=True)
        ]
    return np.abs(logits(decoder) - np.stack(expected)).max()


def assert_same_greedy_tokens(decoder, model, prompts):
    tables = stepping.tables(model.config.vocab_size, [])
    settings = schema.Sampling(group_size=1, max_new_tokens=16, temperature=0)
    rows = stepping.sampled(stepping.sampling_program(decoder, prompts, settings, tables))
    model.generation_config.eos_token_id = None
    for prompt, ours in zip(prompts, rows.ids_RT, strict=True):
        ids = torch.tensor([prompt])
        theirs = model.generate(ids, attention_mask=ids >= 0, do_sample=False, max_new_tokens=16)
        assert ours.tolist() == theirs[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_tokens_match_transformers(name, tmp_path):
    family, settings = MODELS[name]
    model = tiny.make_model(family, **settings)
    decoder = tiny.load_decoder(tiny.save_model(tmp_path, model))
    assert logits_error(decoder, model) < 1e-4
    assert_same_greedy_tokens(decoder, model, PROMPTS)


def test_sharded_bfloat16_files_with_the_older_config_keys(tmp_path):
    tiny.save_model(tmp_path, tiny.make_model().bfloat16(), max_shard_size="10KB")
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    tiny.edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_scaling=yarn, rope_theta=500
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert model.config.rope_parameters["rope_type"] == "yarn"

    trainable, frozen = tiny.load_decoder(tmp_path), tiny.load_decoder(tmp_path, frozen=True)

    assert (trainable.head_weight_VD.dtype, frozen.head_weight_VD.dtype) == ("float32", "bfloat16")
    assert logits_error(trainable, model) < 1e-4
    assert logits_error(jax.tree.map(jnp.float32, frozen), model) < 1e-4


@pytest.mark.parametrize(("dtype", "shard_bytes"), [("float32", 20_000), ("bfloat16", 10**9)])
@pytest.mark.parametrize("name", ["llama, tied", "qwen2, yarn", "qwen3, tuned yarn"])
def test_the_export_reloads_with_the_changed_weights(
    name, dtype, shard_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(exporting, "SHARD_BYTES", shard_bytes)
    family, settings = MODELS[name]
    folder = tiny.save_model(tmp_path / "original", tiny.make_model(family, **settings))
    changed = jax.tree.map(lambda weight: 0.9 * weight + 0.01, tiny.load_decoder(folder))

    exporting.export(
        changed,
        tmp_path / "export",
        source=source.open_model(str(folder)),
        template=tiny.CHATML,
        stop_ids=[3, 4],
        dtype=dtype,
    )

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert model.dtype == getattr(torch, dtype)
    assert model.generation_config.eos_token_id == [3, 4]
    assert (tmp_path / "export/model.safetensors").exists() == (shard_bytes == 10**9)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", dtype=torch.float32
    )
    assert logits_error(jax.tree.map(lambda w: jnp.float32(w.astype(dtype)), changed), model) < 1e-4
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == tiny.CHATML
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["135M", "135M-Instruct", "360M-Instruct"])
def test_real_smollm2_matches_transformers(name):
    name = f"HuggingFaceTB/SmolLM2-{name}"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    decoder = tiny.load_decoder(name)
    error = logits_error(decoder, model)
    print(f"{name}: largest logit error {error:.1e}")
    assert error < 1e-3
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    assert_same_greedy_tokens(decoder, model, [encode("The capital of France"), encode("2 + 2 =")])
