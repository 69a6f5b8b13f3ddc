import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import lit_dlm
from lit_dlm import BlockDLM, DataModule, SigmaContinuous, UserError
from tests.methods.sigma.models import sigma_model
from tests.tiny import tiny, write_rows


def fit(model, folder, **settings):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"{i}", "answer": f"is {i} pens"} for i in range(20)])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = Trainer(max_steps=1, **quiet, **settings)
    trainer.fit(model, DataModule(train=rows))
    return trainer


def test_a_step_under_bf16_leaves_the_geometry_in_full_precision_with_finite_gradients(tmp_path):
    model, gradients = sigma_model(), []
    geometry = model.denoiser.geometry
    for parameter in geometry.parameters():
        parameter.register_hook(gradients.append)
    logged = fit(model, tmp_path, precision="bf16-mixed").callback_metrics
    assert len(gradients) == 5
    assert all(g.dtype == torch.float32 and g.isfinite().all() and g.abs().max() > 0 for g in gradients)
    # Adam's first step is its rate, which in bf16 would not change a 6.
    assert (geometry.schedule.endpoints - torch.tensor([-3, 6])).abs().tolist() == pytest.approx([0.01, 0.01], abs=1e-4)
    names = "bound prior reconstruction diffusion perplexity_bound ar_perplexity gamma_0 gamma_1 susreg"
    for name in [*names.split(), "schedule_shape_at_0.5", "effective_dimension", "neighbour_distance_median"]:
        assert logged[f"val/{name}"].isfinite()

    model.save(tmp_path / "model")
    half = lit_dlm.load(tmp_path / "model", device="cpu", dtype=torch.bfloat16)
    assert_close(half.denoiser.state_dict(), model.denoiser.state_dict(), atol=0, rtol=0)
    assert half.generate("hi", max_new_tokens=3)[0].token_ids


def test_a_warm_start_from_a_block_dlm_keeps_its_backbone_and_starts_the_rest_afresh(tmp_path):
    start = tiny(BlockDLM, block_size=3)
    start.save(tmp_path / "start")
    model = SigmaContinuous(str(tmp_path / "start"))
    assert_close(model.backbone.state_dict(), start.backbone.state_dict())
    assert (model.block_size, model.freeze_geometry) == (32, False)
    assert not any(
        layer.weight.any() for layer in (model.denoiser.head, model.denoiser.from_estimate, model.denoiser.from_level)
    )
    inputs = model.denoiser.inputs(torch.randn(500, 16), torch.tensor(6.0))
    assert float(inputs.std() / model.backbone.token_embeddings.std()) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("settings", "moves"), [({}, False), ({"freeze_geometry": False}, True)])
def test_fine_tuning_a_sigma_freezes_its_geometry_unless_told_otherwise(tmp_path, settings, moves):
    start = sigma_model(latent_size=8)
    start.save(tmp_path / "start")
    model = SigmaContinuous(str(tmp_path / "start"), **settings)
    assert_close(model.state_dict(), start.state_dict())
    fit(model, tmp_path)
    for name, before in start.denoiser.state_dict().items():
        assert torch.equal(model.denoiser.state_dict()[name], before) == (name.startswith("geometry") and not moves), (
            name
        )


def test_a_model_with_missing_geometry_is_an_error(tmp_path):
    sigma_model().save(tmp_path / "model")
    file = tmp_path / "model" / "method.safetensors"
    save_file({name: value.clone() for name, value in load_file(file).items() if "endpoints" not in name}, file)
    description = file.with_name("lit_dlm.json")
    description.write_text(description.read_text().replace('"checksums"', '"unused"'))
    with pytest.raises(UserError, match=r"1 missing weights, such as denoiser\.geometry\.schedule\.endpoints"):
        lit_dlm.load(tmp_path / "model")
    file.unlink()
    with pytest.raises(UserError, match="9 missing weights"):
        lit_dlm.load(tmp_path / "model")


def test_autocast_and_a_cast_of_the_model_change_nothing_but_the_operands_of_the_head():
    model, z, hidden, targets = sigma_model(), torch.randn(5, 16).double(), torch.randn(5, 32), torch.arange(5)
    denoiser, gamma = model.denoiser, torch.tensor(1.0).double()
    hidden, denoiser.head.weight.data = (x.bfloat16().float() for x in (hidden, denoiser.head.weight))

    def outputs():
        susreg = model.susreg.statistic(denoiser.geometry.table(), torch.Generator().manual_seed(0))
        return (
            denoiser.inputs(z, gamma, z),
            denoiser.mean(hidden, z, gamma),
            denoiser.mean(hidden, z, gamma, head=denoiser.rounded_head()),
            denoiser.errors(hidden, z.float(), targets),
            susreg,
        )

    expected = outputs()
    model.to(torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(outputs(), expected, atol=0, rtol=0)
