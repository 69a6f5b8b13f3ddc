import pytest
import torch

from lit_dlm import UserError
from tests.methods.every_method import DECODERS, decoder
from tests.tiny import random_tokens


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error_and_no_text(tmp_path, name, value):
    model = decoder(name, tmp_path)
    with torch.no_grad():
        model.backbone.transformer.model.layers[0].mlp.down_proj.weight[0, 0] = value
    with pytest.raises(UserError, match="not finite"):
        model.generate([random_tokens(5)], max_new_tokens=8)
    with pytest.raises(UserError, match="not finite"):
        model.score([random_tokens(4)], [random_tokens(4)])
