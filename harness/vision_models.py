"""Tiny random models that read images, each saved with its family's own processor."""

import copy

import transformers
from tokenizers import Tokenizer

from harness.architectures import CHANGES
from harness.tiny_models import byte_level_tokenizer, make_model, shape

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_ROWS_AND_COLUMNS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def _template(image):
    """A chat template that writes this for an image, and only in a user's message."""
    return (
        "{% for message in messages %}<s>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% elif message.role == 'user' %}" + image + "{% endif %}"
        "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )


def _tokenizer(image, *others, **named):
    base = Tokenizer.from_str(byte_level_tokenizer().backend_tokenizer.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=base,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<unk>",
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(list(others), special_tokens=True)
    tokenizer.chat_template = _template(image)
    return tokenizer


def _model(architecture, text_architecture, vision, *, text=None, **settings):
    changes = copy.deepcopy(CHANGES.get(text_architecture, {})) | (text or {})
    text_config = getattr(transformers, text_architecture).config_class(**shape(**changes))
    config_class = getattr(transformers, architecture).config_class
    config = config_class(text_config=text_config.to_dict(), vision_config=vision, **settings)
    return make_model(architecture, config=config)


def _without_video(kind, **parts):
    """A processor whose video processor, which needs torchvision, is left out."""

    def check(self, name, argument):
        return None

    attributes = [name for name in kind.get_attributes() if name != "video_processor"]
    changed = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
    processor = changed(video_processor=None, **parts)
    changed.get_attributes = classmethod(lambda _: attributes)
    del processor.video_processor
    return processor


def idefics3():
    """As SmolVLM: an image is cut into tiles, with tokens of text between them."""
    tags = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_ROWS_AND_COLUMNS]
    tokenizer = _tokenizer("<image>", *tags, image_token="<image>")
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    vision = _TOWER | {"image_size": 32, "patch_size": 4}
    model = _model(
        "Idefics3ForConditionalGeneration",
        "LlamaForCausalLM",
        vision,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=0,
    )
    return model, transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)


def llava(**text):
    """Nothing stands between the tokens of two images."""
    tokenizer = _tokenizer("<image>", image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 20}, crop_size=20)
    vision = _TOWER | {"image_size": 20, "patch_size": 4}
    model = _model(
        "LlavaForConditionalGeneration",
        "LlamaForCausalLM",
        vision,
        text=text,
        image_token_index=tokenizer.image_token_id,
    )
    return model, transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def mistral3():
    """The model with its image processor alone, as the whole processor needs torchvision."""
    vision = _TOWER | {"image_size": 48, "patch_size": 4, "head_dim": 8}
    model = _model("Mistral3ForConditionalGeneration", "MistralForCausalLM", vision, image_token_index=10)
    return model, transformers.PixtralImageProcessorPil(size={"longest_edge": 48}, patch_size=4)


def gemma3(**text):
    """An image attends both ways, and its placeholder is not its image token."""
    tokenizer = _tokenizer("<boi>", boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    vision = _TOWER | {"image_size": 24, "patch_size": 4}
    model = _model(
        "Gemma3ForConditionalGeneration",
        "Gemma3ForCausalLM",
        vision,
        text=text,
        image_token_index=tokenizer.image_token_id,
        mm_tokens_per_image=36,
    )
    return model, transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)


def gemma4(**text):
    audio_tokens = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    tokenizer = _tokenizer(
        "<image>", "<|video|>", boi_token="<boi>", eoi_token="<eoi>", image_token="<image>", **audio_tokens
    )
    images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    vision = _TOWER | {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "position_embedding_size": 64,
        "patch_size": 4,
    }
    model = _model(
        "Gemma4ForConditionalGeneration",
        "Gemma4ForCausalLM",
        vision,
        text=text,
        image_token_id=tokenizer.image_token_id,
    )
    audio = transformers.Gemma4AudioFeatureExtractor()
    return model, _without_video(
        transformers.Gemma4Processor, feature_extractor=audio, image_processor=images, tokenizer=tokenizer
    )


def _qwen(architecture, text_config, vision, processor):
    markup = ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = _tokenizer(
        "<|vision_start|><|image_pad|><|vision_end|>", *markup, image_token="<|image_pad|>"
    )
    start, end, video = tokenizer.convert_tokens_to_ids(markup)
    config = getattr(transformers, architecture).config_class(
        text_config=text_config,
        vision_config={"depth": 1, "num_heads": 2, "patch_size": 4} | vision,
        image_token_id=tokenizer.image_token_id,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    images = transformers.Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 2048}
    )
    return make_model(architecture, config=config), _without_video(
        processor, image_processor=images, tokenizer=tokenizer
    )


def qwen2_vl():
    """An image's positions have three dimensions, and move those of the text after it."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    vision = {"embed_dim": 16, "hidden_size": 48}
    return _qwen(
        "Qwen2VLForConditionalGeneration", shape(rope_parameters=rope), vision, transformers.Qwen2VLProcessor
    )


def qwen3_5():
    """A hybrid with recurrent layers, whose checkpoint also loads as a text model."""
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [2, 2, 2],
        "partial_rotary_factor": 1.0,
    }
    recurrent = {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    text = shape(rope_parameters=rope, layer_types=["linear_attention", "full_attention"], **recurrent)
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "out_hidden_size": 48,
        "num_position_embeddings": 16,
    }
    return _qwen("Qwen3_5ForConditionalGeneration", text, vision, transformers.Qwen3VLProcessor)


def save(model, processor, folder):
    model.save_pretrained(folder)
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(folder)
    return str(folder)
