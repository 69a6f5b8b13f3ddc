"""What every method is: a backbone with its tokenizer, which can generate, score, embed and be saved."""

import copy
import inspect
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lit_dlm import ranks
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.lora import LoRA
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.scaling.layers import Checkpointing
from lit_dlm.costs.method import Costs
from lit_dlm.data.batching.batch import Documents
from lit_dlm.data.chat.codec import Codec, Prompt
from lit_dlm.data.chat.template import adopt_given_template
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.options import split_settings
from lit_dlm.engine.results import Reply
from lit_dlm.engine.row import NOT_FINITE_LOGITS
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.scheduling.schedulers import Schedulers
from lit_dlm.engine.session import Session
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.metrics import Fraction
from lit_dlm.methods import restoring
from lit_dlm.methods.exporting import Export
from lit_dlm.methods.hooks import TrainerHooks
from lit_dlm.methods.prompts import as_prompts
from lit_dlm.storage import formats
from lit_dlm.storage.checkpoints import verify_checkpoint
from lit_dlm.storage.fingerprint import fingerprint_weights
from lit_dlm.storage.settings import class_path, to_json
from lit_dlm.storage.sources import IN_MEMORY, Loaded, ModelName, Source, open_source
from lit_dlm.training.distributed.sharding import own_class, state_on_first_rank
from lit_dlm.training.lightning_internals import has_trainer, is_finding_learning_rate
from lit_dlm.training.optimizer import AdamW, Optimizer
from lit_dlm_kernels import Backend


