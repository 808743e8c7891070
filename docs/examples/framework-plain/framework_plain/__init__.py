from framework import Backend, Capabilities, hookimpl


@hookimpl
def register_backends(register):
    register(Backend(name="plain", engine="framework_plain.engine:PlainEngine", capabilities=Capabilities.everything()))
