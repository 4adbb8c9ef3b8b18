"""Each fast path against the stock one, in one process."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

from ftrun import Settings, UserError
from ftrun.planning.memory import LOGITS_IN_A_CHUNK
from ftrun.training import adapters, fast_lora
from ftrun.training.batches import collate
from ftrun.training.forward import Paths, Scorer
from ftrun.training.group import Group
from ftrun.training.model import decoder_layers, open_model, unlearned_tokens
from ftrun.training.placement import Placement
from ftrun.training.probe import choose_paths, why_not_varlen
from support import tiny
from support.reference import summed_loss

CPU = torch.device("cpu")
FAST = Paths(flat=True, chunked_loss=True, fast_lora=True)
chance = np.random.RandomState(0)
EXAMPLES = [
    (tokens := chance.randint(3, 300, length), np.where(np.arange(length) < length // 2, -100, tokens))
    for length in (40, 3, 23)
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(architecture):
        if architecture not in made:
            made[architecture] = tiny.make_model(tmp_path_factory.mktemp(architecture), architecture)
        return made[architecture]

    return folder


def build(folder, device=CPU, dtype=torch.float32, **given):
    settings = Settings(**{"model_dir": folder, "method": "lora", "lora_dropout": 0} | given)
    model = base = open_model(settings)
    linear = set(adapters.linear_layers(base).values()) if settings.quantized else set()
    if settings.uses_adapter:
        model = adapters.add_adapter(base, settings, [])
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
    placement = Placement(
        settings=settings, device=device, dtype=dtype, trainable_dtype=torch.float32, to_quantize=linear
    )
    placement.place(model, decoder_layers(base), lambda block: None)
    return model.train(), Scorer(base, dtype)


def gradients(model, loss):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]
    )


def probed(model, scorer, longest=40, device=CPU):
    @torch.no_grad()
    def token_losses(examples):
        return model.eval()(micro_batch=collate(examples, device, padded=not scorer.paths.flat))["token_losses"]

    return choose_paths(scorer, token_losses, EXAMPLES, longest, Group(device=device))


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("architecture", sorted(tiny.ARCHITECTURES.keys() - {"mamba"}))
def test_loss_and_gradients_are_the_stock_models(folders, monkeypatch, architecture, method):
    monkeypatch.setitem(LOGITS_IN_A_CHUNK, "cpu", 320 * 7)
    model, scorer = build(folders(architecture), method=method)
    expected = sum(summed_loss(model, example) for example in EXAMPLES)
    expected_gradients = gradients(model, expected)
    scorer.use(FAST)
    loss = model(micro_batch=collate(EXAMPLES, CPU, padded=False))["loss"]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (gradients(model, loss) - expected_gradients).norm() < 1e-4 * expected_gradients.norm()
    assert bool(scorer.lora_layers) == (method == "qlora" or (method == "lora" and architecture != "gpt2"))


def test_fast_dropout_has_the_right_rate_and_gradients():
    inputs, down, up = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5, 6), (2, 6), (4, 2))
    )
    weight = torch.randn(4, 6, dtype=torch.float64)
    torch.manual_seed(0)
    output = fast_lora.LoraFunction.apply(inputs, down, up, weight, None, lambda same: same, 2.0, 0.25)
    torch.manual_seed(0)
    keep, _ = fast_lora.keep_mask(inputs, 0.25)
    expected = inputs @ weight.T + 2.0 * (inputs * keep / 0.75) @ down.T @ up.T
    torch.testing.assert_close(output, expected)
    for ours, theirs in zip(
        *(torch.autograd.grad(y.square().sum(), (inputs, down, up)) for y in (output, expected)), strict=True
    ):
        torch.testing.assert_close(ours, theirs)
    keep, share = fast_lora.keep_mask(torch.empty(1_000_000), 0.05)
    assert keep.float().mean().item() == pytest.approx(0.95, abs=1e-3) == share


def test_recomputing_repeats_the_dropout_mask(folders):
    found = []
    for recompute in (False, True):
        model, scorer = build(folders("llama"), lora_dropout=0.3)
        if recompute:
            scorer.model.activation_checkpointing_enable({"use_reentrant": False})
        scorer.use(FAST)
        torch.manual_seed(1)
        found.append(gradients(model, model(micro_batch=collate(EXAMPLES, CPU, padded=False))["loss"]))
    torch.testing.assert_close(*found)


def test_the_probe_keeps_every_path_that_agrees(folders):
    assert probed(*build(folders("mistral"))) == FAST


def test_the_probe_catches_a_layer_that_mixes_examples(folders, capsys):
    model, scorer = build(folders("llama"))
    scorer.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    assert probed(model, scorer) == replace(FAST, flat=False)
    assert "Micro-batches are padded: the fast path's losses differed" in capsys.readouterr().err


def test_the_probe_catches_an_unknown_rule_for_logits(folders):
    model, scorer = build(folders("granite"))
    scorer.rule = type(scorer.rule)()
    assert probed(model, scorer) == replace(FAST, chunked_loss=False)


def test_a_window_that_only_the_mask_applies_keeps_long_examples_padded(tmp_path):
    folder = tiny.make_model(tmp_path, "phimoe", sliding_window=24, num_local_experts=2)
    assert not probed(*build(folder), longest=40).flat
    assert probed(*build(folder), longest=20).flat


def test_names_are_those_of_pefts_adapter_files(folders):
    config = LoraConfig(use_dora=True, modules_to_save=["norm"], trainable_token_indices=[1], target_modules=["q_proj"])
    model = get_peft_model(open_model(Settings(model_dir=folders("llama"))), config)
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    assert adapters.trainable_parameters(model).keys() == expected.keys()
    assert fast_lora.plain_lora_layers(model, torch.float32) == []


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [
        ("q_proj, v_proj", {"q_proj", "v_proj"}),
        ({"gpt2": ["c_attn"], "^llama": ["up_proj"]}, {"up_proj"}),
        ({"gpt2": ["c_attn"]}, {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}),
    ],
)
def test_targets_come_from_a_list_or_a_map(folders, targets, adapted):
    model, _ = build(folders("llama"), lora_targets=targets)
    assert {name.split(".")[-3] for name in adapters.trainable_parameters(model)} == adapted


@pytest.mark.parametrize(("targets", "message"), [("q_prj", "Did you mean q_proj"), ("lm_head", "output head")])
def test_targets_that_cannot_be_adapted_are_refused(folders, targets, message):
    with pytest.raises(UserError, match=message):
        build(folders("qwen2"), lora_targets=targets)


@pytest.mark.parametrize(
    ("noise", "own_template", "expected"), [(0, True, {1}), (0.05, True, set()), (0.05, False, {1}), (9, False, set())]
)
def test_a_token_is_unlearned_if_its_row_is_another_reserved_ones(folders, noise, own_template, expected):
    model = open_model(Settings(model_dir=folders("llama")))
    rows = model.get_input_embeddings().weight.data
    rows[0] = rows[50]
    rows[1] = rows[0] + noise * rows[100]
    trained_format = SimpleNamespace(stop_token_ids=[2], special_token_ids=[1], template_changed=not own_template)
    assert unlearned_tokens(model, tiny.make_tokenizer(), trained_format) == expected
    rows[2] = 0
    assert unlearned_tokens(model, tiny.make_tokenizer(), trained_format) == expected | {2}


def test_a_base_with_missing_weights_is_refused(tmp_path):
    from safetensors.torch import load_file, save_file

    file = tiny.make_model(tmp_path) / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(file).items() if name != "model.norm.weight"}, file)
    with pytest.raises(UserError, match=r"lacks 1 of the model's weights, such as model\.norm\.weight"):
        open_model(Settings(model_dir=tmp_path))


def test_a_flash_kernel_that_does_not_run_is_reported(folders):
    _, scorer = build(folders("llama"), dtype=torch.bfloat16)
    assert why_not_varlen(scorer, CPU).startswith("flash attention does not run here")


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_on_cuda_the_fast_paths_give_the_stock_gradients(folders, architecture, method):
    device = torch.device("cuda")
    model, scorer = build(folders(architecture), device, torch.bfloat16, method=method)
    paths = probed(model, scorer, device=device)
    assert paths.flat and paths.chunked_loss
    assert paths.varlen_attention == (torch.cuda.get_device_capability()[0] >= 8)
    expected = gradients(model.train(), model(micro_batch=collate(EXAMPLES, device, padded=True))["loss"])
    scorer.use(paths)
    found = gradients(model, model(micro_batch=collate(EXAMPLES, device, padded=False))["loss"])
    assert (found - expected).norm() < 0.05 * expected.norm()
