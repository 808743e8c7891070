import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import framework


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


PUBLIC = {
    "framework": """
        load_engine list_backends compare Comparison run_batch read_output Backend Capabilities hookimpl
        BaseInferEngine InferEngine InferHandle EngineInfo EngineStats Metric InferStats InferRequest RequestConfig
        ChatCompletionResponse ChatCompletionResponseChoice ChatMessage ToolCall UsageInfo Score Pooled RankedDocument
        Activations Steering
        ChatCompletionStreamResponse ChatCompletionResponseStreamChoice DeltaMessage
        InferError InvalidRequestError UnsupportedError EngineError LoadError AccessError BatchError
        RequestCancelledError ResultTimeoutError""",
    "framework.backend": """
        SteppingEngine Stepper AsyncEngine Worker LoopThread EngineOptions LocalOptions NEUTRAL_VALUES
        ModelText Vocabulary PreparedRequest Generation Token TokenLogprob TopLogprob FinishReason with_image_parts
        open_checkpoint GgufTensor GgufWeights
        Checkpoint load_pretrained context_length given_tokenizer available_cores available_memory require_memory
        engine_error explain_failures one_line unknown_name ToolFormat WrittenCall
        Pooler PoolingConfig PoolingInput PoolingMode read_pooler finish_pooling
        as_engine ModelOrigin unidentified StrictModel missing_extra
        registered Background run_in_lane SMALL_TASK RepeatSeeds fresh_seed
        load_companions torch_dtype named_tensors unwrapped ImagePrompts PromptImage ControlTokens download
        PauseMode RunningRequests SleepLevel check_change
        adapter_vocabulary with_adapter mapped_tensors
        LazyWeight lazy_weights base_model adapter_weights enforceable_schema schema_problem
        schema_of parse_answer whole_grammar arguments_schema with_arguments_as ThoughtSplitter merge_delta""",
    "framework.bodies": """
        Fields Arguments InputPolicy body_fields read_chat read_completion read_conversation read_responses
        read_messages messages_from_items read_cache_salt read_schema read_tgi_grammar
        parse_json checked set_once shown""",
    "framework.sampling": "Draw SamplingRules no_token_error ruled_out sample token_ranks",
    "framework.decoding": "Sequel Writer wait_for_any",
    "framework.training": "adapter_weights named_weights PaddedBatch pad_batch Rollout",
    "framework.commands": "Setup parse_adapters with_controller_flags with_engine_flags with_shared_flags",
    "framework.testing": "check_engine list_checks ConformanceSuite CheckReport CheckResult",
    "framework_native.describing": """
        Architecture Embedding Experts GatedDeltaNet LatentAttention Mamba2 SharedKvAttention
        LmHead Mlp PerLayer SelfAttention Settings ShortConv TensorNames
        read_activation read_rope read_windows rotary_decoder""",
    "framework_native": "Family",
    "framework_remote": "connect_vllm vllm_capabilities",
    "framework_remote.relay": """
        ChildRequest Constraint OutputDelta adapt_request relay_choice finish_reason scored_token
        vllm_sampling_params vllm_structured_outputs vllm_tokens""",
    "framework_server": "create_app",
    "framework_graphgen": "FrameworkWrapper Token",
    "framework_lm_eval": "FrameworkLM",
    "framework_trl": "GRPOConfig GRPOTrainer RLOOConfig RLOOTrainer",
    "framework_scaffolding": """
        ScaffoldingLlm ScaffoldingResult RewardModel Controller Generate Likelihood Reward Call Output
        Plain MajorityVote BestOfN StepBeamSearch ConfidenceVote ToolLoop""",
    **dict.fromkeys(["framework_transformers", "framework_vllm", "framework_ray"], ""),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    if name == "framework_lm_eval":
        pytest.importorskip("lm_eval")
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, each) for each in module.__all__)
    assert not hasattr(module, "load_model")


def test_the_manual_lists_the_public_modules():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    listed = re.findall(r"^\| `([\w.]+)` \|", page.split("## Public modules")[1].split("\n## ")[0], re.MULTILINE)
    assert sorted(listed) == sorted(name for name, names in PUBLIC.items() if names)


def test_the_base_has_two_abstract_methods_with_ms_swifts_arguments():
    assert framework.BaseInferEngine.__abstractmethods__ == {"infer", "infer_async"}
    names = list(inspect.signature(framework.BaseInferEngine.infer).parameters)
    assert names == ["self", "infer_requests", "request_config", "metrics", "use_tqdm", "kwargs"]


def test_no_public_name_imports_torch():
    modules = modules_after("from framework import *\nimport framework.backend\nlist_backends()")
    assert "framework.runtime.engine" in modules
    assert not modules & {"torch", "transformers", "numpy"}


def test_the_kit_needs_neither_pytest_nor_torch():
    assert not modules_after("from framework.testing import *") & {"pytest", "torch", "transformers", "numpy"}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["run", "--help"], ["compare", "--help"], ["check", "--help"], ["backends"]]
)
def test_help_imports_nothing_slow(arguments):
    modules = modules_after(f"from framework.apps.cli import main\nsys.argv[1:] = {arguments}\nassert main() == 0")
    assert not modules & {"torch", "transformers", "numpy", "rich", "asyncio", "framework.contract.requests"}
    assert "pydantic" not in modules or arguments != ["--help"]  # typer itself imports it to read any flag
