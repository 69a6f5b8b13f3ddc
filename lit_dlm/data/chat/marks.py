"""Fields that say whether a chat row is to be learnt at all, or that it needs more than text."""

from collections.abc import Collection, Mapping
from typing import Any

from lit_dlm.data.chat.values import as_weight, field_name, is_blank, preview
from lit_dlm.errors import UserError

_LABELS = ("label", "kto_tag")
_WEIGHTS = ("weight", "loss_weight", "sample_weight")
_REFUSED = {
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "only text can be read"),
    "documents": "they would not reach the model; put them into the prompt",
    "chat_template_kwargs": "the template has one set of them, model.chat_template_kwargs",
    "involved_classes": "BFCL keeps those tools in another file; give them as model.tools",
}
MARKS = (*_LABELS, *_WEIGHTS, *_REFUSED)


def refuse_unreadable(fields: Mapping[str, Any]) -> None:
    for name in _REFUSED.keys() & fields.keys():
        if not is_blank(fields[name]):
            raise refusal(name, f"the row has `{name}`, and {_REFUSED[name]}")


def is_wanted(fields: Mapping[str, Any], mapped: Collection[str], *, as_prompts: bool) -> tuple[bool, list[str]]:
    """Whether the row's answer is a good one, and the fields that say so. Other labels, such as topics, say nothing."""
    verdicts = {}
    for name in (name for name in _LABELS if not is_blank(fields.get(name))):
        spelt, is_meant = field_name(fields[name]), name != "label" or name in mapped
        if spelt in ("true", "false") or is_meant:
            verdicts[name] = as_weight(fields[name], name) > 0
        elif spelt in ("0", "0.0") and not as_prompts:
            cause = "`label` is 0, which may be a class or mark a bad answer. For the latter, add `label: label`"
            raise refusal(name, f"{cause} to data.fields")
    for name in (name for name in _WEIGHTS if not is_blank(fields.get(name)) and not as_prompts):
        if field_name(fields[name]) not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise refusal(name, f"`{name}` is {preview(fields[name])}, and rows can be weighted only by 0 or 1")
        verdicts[name] = as_weight(fields[name], name) > 0
    return all(verdicts.values()), list(verdicts)


def refusal(name: str, cause: object) -> UserError:
    return UserError(f"{cause}. To pass over this field, give --data.fields '{{{name}: \"\"}}'")
