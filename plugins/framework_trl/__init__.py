"""TRL's GRPOTrainer and RLOOTrainer, which sample from an engine. The configs are TRL's own."""

from framework_trl.releases import require_tested_trl

require_tested_trl()

from trl import GRPOConfig, RLOOConfig  # noqa: E402

from framework_trl.trainers import GRPOTrainer, RLOOTrainer  # noqa: E402

__all__ = ["GRPOConfig", "GRPOTrainer", "RLOOConfig", "RLOOTrainer"]
