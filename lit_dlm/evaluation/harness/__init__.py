"""Our models in the lm-evaluation-harness, which is an optional extra."""

from importlib.util import find_spec

from lit_dlm.errors import UserError

if find_spec("lm_eval") is None:
    raise UserError("The lm-evaluation-harness is not installed: in the checkout, run `pip install -e '.[harness]'`.")

from lit_dlm.evaluation.harness.code_eval import running_code
from lit_dlm.evaluation.harness.model import HarnessLM

__all__ = ["HarnessLM", "running_code"]
