"""Wrappers around transformers' processors that handle one image, video or audio clip at a time.

For each item, a processor gives the text that stands for it in the prompt, and the inputs of the model's encoder.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import transformers
from PIL import Image
from transformers.utils import is_torchvision_available

from tritium.batch.media import Part
from tritium.errors import InputError
from tritium.models.fallback.transformers_model import quietly
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading


class Processed(NamedTuple):
    """One media item, ready for the prompt and for the encoder."""

    text: str  # replaces the item's placeholder in the prompt
    parts: list[Part]  # the encoder's inputs
    grid: tuple[int, int] = (1, 1)  # for M-RoPE: the height and width of a frame, in tokens
    time_step: float = 1.0  # for M-RoPE: the positions between two frames


class Processor:
    """The base of all processors.

    A subclass has a method named after each of its `modalities`, which turns a decoded item into a `Processed`.
    Any thread may call those methods.
    """

    transformers_class: ClassVar[str]
    modalities: ClassVar[tuple[str, ...]] = ("image",)

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        self.config = config
        self.max_len = max_len
        with reading(f"the processor of {checkpoint.name}"), quietly():
            self.wrapped = self.load(checkpoint)
        self.chat_template = self.wrapped.chat_template

    def load(self, checkpoint: Checkpoint) -> Any:
        """Return transformers' processor."""
        return self.load_class(getattr(transformers, self.transformers_class), checkpoint)

    def load_class(self, processor_class: Any, checkpoint: Checkpoint) -> Any:
        """Return a processor of this class, with the components that `modalities` need."""
        return load_without_video_processor(processor_class, checkpoint, hears="audio" in self.modalities)

    def placeholder(self, modality: str) -> str:
        """Return the token that marks an item's place in a prompt."""
        return getattr(self.wrapped, f"{modality}_token")

    def token_id(self, modality: str) -> int:
        """Return the id of the tokens whose embeddings are replaced by an item's features."""
        return getattr(self.config, f"{modality}_token_id")

    def replaced(self, modality: str) -> tuple[str, ...]:
        """Return the strings that an item's text may replace in a prompt, the preferred one first."""
        return (self.placeholder(modality),)

    def _process(self, modality: str, **item: Any) -> tuple[str, Any]:
        """Run transformers' processor on one item. Return the placeholder's expansion, and the processor's tensors."""
        placeholder = self.placeholder(modality)
        try:
            outputs = self.wrapped(text=placeholder, add_special_tokens=False, return_tensors="pt", **item)
        except ValueError as error:
            raise InputError(f"the model's processor refuses it: {error}") from None
        text = self.wrapped.tokenizer.decode(outputs["input_ids"][0], clean_up_tokenization_spaces=False)
        return text, outputs


class StandaloneProcessor(Processor):
    """The base of the processors that wrap none of transformers', because its class needs torchvision.

    It reads the stored settings: `settings` are the processor's, and `image_settings` the image processor's.
    """

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        self.config = config
        self.max_len = max_len
        source, commit = checkpoint.source()
        with reading(f"the processor of {checkpoint.name}"), quietly():
            self.settings = transformers.ProcessorMixin.get_processor_dict(source, revision=commit or "main")[0]
            stored = self.settings.get("image_processor") or checkpoint.optional_json("preprocessor_config.json") or {}
            self.image_settings = {name: value for name, value in stored.items() if value is not None}
        self.chat_template = self.settings.get("chat_template")


