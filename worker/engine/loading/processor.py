"""Loads the processor of a model that reads images."""

from typing import Any

import transformers
from loguru import logger

from worker.engine import architectures, devices
from worker.engine.images import ImageReader
from worker.engine.options import EngineOptions
from worker.errors import ConfigError
from worker.interface import BackendOptions


def load_image_reader(model: Any, options: BackendOptions, settings: EngineOptions) -> ImageReader | None:
    """The reader of the model's images, or `None`. If the model could read some, the log says why not."""
    config = model.config
    if getattr(config, "vision_config", None) is None:
        return None
    reason = architectures.why_no_images(model)
    if reason is None:
        try:
            processor = _load_processor(config, options)
            both_ways = architectures.images_attend_both_ways(config.get_text_config())
            return ImageReader(processor, config.image_token_id, settings.image_options, both_ways=both_ways)
        except Exception as error:  # The model still serves text, whatever its processor lacks.
            reason = f"its processor cannot be used: {devices.first_line(error).rstrip('.')}"
    if settings.image_options:
        raise ConfigError(f"--backend-option image_options is set, but {reason}.")
    logger.warning("{} takes no images here, because {}.", options.model, reason)
    return None


def _load_processor(config: Any, options: BackendOptions) -> Any:
    source = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    kind: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if kind is None or "video_processor" not in kind.get_attributes():
        auto: Any = transformers.AutoProcessor
        return auto.from_pretrained(options.model, **source)

    class WithoutVideo(kind):  # type: ignore[misc]
        """The engine takes no video, and a processor of videos cannot be made without torchvision."""

        def check_argument_for_proper_class(self, name: str, argument: object) -> Any:
            if name != "video_processor":
                return super().check_argument_for_proper_class(name, argument)
            return None

    return WithoutVideo.from_pretrained(options.model, video_processor=False, **source)
