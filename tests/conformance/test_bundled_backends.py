from framework.testing import ConformanceSuite


class TestBundledBackends(ConformanceSuite):
    """The `engine` fixture is each local backend in turn."""
