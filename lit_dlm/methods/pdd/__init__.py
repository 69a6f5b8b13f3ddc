"""Few-step distillation of a Sigma model (arXiv 2610.02665, version 1, appendix I)."""

from lit_dlm.methods.pdd.decoding import StudentSampler
from lit_dlm.methods.pdd.module import PDDStudent

__all__ = ["PDDStudent", "StudentSampler"]
