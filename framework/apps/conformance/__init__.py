"""The conformance kit, which `framework.testing` publishes."""
