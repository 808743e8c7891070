"""Puts the native engine together from a checkpoint."""

import logging
import weakref
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch

from framework import Capabilities, EngineInfo, InvalidRequestError, UnsupportedError
from framework.backend import (
    ImagePrompts,
    ModelText,
    PreparedRequest,
    RunningRequests,
    SleepLevel,
    SteppingEngine,
    check_change,
    context_length,
    explain_failures,
    load_companions,
    torch_dtype,
)
from framework.decoding import Writer
from framework_native import CAPABILITIES
from framework_native.adapters import Adapters
from framework_native.blueprint import Blueprint, Loaded
from framework_native.hooks import refuse_forward_hooks
from framework_native.intake import Intake
from framework_native.kernels.runner import Runner
from framework_native.loading import load_rank
from framework_native.models.adapter import read_adapter
from framework_native.models.blocks.ends import LmHead
from framework_native.models.blocks.experts import Experts
from framework_native.models.blocks.per_layer import PerLayerEmbeddings
from framework_native.models.formats.choice import without_quantisation
from framework_native.models.sources import model_name, new_weights, open_model
from framework_native.options import NativeOptions
from framework_native.parallel.ranks import start_ranks
from framework_native.placement import choose_gpu
from framework_native.pooling_stepper import PoolingStepper
from framework_native.scheduling.scheduler import Scheduler
from framework_native.speculation.choice import (
    DraftModel,
    check_speculation,
    choose_proposer,
    has_draft_model,
    load_with_draft,
)
from framework_native.speculation.speculator import Proposer, Speculator
from framework_native.stepper import NativeStepper
from framework_native.vision.encoder import ImageEncoder
from framework_native.vision.tower import Tower

logger = logging.getLogger("framework.native")


class NativeEngine(SteppingEngine):
    steered = True

    def __init__(self, model: Any, /, **given: Any) -> None:
        options = NativeOptions(**given)
        gpu = choose_gpu(options)
        check_speculation(options)

        with explain_failures(model_name(model)):
            source = open_model(model, options)
            architecture, checkpoint = source.architecture, source.checkpoint
            if source.module is not None:
                refuse_forward_hooks(model if isinstance(model, torch.nn.Module) else source.module)
            architecture.check_ranks(options.tensor_parallel_size)
            config = None
            if architecture.takes_images:
                config = without_quantisation(checkpoint.config()) if checkpoint else source.module.config
            companions = load_companions(checkpoint or source.module, options, config)
            pooler, context = source.pooler, context_length(options, architecture.context)
            if pooler is not None and has_draft_model(options):
                raise InvalidRequestError(f"{source.name} does not generate, so it has no use for a draft model")
            blueprint = Blueprint(
                name=source.name,
                architecture=architecture,
                weights=source.weights,
                options=options.model_copy(update={"tokenizer": None}),  # ranks need none, and it may not pickle
                context=pooler.context(context, companions.tokenizer, options.max_model_len) if pooler else context,
                gpu=gpu,
            )
            # Before the KV pool, which takes the memory that is left.
            encoder = _image_encoder(blueprint, config, companions.images) if companions.images else None
            runner, loaded, draft = _load(blueprint, companions.tokenizer)

        try:
            for warning in loaded.warnings:
                logger.warning("%s", warning)
            context, context_option = _context_within_pool(blueprint, loaded.cache.num_blocks)
            text = ModelText(
                tokenizer=companions.tokenizer,
                generation_config={} if pooler else companions.generation_config,
                pooler=pooler,
                residual_shape=(architecture.blocks[-1].layer + 1, architecture.hidden_size),
                takes_embeds=not (
                    architecture.takes_images
                    or any(isinstance(each, PerLayerEmbeddings) for each in architecture.blocks)
                ),
                vocab_size=architecture.vocab_size,
                context=context,
                context_option=context_option,
                images=companions.images if encoder else None,
                no_images="this model has no vision tower that the native engine can run",
            )
            info = _info(blueprint, loaded, context)
            info = info.model_copy(update=checkpoint.identity if checkpoint else {})
            info = info.model_copy(update=pooler.info() if pooler else {"task": "generate"})
            self._architecture, self._options = architecture, blueprint.options
            self._quantised, self._quantization = source.weights.quantised, source.weights.quantization
            proposer = None if pooler else choose_proposer(blueprint, loaded, draft)
            self._adapters = Adapters(source.weights.low_ranks)
            self._adapters.load_own(runner)
            intake = Intake(self._adapters, encoder, options.enable_jump_forward)
            stepper = _stepper(blueprint, loaded, runner, intake, proposer)
            self._stepper: NativeStepper = weakref.proxy(stepper)  # the engine's thread owns it, and frees it
            super().__init__(stepper, info, _capabilities(blueprint), text, options)
        except BaseException:
            runner.close()
            if draft is not None:
                draft.runner.close()
            raise
        logger.info("%s: %s on %s, with %s kernels", info.model, info.dtype, info.device, info.kernels)

    def check_request(self, request: PreparedRequest) -> None:
        if request.source.adapter is not None:
            self._adapters.digest(request.source.adapter)

    def update_weights(self, weights: Any, *, running: RunningRequests = "finish") -> int:
        self._refuse_if_quantised("update_weights")
        checked = new_weights(weights, self._architecture, self._options, self._adapters.default is None)
        vision = checked.vision_tensors() if self._architecture.takes_images else {}
        return self.replace_weights(lambda: self._stepper.update_weights(checked, vision), running)

    def sleep(self, level: SleepLevel = 1) -> None:
        check_change(level=level)
        if level == 2:
            self._refuse_if_quantised("sleep(level=2), which needs update_weights afterwards,")
        self.set_asleep(True, lambda: self._stepper.sleep(level), lambda: self._stepper.scheduler.cache.pool.empty())

    def wake(self) -> None:
        self.set_asleep(False, lambda: self._stepper.wake())

    @property
    def adapters(self) -> Mapping[str, str]:
        return dict(self._adapters.named)

    def load_adapter(self, name: str, source: Any, *, config: Any = None) -> None:
        if not (isinstance(name, str) and name):
            raise InvalidRequestError(f"an adapter's name must be some text, not {name!r:.60}")
        adapter = read_adapter(source, self._architecture, config)
        self.between_steps(
            lambda: self._stepper.runner.load_adapter(self._adapters.with_own(adapter)),
            lambda _: self._adapters.name(name, adapter),
        )

    def unload_adapter(self, name: str) -> None:
        self.between_steps(lambda: self._adapters.digest(name), lambda _: self._adapters.unname(name))

    def _refuse_if_quantised(self, call: str) -> None:
        if self._quantised:
            raise UnsupportedError(
                f"{call} cannot be used with a quantised checkpoint ({self._quantization}), whose weights stay "
                "packed; use load_adapter for what was trained on top, or load a float checkpoint"
            )


