"""Next-token prediction: where every other method starts, and what it is compared with."""

from lit_dlm.methods.autoregressive.module import Autoregressive

__all__ = ["Autoregressive"]
