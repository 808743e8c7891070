"""Everything that one app's routes share."""

from framework import BaseInferEngine
from framework.backend import as_engine
from framework_server.handler import EngineCall
from framework_server.health import Health
from framework_server.metrics import Metrics
from framework_server.model import ServedModel
from framework_server.options import ServerOptions
from framework_server.store import ResponseStore
from framework_server.traffic import Traffic


class Service:
    def __init__(self, engine: BaseInferEngine, options: ServerOptions) -> None:
        self.engine = as_engine(engine)
        self.options = options
        self.model = ServedModel(self.engine, options, type(engine).__name__)
        self.traffic = Traffic(options)
        self.health = Health(
            self.engine, options.stall_timeout, may_rest=options.enable_training_routes or self.engine.steered
        )
        self.store = ResponseStore(options.max_store_bytes)
        self.metrics = Metrics()
        self.abortable: set[EngineCall] = set()
