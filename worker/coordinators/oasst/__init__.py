"""Jobs from an Open-Assistant inference server, over its worker protocol, version 1."""

from worker.coordinators.oasst.coordinator import OasstCoordinator
from worker.coordinators.oasst.model_configs import MODEL_CONFIGS, ModelConfig

__all__ = ["MODEL_CONFIGS", "ModelConfig", "OasstCoordinator"]