class Method(TrainerHooks):
    """A way to train and decode a language model.

    A subclass keeps each argument of its `__init__` in an attribute of the same name, which is how it is saved.
    """

    #: The fingerprint of the backbone, if a saved model only refers to it.
    refers_to: str | None = None
    #: How the names of weights start that only training needs.
    unsaved: tuple[str, ...] = ()
    #: What `plan` and the logged MFU go by. The default is next-token training.
    costs: type[Costs] = Costs
    #: The settings that name a model. The first is the one whose tokenizer reads the data.
    model_settings: tuple[str, ...] = ("backbone",)
    #: The settings that leave the results as they are, so that a run may resume with others.
    free_settings: tuple[str, ...] = ("activation_checkpointing", "attention_backend", "torch_compile")
    #: The settings that `__init__` filled in by changing the model. To build it again, they are left out again.
    filled_in: tuple[str, ...] = ()
    #: The settings that are newer than stored runs. At their defaults they are left out, as those runs have it.
    saved_if_changed: tuple[str, ...] = ("float8",)
    #: What `export --layout` may name in place of `as_export`, and the names of the methods that make them.
    export_layouts: ClassVar[Mapping[str, str]] = {}
    #: The `README.md` of a saved model, for a backbone that transformers would open and then run wrongly.
    folder_notice: str | None = None
    #: Whether `score` is the likelihood itself, although `log_likelihoods` takes `draws`.
    scores_exactly = False
    #: The settings that every step reads anew, so that an ablation may change them. A name covers those below it.
    changeable: tuple[str, ...] = ("optimizer.min_lr_ratio", "optimizer.warmup_ratio")

    def __init__(
        self,
        backbone: ModelName,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        optimizer: Optimizer = AdamW(),
        lora: LoRA | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
        config_overrides: dict[str, Any] | None = None,
        activation_checkpointing: Checkpointing = False,
        torch_compile: bool = False,
        attention_backend: Backend = "auto",
        float8: bool = False,
    ) -> None:
        """
        Args:
            backbone: The weights to start from: a Hub name, a run or model folder, a checkpoint, or
                `builtin:qwen3` for a tiny random model. On the command line a config file stands for its run.
                In Python it may be a loaded model, of transformers or of lit-dlm, which is copied.
            tokenizer: In place of the backbone's own.
            optimizer: AdamW, Muon or TorchOptimizer, with its schedule.
            lora: Train adapters in place of the attention and MLP projections.
            chat_template_kwargs: For the chat template, in training and decoding alike, such as
                `{enable_thinking: false}`, or a whole `chat_template`. By default as saved.
            tools: JSON schemas of the tools that the chat template lists. By default as saved.
            config_overrides: Changes to the backbone's transformers config.
            activation_checkpointing: Recompute each of the backbone's layers in the backward pass, to save memory.
                `selective` keeps the results of attention and the matmuls, and recomputes only what is cheap.
            torch_compile: Compile the layers for training. For decoding there is `sampler.compile`.
            attention_backend: `auto` is Triton on CUDA and PyTorch elsewhere.
            float8: Train with the layers' matmuls in float8, through torchao. It pays only with `torch_compile`.
        """
        super().__init__()
        self._schedulers = Schedulers()
        require(
            attention_backend != "triton" or torch.cuda.is_available(),
            "attention_backend triton needs a CUDA device: use auto.",
        )
        source = open_source(backbone)
        require(not source.refers_to, f"{source} holds no language model of its own: name its target.")
        transformer = source.transformer(config_overrides or {})
        self.tokenizer = source.tokenizer() if tokenizer is None else copy.deepcopy(tokenizer)
        self.stored_weights = source.method_weights()
        self.start_fingerprint = fingerprint_weights({**transformer.state_dict(), **self.stored_weights})
        self.backbone = Backbone(
            transformer,
            lora=lora,
            attention_backend=attention_backend,
            activation_checkpointing=activation_checkpointing,
        )
        stored = self.stored_settings = source.method["init_args"] if source.method else {}
        self.backbone_name: str | None = source.name
        #: Where its weights are stored as they are now, if anywhere.
        self._stored_as: str | None = source.name
        #: Whether its weights have moved on from those that `start_fingerprint` stands for.
        self.has_trained = False
        self.optimizer = optimizer
        self.lora = lora
        self.chat_template_kwargs = (
            stored.get("chat_template_kwargs") if chat_template_kwargs is None else chat_template_kwargs
        )
        adopt_given_template(self.tokenizer, self.chat_template_kwargs)
        self.tools = stored.get("tools") if tools is None else tools
        self.config_overrides = config_overrides
        self.activation_checkpointing = activation_checkpointing
        self.torch_compile = torch_compile
        self.attention_backend = attention_backend
        self.float8 = float8

    @abstractmethod
    def stepper(self, sampler: Any) -> Stepper:
        """The method's decoding step under these settings."""

    @abstractmethod
    def log_likelihoods(self, context: list[int], continuations: list[list[int]], **options: Any) -> Tensor:
        """log p(continuation | context), or a lower bound on it, for each continuation."""

    def answer_measures(self, prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> list[dict[str, Fraction]]:
        """What `test` reports of each expected answer, beside its likelihood."""
        return [{} for _ in answers]

    def embedding_layout(self, documents: Documents) -> Layout:
        return Layout.causal(documents.positions)

    @classmethod
    def is_autoregressive_with(cls, stored: Mapping[str, Any]) -> bool:
        """`has_autoregressive_mode` of a model that was saved with these settings."""
        return cls.has_autoregressive_mode

    def decoding_obstacle(self) -> str | None:
        """Why it cannot decode as it is now, if so."""
        return None

    def check_decodes(self) -> None:
        if obstacle := self.decoding_obstacle():
            raise UserError(obstacle)

    @staticmethod
    def check_settings(**settings: Any) -> None:
        """Refuse bad values of the `changeable` settings that do not check themselves."""

    def change(self, name: str, value: Any) -> None:
        """Replace an argument of `__init__`. The new value may differ only in what is `changeable`."""
        self.check_settings(**{key: getattr(self, key) for key in self.setting_names()} | {name: value})
        setattr(self, name, value)

    @cached_property
    def codec(self) -> Codec:
        eos = self.backbone.transformer.generation_config.eos_token_id
        return Codec(
            self.tokenizer,
            stop_token_ids=[eos] if isinstance(eos, int) else eos or [],
            chat_template_kwargs=self.chat_template_kwargs,
            tools=self.tools,
            context_length=self.context_length,
        )

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        *,
        batch_size: int = 16,
        sampler: Sampler | None = None,
        **settings: Any,
    ) -> list[Reply]:
        """Answer each prompt.

        Args:
            prompts: A string is a user message if the tokenizer has a chat template. A list of messages or of
                token ids is taken as it is. One prompt alone counts as a list of one.
            batch_size: How many rows are decoded at once.
            sampler: In place of the model's own.
            settings: Changes to the sampler, such as `max_new_tokens=64`, and options such as `tools`, `json_schema`
                or `logprobs`, which the manual's page on serving lists.
        """
        listed = as_prompts(prompts)
        return self._lasting_engine(sampler, settings, min(batch_size, max(1, len(listed)))).answer(listed, {})

    def session(self, *, sampler: Sampler | None = None, **settings: Any) -> Session:
        """For a conversation: `session.generate(prompt)` reuses the cache as far as the prompt repeats it."""
        return Session(self._lasting_engine(sampler, settings, batch_size=1))

    def engine(
        self, *, batch_size: int = 16, cache_tokens: int | None = None, sampler: Sampler | None = None, **settings: Any
    ) -> Engine:
        """For requests that come and go: `add`, `step` and `abort`.

        Args:
            batch_size: How many of its requests are decoded at once.
            cache_tokens: Gives it a cache of its own, of this fixed size. By default it shares the model's.
            sampler: In place of the model's own.
            settings: Changes to the sampler. Each request may change it further.
        """
        require(cache_tokens is None or cache_tokens >= 1, f"cache_tokens must be at least 1, not {cache_tokens}.")
        schedulers = self._scheduler_source(cache_tokens)
        sampler, options = split_settings(sampler or self.sampler, settings)
        return Engine(self, schedulers, sampler, batch_size).asking(options)

    def free_engine(self) -> None:
        """Give back the memory of the cache, the CUDA graphs and the decoders. The next call makes them anew."""
        self._schedulers.clear()
        self.backbone.free_decoders()

    def score(self, contexts: Sequence[Prompt], continuations: Sequence[str | Sequence[int]], **options: Any) -> Tensor:
        """The log-likelihood in nats of each continuation after its context, as [n].

        Strings are raw text, and a context may also be a list of messages. A diffusion model gives a lower bound.
        """
        contexts, continuations = as_prompts(contexts), as_prompts(continuations)
        require(
            len(contexts) == len(continuations),
            f"{len(contexts)} contexts, but {len(continuations)} continuations.",
        )
        by_context: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(dict)
        for index, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
            head = self._encode(context, f"Context {index}")
            tail = self._encode(continuation, f"Continuation {index}", special_tokens=False)
            self._check_fits(len(head) + len(tail), f"Context and continuation {index}")
            by_context[tuple(head)][index] = tail
        scores = torch.empty(len(contexts))
        with self.backbone.inference():
            for shared, candidates in by_context.items():
                found = self.log_likelihoods(list(shared), list(candidates.values()), **options)
                scores[list(candidates)] = found.float().cpu()
        require(not scores.isnan().any(), NOT_FINITE_LOGITS)
        return scores

    def embed(self, texts: Sequence[Prompt], *, batch_size: int = 16) -> Tensor:
        """The mean of the last layer over each text's tokens, as [n, hidden size]. Strings are raw text."""
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        encoded = [self._encode(text, f"Text {index}") for index, text in enumerate(as_prompts(texts))]
        for index, token_ids in enumerate(encoded):
            self._check_fits(len(token_ids), f"Text {index}")
        means = torch.empty(len(encoded), self.backbone.transformer.config.hidden_size)
        with self.backbone.inference():
            for first in range(0, len(encoded), batch_size):
                group = encoded[first : first + batch_size]
                documents = Documents.from_lists(group, [[False] * len(token_ids) for token_ids in group])
                hidden = self.backbone(documents.token_ids, self.embedding_layout(documents)).float()
                pooled = [states.mean(0) for states in hidden.split(documents.lengths.tolist())]
                means[first : first + batch_size] = torch.stack(pooled).cpu()
        require(means.isfinite().all(), "An embedding is not finite: check the weights and their dtype.")
        return means

    def save(self, folder: str | Path) -> None:
        """Write the portable model that `lit_dlm.load` reads. Under FSDP, every rank must call this."""
        prefix = formats.BACKBONE_PREFIX
        state = state_on_first_rank(self, without=(prefix,) if self.refers_to else ())
        self._stored_as = str(folder)
        if state is None:
            return
        formats.save_model(
            Path(folder),
            method=self.settings(),
            step=self.global_step,
            backbone=self.backbone,
            tokenizer=self.tokenizer,
            backbone_weights={name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)},
            method_weights=self._own_weights(state),
            refers_to=self.refers_to,
            notice=self.folder_notice,
        )

    def save_pretrained(self, save_directory: str | Path) -> None:
        """`save`, under transformers' name."""
        self.save(save_directory)

    @classmethod
    def from_pretrained(cls, name: str | Path, *, trust_classes: bool = False, **settings: Any) -> Self:
        """A saved model of this method, on the CPU in fp32. Any other model is taken as the start of a conversion.

        `settings` are arguments of the method, in place of the saved ones.
        """
        return restoring.from_pretrained(cls, name, settings, trust_classes=trust_classes).eval()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        trust_classes: bool = False,
        **settings: Any,
    ) -> Self:
        """The model as it was in training, with its settings, and its adapters still apart from its weights.

        It is on the CPU unless `map_location` names a device. `settings` replace the stored ones.
        """
        require(hparams_file is None, "The checkpoint holds its settings: give changes as keywords, not hparams_file.")
        model = restoring.from_checkpoint(cls, checkpoint_path, settings, strict=strict, trust_classes=trust_classes)
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model

    def as_source(self) -> Source:
        """The model as it is now, for another to start from."""
        name, own = self._stored_as or IN_MEMORY + own_class(self).__name__, self._own_weights(self.state_dict())
        source = Loaded(name, self.backbone.transformer, self.backbone.plain_weights(), self.tokenizer, own)
        source.method, source.refers_to = self.settings(), self.refers_to
        return source

    def as_export(self) -> Export:
        """What `export` makes of the backbone. Only the method knows whether that means anything on its own."""
        raise UserError(f"{own_class(self).__name__} cannot be exported: it does not define `as_export`.")

    def settings(self) -> dict[str, Any]:
        """The `model` section of a config for this method as it is now."""
        init_args = {
            name: to_json(getattr(self, name))
            for name, default in self._defaults().items()
            if name not in self.saved_if_changed or getattr(self, name) != default
        }
        return {"class_path": class_path(own_class(self)), "init_args": {"backbone": self.backbone_name, **init_args}}

    @property
    def hparams(self) -> Any:
        """The arguments of `__init__`, as they are now. To change one, make a new model."""
        found, attributes = super().hparams, {"backbone": "backbone_name"}
        for name in ("backbone", *self.setting_names()):
            with suppress(AttributeError):  # a subclass may ask while it is being built
                found[name] = None if name in self.filled_in else getattr(self, attributes.get(name, name))
        return found

    @classmethod
    def setting_names(cls) -> list[str]:
        return list(cls._defaults())

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        """Of a setting that a subclass takes too, the base's."""
        return {
            name: parameter.default
            for base in cls.__mro__
            if issubclass(base, Method)
            for name, parameter in inspect.signature(base.__init__).parameters.items()
            if name not in ("self", "backbone", "tokenizer") and parameter.kind is not parameter.VAR_KEYWORD
        }

    def loop(self, sampler: Sampler, batch_size: int) -> Engine:
        """An engine for measuring: it has a stepper of its own, and finds no prefix that earlier calls have left."""
        return Engine(self, self._scheduler_source(), sampler, batch_size, isolated=True)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        for logger in self.loggers if self.trainer.enable_autolog_hparams else ():
            logger.log_hyperparams(self.settings()["init_args"])

    def on_train_start(self) -> None:
        super().on_train_start()
        if not is_finding_learning_rate(self.trainer):
            self.note_training()

    def note_training(self, stored_as: Path | None = None) -> None:
        """Its weights are no longer those that it was built with."""
        self.has_trained, self._stored_as = True, None if stored_as is None else str(stored_as)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if has_trainer(self) and self.trainer.ckpt_path and (path := Path(self.trainer.ckpt_path)).is_file():
            ranks.on_first(lambda: verify_checkpoint(path))
        super().on_load_checkpoint(checkpoint)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Plain values, so that the file loads without running code.
        checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(self.settings()["init_args"])
        checkpoint[formats.CHECKPOINT_KEY] = formats.checkpoint_entry(
            self.settings(), self.backbone, self.tokenizer, self.refers_to
        )

    def restore_own_weights(self, prefix: str = "") -> None:
        """Load the weights outside the backbone, of those whose names start so, from the model that it came from."""
        wanted = {
            name: value for name, value in self._own_weights(self.state_dict()).items() if name.startswith(prefix)
        }
        stored = {name: value for name, value in self.stored_weights.items() if not name.startswith(self.unsaved)}
        self.stored_weights = {}
        faults = {
            "missing": wanted.keys() - stored.keys(),
            "unexpected": stored.keys() - wanted.keys(),
            "mismatched": {name for name in wanted.keys() & stored.keys() if wanted[name].shape != stored[name].shape},
        }
        for kind, names in faults.items():
            require(
                not names,
                f"{self.backbone_name} has {len(names)} {kind} weights, such as {', '.join(sorted(names)[:3])}.",
            )
        self.load_state_dict(stored, strict=False)

    def _own_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: state[name] for name in state if not name.startswith((formats.BACKBONE_PREFIX, *self.unsaved))}

    def _lasting_engine(self, sampler: Sampler | None, settings: Mapping[str, Any], batch_size: int) -> Engine:
        sampler, options = split_settings(sampler or self.sampler, settings)
        if type(self).loop is not Method.loop:  # a subclass has its own way to decode
            return self.loop(sampler, batch_size).asking(options)
        return Engine(self, self._scheduler_source(), sampler, batch_size).asking(options)

    def _scheduler_source(self, cache_tokens: int | None = None) -> Callable[[Sampler], Any]:
        self.check_decodes()
        return self._schedulers.source(self, self.backbone, cache_tokens)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A model that leaves a device leaves nothing behind on it."""
        before = self.backbone.device
        super()._apply(fn, recurse)
        if self.backbone.device != before:
            self.free_engine()
        return self

    def _encode(self, text: Prompt, name: str, *, special_tokens: bool = True) -> list[int]:
        if isinstance(text, str):
            self.codec.check_characters(len(text), name)
            token_ids = self.codec.encode_text(text, special_tokens=special_tokens)
        else:
            token_ids = self.codec.encode_prompt(text) if len(text) else []
        self.backbone.check_token_ids(token_ids, name)
        return token_ids

    def _check_fits(self, length: int, name: str) -> None:
        context = self.backbone.context_length
        require(length <= context, f"{name}: {length} tokens are more than the model's context of {context}.")
