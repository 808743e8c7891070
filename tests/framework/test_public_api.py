import inspect
import subprocess
import sys

import pytest

import framework
from framework import testing


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_the_public_names():
    assert set(framework.__all__) == {
        *("load_engine", "list_backends", "BaseInferEngine", "InferEngine", "InferHandle", "EngineInfo", "EngineStats"),
        *("InferRequest", "RequestConfig", "ChatCompletionResponse", "ChatCompletionStreamResponse", "UsageInfo"),
        *("ChatCompletionResponseChoice", "ChatCompletionResponseStreamChoice", "ChatMessage", "DeltaMessage"),
        *("InferError", "InvalidRequestError", "UnsupportedError", "EngineError", "LoadError", "BatchError"),
        *("RequestCancelledError", "ResultTimeoutError", "Metric", "InferStats", "Backend", "Capabilities", "hookimpl"),
        *("Score", "ToolCall"),
        *("compare", "Comparison", "run_batch"),
    }
    assert all(hasattr(framework, name) for name in framework.__all__)
    assert not hasattr(framework, "load_model")


def test_the_base_has_two_abstract_methods_with_ms_swifts_arguments():
    assert framework.BaseInferEngine.__abstractmethods__ == {"infer", "infer_async"}
    names = list(inspect.signature(framework.BaseInferEngine.infer).parameters)
    assert names == ["self", "infer_requests", "request_config", "metrics", "use_tqdm", "kwargs"]


def test_no_public_name_imports_torch():
    modules = modules_after("from framework import *\nimport framework.backend\nlist_backends()")
    assert "framework.engine" in modules
    assert not modules & {"torch", "transformers", "numpy"}


def test_the_kit_has_five_names_and_needs_neither_pytest_nor_torch():
    assert set(testing.__all__) == {"check_engine", "list_checks", "ConformanceSuite", "CheckReport", "CheckResult"}
    assert not modules_after("from framework.testing import *") & {"pytest", "torch", "transformers", "numpy"}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["run", "--help"], ["compare", "--help"], ["check", "--help"], ["backends"]]
)
def test_help_imports_nothing_slow(arguments):
    modules = modules_after(f"from framework.cli import main\nsys.argv[1:] = {arguments}\nassert main() == 0")
    assert not modules & {"torch", "transformers", "numpy", "rich", "asyncio", "framework.engine"}
