"""Everything that one app's routes share."""

from framework import BaseInferEngine, InvalidRequestError
from framework_server.health import Health
from framework_server.metrics import Metrics
from framework_server.model import ServedModel
from framework_server.options import ServerOptions
from framework_server.plan import Job
from framework_server.traffic import Traffic


class Service:
    def __init__(self, engine: BaseInferEngine, options: ServerOptions) -> None:
        if not isinstance(engine, BaseInferEngine):
            raise InvalidRequestError(f"expected a loaded engine, not {type(engine).__name__}; see load_engine")
        self.engine = engine
        self.options = options
        self.model = ServedModel(engine, options)
        self.traffic = Traffic(options)
        self.health = Health(engine, options.stall_timeout)
        self.metrics = Metrics()
        self.abortable: set[Job] = set()