def _load(blueprint: Blueprint, tokenizer: Any) -> tuple[Runner, Loaded, DraftModel | None]:
    if has_draft_model(blueprint.options):
        return load_with_draft(blueprint, tokenizer)
    return *(load_rank(blueprint) if blueprint.options.tensor_parallel_size == 1 else start_ranks(blueprint)), None


def _capabilities(blueprint: Blueprint) -> Capabilities:
    own = CAPABILITIES
    if not any(isinstance(block, Experts) for block in blueprint.architecture.blocks):
        lacking = {
            "return_routed_experts": "return_routed_experts needs a mixture of experts, and this model has no experts"
        }
        own = replace(own, exact=own.exact - lacking.keys(), lacking=lacking)
    if blueprint.options.tensor_parallel_size == 1:
        return own
    reason = "with tensor_parallel_size, the logits are in other processes"
    return own.refused_when("logits_processors", lambda config: config.logits_processors, reason)


def _image_encoder(blueprint: Blueprint, config: Any, prompts: ImagePrompts) -> ImageEncoder | None:
    tensors, device = blueprint.weights.vision_tensors(), "cpu" if blueprint.gpu is None else f"cuda:{blueprint.gpu}"
    if not tensors:  # a text model that kept its family's config
        return None
    saved = next((each.dtype for each in tensors.values() if each.is_floating_point()), torch.float32)
    tower = Tower(config, tensors, torch_dtype(blueprint.options.dtype, saved, device), device, blueprint.options)
    return ImageEncoder(tower, prompts, blueprint.image_span)


def _context_within_pool(blueprint: Blueprint, blocks: int) -> tuple[int, str]:
    """The longest text that can run, and the option that sets it."""
    held = blocks * blueprint.block_size
    if held >= blueprint.context:
        return blueprint.context, "max_model_len"
    level = logging.INFO if blueprint.options.num_blocks else logging.WARNING
    logger.log(level, "the KV pool of %d blocks limits the context to %d tokens", blocks, held)
    return held, "num_blocks"


def _stepper(
    blueprint: Blueprint, loaded: Loaded, runner: Runner, intake: Intake, proposer: Proposer | None
) -> NativeStepper:
    options = blueprint.options
    scheduler = Scheduler[Writer](
        loaded.cache,
        options.max_num_seqs,
        blueprint.max_tokens,
        options.enable_prefix_caching,
    )
    speculator = Speculator(scheduler, proposer) if proposer else None
    kind = NativeStepper if isinstance(blueprint.architecture.head, LmHead) else PoolingStepper
    return kind(scheduler, runner, intake, speculator, loaded.weight_bytes, loaded.unit_bytes)


def _info(blueprint: Blueprint, loaded: Loaded, context: int) -> EngineInfo:
    more: dict[str, Any] = {"tensor_parallel_size": blueprint.options.tensor_parallel_size, **loaded.details}
    quantization = " + ".join(filter(None, (blueprint.weights.quantization, blueprint.options.quantization))) or None
    more |= {"quantization": quantization, "hidden_size": blueprint.architecture.hidden_size}
    if blueprint.weights.quantization or blueprint.weights.not_rounded:
        more["not_rounded"] = list(blueprint.weights.not_rounded)
    return EngineInfo(
        backend="native",
        version=version("framework-infer"),
        model=blueprint.name,
        device="cpu" if blueprint.gpu is None else f"cuda:{blueprint.gpu}",
        dtype=str(loaded.dtype).removeprefix("torch."),
        kernels=loaded.kernels,
        threads=loaded.threads,
        max_model_len=context,
        batch_invariant=loaded.batch_invariant,
        **more,
    )