class Idefics3Processor(Processor):
    """Cuts an image into square tiles.

    It serves SmolVLM too, whose own processor gives the same for an image and needs another package for its videos.
    """

    transformers_class = "Idefics3Processor"

    def image(self, image: Image.Image) -> Processed:
        """Process an image into one part for each tile."""
        text, outputs = self._process("image", images=[image])
        tiles = outputs["pixel_values"][0]  # [tiles, channels, height, width]
        masks = outputs["pixel_attention_mask"][0].bool()
        num_patches = math.prod(tiles.shape[2:]) // self.config.vision_config.patch_size**2
        num_tokens = num_patches // self.config.scale_factor**2
        parts = []
        for tile, mask in zip(tiles, masks, strict=True):
            inputs = {"pixel_values": tile[None], "pixel_attention_mask": mask[None]}
            parts.append(Part(inputs, cost=num_patches, tokens=num_tokens))
        return Processed(text, parts)


class Gemma3Processor(Processor):
    """Resizes an image to one square, or with pan-and-scan to several."""

    transformers_class = "Gemma3Processor"

    def image(self, image: Image.Image) -> Processed:
        """Process an image into one part for each square crop."""
        text, outputs = self._process("image", images=[image])
        vision_config = self.config.vision_config
        num_patches = (vision_config.image_size // vision_config.patch_size) ** 2
        parts = [
            Part({"pixel_values": crop[None]}, cost=num_patches, tokens=self.config.mm_tokens_per_image)
            for crop in outputs["pixel_values"]
        ]
        return Processed(text, parts)


class _Gemma4Components(NamedTuple):
    """What images need of transformers' `Gemma4Processor`, which release 5.17 cannot import without torchvision."""

    image_processor: Any
    boi_token: str
    image_token: str
    eoi_token: str
    chat_template: Any


class Gemma4Processor(Processor):
    """Resizes an image to a budget of patches, and keeps its aspect ratio."""

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        if config.vision_config is None:
            raise InputError(f"{checkpoint.name} has no vision encoder, and so takes only text")
        super().__init__(checkpoint, config, max_len)
        max_tokens = self.wrapped.image_processor.max_soft_tokens
        planned_tokens = getattr(config, "vision_soft_tokens_per_image", 280)
        if config.text_config.use_bidirectional_attention == "vision" and max_tokens > planned_tokens:
            raise InputError(
                f"its processor gives an image up to {max_tokens} tokens, and its config only {planned_tokens}; "
                f"set vision_soft_tokens_per_image to {max_tokens} with json_model_override_args"
            )

    def load(self, checkpoint: Checkpoint) -> _Gemma4Components:
        """Return the image processor, the tokens that mark an image, and the chat template."""
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        source, commit = checkpoint.source()
        image_processor = Gemma4ImageProcessorPil.from_pretrained(source, revision=commit or "main")
        tokenizer = checkpoint.tokenizer()
        marks = tokenizer.boi_token, tokenizer.image_token, tokenizer.eoi_token
        settings = transformers.ProcessorMixin.get_processor_dict(source, revision=commit or "main")[0]
        return _Gemma4Components(image_processor, *marks, settings.get("chat_template"))

    def image(self, image: Image.Image) -> Processed:
        """Process an image into one part, without the patches that only pad it to the budget."""
        outputs = self.wrapped.image_processor([image], return_tensors="pt")
        positions = outputs["image_position_ids"]  # [1, patches, 2]
        is_real = positions[0, :, 0] >= 0
        inputs = {"pixel_values": outputs["pixel_values"][:, is_real], "pixel_position_ids": positions[:, is_real]}
        num_patches = int(is_real.sum())
        num_tokens = num_patches // self.config.vision_config.pooling_kernel_size**2
        text = self.wrapped.boi_token + self.wrapped.image_token * num_tokens + self.wrapped.eoi_token
        return Processed(text, [Part(inputs, cost=num_patches, tokens=num_tokens)])


class AudioProcessor(Processor):
    """The base of the processors that turn audio into a mel spectrogram of a fixed length."""

    modalities = ("audio",)

    @property
    def sampling_rate(self) -> int:
        """The sampling rate that the encoder expects, in hertz."""
        return self.wrapped.feature_extractor.sampling_rate

    @property
    def max_samples(self) -> int:
        """The longest audio that the encoder takes at once, in samples."""
        return self.wrapped.feature_extractor.n_samples


class Qwen2AudioProcessor(AudioProcessor):
    """Turns an audio clip into as many tokens as its length needs."""

    transformers_class = "Qwen2AudioProcessor"

    def audio(self, samples: np.ndarray) -> Processed:
        """Process a clip that fits the encoder into one part."""
        if len(samples) > self.max_samples:
            seconds = len(samples) / self.sampling_rate
            max_seconds = self.max_samples / self.sampling_rate
            raise InputError(
                f"it lasts {seconds:.1f} seconds, and this model hears at most {max_seconds:g}; send it in pieces"
            )
        text, outputs = self._process("audio", audio=[samples], sampling_rate=self.sampling_rate)
        num_tokens = text.count(self.placeholder("audio"))
        if not num_tokens:
            raise InputError(f"its {len(samples)} samples are too few for one token")
        inputs = {name: outputs[name] for name in ("input_features", "feature_attention_mask")}
        part = Part(inputs, cost=self.config.audio_config.max_source_positions, tokens=num_tokens)
        return Processed(text, [part])


class WhisperProcessor(AudioProcessor):
    """Pads audio to one window of the encoder. The decoder attends to it, so it puts no text into the prompt."""

    transformers_class = "WhisperProcessor"

    def audio(self, samples: np.ndarray) -> Processed:
        """Process one window of audio into one part."""
        outputs = self.wrapped.feature_extractor(samples, sampling_rate=self.sampling_rate, return_tensors="pt")
        num_positions = self.config.max_source_positions
        part = Part({"input_features": outputs["input_features"]}, cost=num_positions, tokens=num_positions)
        return Processed("", [part])


def load_without_video_processor(processor_class: Any, checkpoint: Checkpoint, hears: bool = True) -> Any:
    """Load one of transformers' processors from its components, except the one for video, which needs torchvision.

    Unless it `hears`, the one for audio is left out too.
    """
    left_out = {"video_processor"} if hears else {"video_processor", "feature_extractor", "audio_processor"}
    component_names = [name for name in processor_class.get_attributes() if name not in left_out]
    source, commit = checkpoint.source()
    loaders = _component_loaders(processor_class)
    components = {}
    for name in component_names:
        files = checkpoint.tokenizer_files if name == "tokenizer" else checkpoint.files
        place, revision = files.source()
        components[name] = loaders[name].from_pretrained(
            place, revision=revision, trust_remote_code=checkpoint.trust_remote_code
        )

    stored_settings = processor_class.get_processor_dict(source, revision=commit or "main")[0]
    constructor = processor_class.__init__.__code__
    accepted_names = constructor.co_varnames[: constructor.co_argcount]
    settings = {}
    for name in accepted_names:
        if name not in processor_class.get_attributes() and stored_settings.get(name) is not None:
            settings[name] = stored_settings[name]

    # The constructor demands every component and checks its class, so a subclass lets None pass.
    absent = dict.fromkeys(left_out.intersection(processor_class.get_attributes()))
    overrides = {"check_argument_for_proper_class": lambda *_: None}
    subclass = type(processor_class.__name__, (processor_class,), overrides)
    processor = subclass(**components, **absent, **settings)
    for name in absent:
        delattr(processor, name)
    return processor


def _component_loaders(processor_class: Any) -> dict[str, Any]:
    """Return the class that loads each component of a processor."""
    loaders: dict[str, Any] = {
        "tokenizer": transformers.AutoTokenizer,
        "feature_extractor": transformers.AutoFeatureExtractor,
        "image_processor": transformers.models.auto.image_processing_auto.AutoImageProcessor,
    }
    if processor_class is transformers.Idefics3Processor and not is_torchvision_available():
        # transformers 5.17 takes this class to need torchvision, and hides it from AutoImageProcessor.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        loaders["image_processor"] = Idefics3ImageProcessorPil
    return loaders
