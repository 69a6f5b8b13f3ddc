"""Small chat templates, each with one habit of a real one, and ways to see what is learnt under them."""

import itertools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lit_dlm.data.chat.codec import Codec

OPEN_REPLY = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
# Raises on null content, and drops tools and calls.
PLAIN = "{% for m in messages %}{{ '<turn>' + m.role + '\n' + m.content + '<end>\n' }}{% endfor %}" + OPEN_REPLY
WITH_TOOLS = (
    "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ '<turn>' + m.role + '\n' + m.content }}"
    "{% for c in m.tool_calls %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "{{ '<end>\n' }}{% endfor %}" + OPEN_REPLY
)
FIRST_CALL_ONLY = WITH_TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
# Shows the reasoning of the last turn only.
REWRITING = (
    "{% for m in messages %}{{ '<turn>' + m.role + '\n' }}"
    "{% if loop.last and m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content + '<end>\n' }}{% endfor %}" + OPEN_REPLY
)
# Shows the system message only while a reply is awaited, and knows no tool role.
MOVING_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}["
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}"
    "{{ m.content }}]{% elif m.role == 'assistant' %}{{ m.content }}<eos>{% endif %}{% endfor %}"
)
# As Qwen3's: reasoning stays only after the last user message, and without thinking the prompt ends with an empty one.
THINKING = (
    "{% set ns = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{{ '<turn>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' and loop.index0 > ns.asked and (loop.last or m.reasoning_content) %}"
    "({{ m.reasoning_content }}){% endif %}{{ m.content + '<end>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% if enable_thinking is false %}(){% endif %}{% endif %}"
)
NO_END_OF_TURN = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_WRITTEN = '{"name": "{{ c.function.name }}", "arguments": ' + _ARGUMENTS + " }"
#: Each writes calls as that family does.
CALLING = {
    family: WITH_TOOLS.replace("CALL {{ c.function.name }} " + _ARGUMENTS, call)
    for family, call in {
        "hermes": f"<tool_call>\n{_WRITTEN}\n</tool_call>",
        "llama": _WRITTEN.replace('"arguments"', '"parameters"'),
        "mistral": f"[TOOL_CALLS][{_WRITTEN}]",
        "ministral": "[TOOL_CALLS]{{ c.function.name }}[ARGS]" + _ARGUMENTS,
    }.items()
}

TOOL = {"type": "function", "function": {"name": "lookup", "parameters": {}}}
CALL = {"id": "1", "type": "function", "function": {"name": "lookup", "arguments": '{"city":"Oslo"}'}}
WRITTEN_CALL = '<tool_call>{"name": "lookup", "arguments": {"city": "Oslo"}}</tool_call>'


def encode_conversation(codec, messages, tools=None):
    return codec.encode_turns([codec.render_conversation(messages, tools)])[0]


def make_codec(template, **options):
    """Bytes and one merge, of two newlines, which can span the join of a prompt and its answer."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", "<eos>", "<turn>", "<end>"])
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 257)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<end>", chat_template=template
    )
    return Codec(tokenizer, **{"stop_token_ids": [], **options})


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def answers(documents):
    """(the tokens before it, its tokens) for each maximal run of supervised tokens."""
    found = []
    for token_ids, supervised in documents:
        assert len(token_ids) == len(supervised)
        start = 0
        for flag, run in itertools.groupby(supervised):
            end = start + len(list(run))
            if flag:
                found.append((token_ids[:start], token_ids[start:end]))
            start = end
    return found


def marked(codec, documents):
    """Each document's text, with «» around what is supervised."""
    texts = []
    for document in documents:
        runs = itertools.groupby(zip(*document, strict=True), key=lambda pair: pair[1])
        pieces = [(flag, codec.tokenizer.decode([token for token, _ in run])) for flag, run in runs]
        texts.append("".join(f"«{text}»" if flag else text for flag, text in pieces))
    return texts


def prompts_of(codec, messages, tools=None):
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    return [codec.encode_prompt(messages[:i], tools) for i in turns]


def learnt(data):
    """The text of each validation document of a DataModule, with «» around what is supervised."""
    documents, codec = data.val_documents(), data._attached().codec
    parts = (tensor.split(documents.lengths.tolist()) for tensor in (documents.token_ids, documents.supervised))
    return marked(codec, [(ids.tolist(), flags.tolist()) for ids, flags in zip(*parts, strict=True)])
