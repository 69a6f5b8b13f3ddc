"""Against speculators' own PyTorch models, which `make peers` installs."""

import pytest
import torch
from torch.testing import assert_close

import lit_dlm
from benchmarks.speculators_peer import PEERS, Peer, import_speculators
from lit_dlm.methods.dlite import LayerConfig, MarkovHead
from tests.cli.shell import run
from tests.methods.dlite.drafters import (
    DFLASH,
    DSPARK,
    SLIDING,
    K,
    draft_logits,
    drafter_for,
    greedy,
    predictions,
    shaken,
)
from tests.tiny import chat, documents, random_tokens, whole_batch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PEERS.is_dir(), reason="needs `make peers`")]

TEXT, ANCHORS = random_tokens(30), [1, 7, 20]
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OURS = {
    "DFlash": DFLASH,
    "DFlash, a window": {**DFLASH, "history": 4, "target_layers": [1]},
    "DFlash, scaled RoPE": {**DFLASH, "family": "llama", "config": {"rope_parameters": LLAMA3}},
    "DSpark": DSPARK,
    "DSpark, a draft vocabulary": {**DSPARK, "vocabulary_size": 100, "head": MarkovHead(4, confidence="hidden")},
    "DSpark, masks predict": {**DSPARK, "anchor_predicts": False, "head": MarkovHead(4), "layer_config": SLIDING},
    "DSpark, its own sizes": {**DSPARK, "layer_config": LayerConfig(2, 1, 12, 20, 1e-2, YARN)},
}
SLIDES = {"use_sliding_window": True, "sliding_window": 5}
THEIRS = {
    "DFlash": ("dflash", {}, {}),
    "DFlash, as it trains by default": ("dflash", {**SLIDES, "layer_types": ["sliding_attention"] * 2}, {}),
    "DFlash, Llama's config": ("dflash", {"model_type": "llama", "rope_parameters": LLAMA3}, {"draft_vocab_size": 90}),
    "DSpark": ("dspark", {"rope_parameters": YARN}, {"draft_vocab_size": 90}),
    "DSpark, mixed layers": (
        "dspark",
        {**SLIDES, "layer_types": ["sliding_attention", "full_attention"]},
        {"sliding_window_non_causal": True, "sample_from_anchor": False, "confidence_head_with_markov": False},
    ),
}


def exported(model, folder, flags="--layout speculators"):
    model.save(folder / "ours")
    run(f"export {folder / 'ours'} {folder / 'export'} {flags}")
    return folder / "export"


def assert_same_logits(model, peer):
    taps, _ = peer.read(TEXT)
    theirs = [peer.draft(taps[:place], TEXT[place], TEXT[place + 1 :])[1] for place in ANCHORS]
    assert_close(draft_logits(model, TEXT, ANCHORS), torch.stack(theirs), atol=1e-4, rtol=0)


def their_drafter(folder, kind, layers, settings):
    from transformers import AutoConfig

    target = drafter_for(folder)[1].config
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 12, "intermediate_size": 20}
    shared = {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size, "max_position_embeddings": 8192}
    config = AutoConfig.for_model(**{"model_type": "qwen3", "num_hidden_layers": 2, **sizes, **shared, **layers})
    size = settings.get("draft_vocab_size", target.vocab_size)
    chosen = torch.randperm(target.vocab_size)[:size].sort().values
    model = (
        import_speculators()
        .SpeculatorModel.registry[kind]
        .from_training_args(
            config,
            torch.isin(torch.arange(target.vocab_size), chosen),
            chosen - torch.arange(size),
            verifier_name_or_path=str(folder / "target"),
            **{"draft_vocab_size": size, "target_layer_ids": [1, 2], "mask_token_id": 9, "markov_rank": 4, **settings},
        )
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder / "theirs")
    return folder / "theirs"


@pytest.mark.parametrize("settings", OURS.values(), ids=OURS)
def test_our_drafter_has_the_same_logits_there(tmp_path, settings):
    model = shaken(drafter_for(tmp_path, **settings)[0])
    if size := settings.get("vocabulary_size"):
        model.vocabulary.copy_(torch.randperm(250)[:size].sort().values)
    assert_same_logits(model, Peer(exported(model, tmp_path)))


@pytest.mark.parametrize(("kind", "layers", "settings"), THEIRS.values(), ids=THEIRS)
def test_their_drafter_has_the_same_logits_here_and_after_an_export(tmp_path, kind, layers, settings):
    folder = their_drafter(tmp_path, kind, layers, settings)
    model = lit_dlm.load(folder)
    assert_same_logits(model, Peer(folder))
    assert_same_logits(model, Peer(exported(model, tmp_path)))


def test_their_converter_reads_z_labs_layout_as_we_write_it(tmp_path):
    model = shaken(drafter_for(tmp_path, **DFLASH)[0])
    import_speculators()
    from speculators.convert.dflash.converter import DFlashConverter

    DFlashConverter().convert(exported(model, tmp_path, ""), tmp_path / "converted", str(tmp_path / "target"))
    assert_same_logits(model, Peer(tmp_path / "converted"))


def test_dsparks_loss_is_theirs(tmp_path):
    model = shaken(drafter_for(tmp_path, **DSPARK)[0])
    peer, place = Peer(exported(model, tmp_path)), 7
    from speculators.losses import resolve_loss_config

    before_norm = []
    peer.target.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
    taps, _ = peer.read(TEXT[: place + K + 1])
    ids = torch.tensor([TEXT[: place + K + 1]])
    # L1 is twice their total variation.
    losses = resolve_loss_config('{"ce": 0.1, "tv": 1.8}', "eager")
    labelled = (torch.arange(ids.shape[1]) >= place).long()[None]
    options = {"loss_config": losses, "tv_loss_fn": losses["tv"][0], "max_anchors": 1}
    theirs = peer.drafter(taps[None], ids, labelled, before_norm[0], 0 * ids, **options)[1]
    ours = predictions(model, TEXT, [place]).loss("dspark") * torch.exp(-torch.arange(K) / 4)
    assert_close(ours.mean(), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [DFLASH, {**DSPARK, "layer_config": SLIDING}], ids=["DFlash", "DSpark"])
def test_decoding_with_their_model_takes_our_rounds(tmp_path, settings):
    model, plain = drafter_for(tmp_path, **settings)
    prompts = [random_tokens(length) for length in (4, 9, 13)]
    batch = whole_batch(documents(*(chat(prompt, greedy(plain, prompt, 16)) for prompt in prompts)))
    optimizer = torch.optim.Adam(model.drafter.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
    peer, stops = Peer(exported(model, tmp_path)), list(model.codec.stop_token_ids)
    ours = [(r.token_ids, r.stats.speculation["drafter"].rounds) for r in model.generate(prompts, max_new_tokens=24)]
    assert ours == [peer.decode(prompt, 24, stops) for prompt in prompts]
    assert 1.2 < sum(len(tokens) - 1 for tokens, _ in ours) / sum(rounds for _, rounds in ours) < K
