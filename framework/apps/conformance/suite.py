"""The kit as pytest tests."""

from typing import Any, ClassVar

from framework.apps.conformance.runner import DEFAULT_TIMEOUT, Runner, select
from framework.contract.base import BaseInferEngine


class ConformanceSuite:
    """Subclass it under a name that pytest collects, and supply an `engine` fixture. Each check becomes a test."""

    skip: ClassVar[tuple[str, ...]] = ()
    tolerance: ClassVar[float | None] = None
    timeout: ClassVar[float] = DEFAULT_TIMEOUT

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "conformance_check" in metafunc.fixturenames:
            metafunc.parametrize("conformance_check", select((), self.skip))

    def test_conformance(self, engine: BaseInferEngine, conformance_check: str, request: Any) -> None:
        import pytest

        # Kept on the class's node, so that the checks share what they learn of one engine, and let go with the class.
        runner = getattr(request.node.parent, "conformance_runner", None)
        if runner is None:
            request.node.parent.addfinalizer(lambda: delattr(request.node.parent, "conformance_runner"))
        if runner is None or runner.engine is not engine:
            runner = request.node.parent.conformance_runner = Runner(engine, self.tolerance, self.timeout)

        result = runner.run(conformance_check)
        if result.status == "failed":
            pytest.fail(f"{result.name}: {result.rule}\nBut {result.detail}", pytrace=False)
        if result.status != "passed":
            pytest.skip(f"{result.name} {result.status}: {result.detail}")
