"""transformers' processors, one media item at a time: the text that stands for it, and its encoder's inputs."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.utils import is_torchvision_available

from tritium.batch.media import Part
from tritium.errors import InputError
from tritium.media.video import Video
from tritium.models.fallback.transformers_model import quietly
from tritium.models.loading.checkpoint import Checkpoint, reading


class Processed(NamedTuple):
    text: str  # replaces its placeholder in the prompt
    parts: list[Part]
    grid: tuple[int, int] = (1, 1)
    time_step: float = 1.0


class Processor:
    """A subclass has a method for each of its modalities. Any thread may call them."""

    kind: ClassVar[str]  # transformers' class
    modalities: ClassVar[tuple[str, ...]] = ("image",)

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        self.config, self.max_len = config, max_len
        with reading(f"the processor of {checkpoint.name}"), quietly():
            self.library = _without_video(getattr(transformers, self.kind), checkpoint)
        self.chat_template = self.library.chat_template

    def placeholder(self, modality: str) -> str:
        return getattr(self.library, f"{modality}_token")

    def token_id(self, modality: str) -> int:
        """Of the tokens whose embeddings are an item's features."""
        return getattr(self.config, f"{modality}_token_id")

    def replaced(self, modality: str) -> tuple[str, ...]:
        """What an item's text takes the place of: the first of these that the prompt has."""
        return (self.placeholder(modality),)

    def _call(self, modality: str, **item: Any) -> tuple[str, Any]:
        """The placeholder's replacement, and the processor's tensors."""
        try:
            found = self.library(text=self.placeholder(modality), add_special_tokens=False, return_tensors="pt", **item)
        except ValueError as error:
            raise InputError(f"the model's processor refuses it: {error}") from None
        return self.library.tokenizer.decode(found["input_ids"][0], clean_up_tokenization_spaces=False), found


class Tiles(Processor):
    """SmolVLM's own processor writes the same for a picture, and needs another package for its videos."""

    kind = "Idefics3Processor"

    def image(self, image: Image.Image) -> Processed:
        text, found = self._call("image", images=[image])
        tiles, masks = found["pixel_values"][0], found["pixel_attention_mask"][0].bool()
        patches = math.prod(tiles.shape[2:]) // self.config.vision_config.patch_size**2
        inputs = (
            {"pixel_values": tile[None], "pixel_attention_mask": mask[None]}
            for tile, mask in zip(tiles, masks, strict=True)
        )
        return Processed(text, [Part(each, patches, patches // self.config.scale_factor**2) for each in inputs])


class Squares(Processor):
    kind = "Gemma3Processor"

    def image(self, image: Image.Image) -> Processed:
        (text, found), vision = self._call("image", images=[image]), self.config.vision_config
        sizes = (vision.image_size // vision.patch_size) ** 2, self.config.mm_tokens_per_image
        return Processed(text, [Part({"pixel_values": crop[None]}, *sizes) for crop in found["pixel_values"]])


class Clips(Processor):
    kind, modalities = "Qwen2AudioProcessor", ("audio",)

    @property
    def rate(self) -> int:
        return self.library.feature_extractor.sampling_rate

    @property
    def most_samples(self) -> int:
        return self.library.feature_extractor.n_samples

    def audio(self, samples: np.ndarray) -> Processed:
        if len(samples) > self.most_samples:
            seconds, most = len(samples) / self.rate, self.most_samples / self.rate
            raise InputError(
                f"it lasts {seconds:.1f} seconds, and this model hears at most {most:g}; send it in pieces"
            )
        text, found = self._call("audio", audio=[samples], sampling_rate=self.rate)
        if not (tokens := text.count(self.placeholder("audio"))):
            raise InputError(f"its {len(samples)} samples are too few for one token")
        inputs = {name: found[name] for name in ("input_features", "feature_attention_mask")}
        return Processed(text, [Part(inputs, self.config.audio_config.max_source_positions, tokens)])


class Windows(Clips):
    kind = "WhisperProcessor"

    def audio(self, samples: np.ndarray) -> Processed:
        found = self.library.feature_extractor(samples, sampling_rate=self.rate, return_tensors="pt")
        tokens = self.config.max_source_positions
        return Processed("", [Part({"input_features": found["input_features"]}, tokens, tokens)])


class Grids(Processor):
    """Qwen2-VL and Qwen2.5-VL. transformers' video processors need torchvision, so frames go through the one for
    pictures, by the video's settings."""

    kind, modalities = "Qwen2VLProcessor", ("image", "video")

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        super().__init__(checkpoint, config, max_len)
        self.merge, self.depth = config.vision_config.spatial_merge_size, config.vision_config.temporal_patch_size
        self.factor = config.vision_config.patch_size * self.merge
        own = (checkpoint.optional("processor_config.json") or {}).get("video_processor")
        own = own or checkpoint.optional("video_preprocessor_config.json") or {}
        size = own.get("size") or self.library.image_processor.size
        self.pixels = own.get("min_pixels") or size["shortest_edge"], own.get("max_pixels") or size["longest_edge"]
        self.frame_counts = own.get("min_frames", 4), own.get("max_frames", 768)
        self.scaling = {name: own[name] for name in ("image_mean", "image_std") if own.get(name)}

    def image(self, image: Image.Image) -> Processed:
        text, found = self._call("image", images=[image])
        part = self._part(found["pixel_values"], *found["image_grid_thw"][0, 1:].tolist())
        return Processed(text, [part], tuple((found["image_grid_thw"][0, 1:] // self.merge).tolist()))

    def video(self, video: Video) -> Processed:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        chosen = list(range(video.count)) if video.sampled_fps is None else self.sampled(video, video.sampled_fps)
        indices = chosen + chosen[-1:] * (-len(chosen) % self.depth)
        least, most = self.frame_pixels(len(indices))
        most = min(most, video.max_pixels or most)
        try:
            height, width = smart_resize(*video.size[::-1], self.factor, min(least, most), most)
        except ValueError as error:
            raise InputError(f"the model's processor refuses it: {error}") from None
        grid = height // self.factor, width // self.factor
        if (tokens := len(indices) // self.depth * math.prod(grid)) > self.max_len:
            raise InputError(
                f"its {len(indices)} frames of {width} x {height} make {tokens} tokens, and {self.max_len} fit; "
                'give it as {"video": ..., "fps": ..., "max_pixels": ...} with lower values'
            )
        frames = (each.resize((width, height), Image.Resampling.BICUBIC) for each in video.frames(indices))
        parts = [self._part(each, *(size * self.merge for size in grid)) for each in self._patches(frames)]
        seconds = np.float32(self.depth / (len(chosen) / video.count * video.fps))
        rate = getattr(self.config.vision_config, "tokens_per_second", None)
        text = self.video_text(indices, video.fps, self.placeholder("video") * math.prod(grid))
        return Processed(text, parts, grid, float(np.float32(rate) * seconds) if rate else 1.0)

    def sampled(self, video: Video, fps: float) -> list[int]:
        count = min(max(video.count / video.fps * fps, self.frame_counts[0]), self.frame_counts[1], video.count)
        count = max(int(count // self.depth) * self.depth, 1)
        return torch.arange(0, video.count, video.count / count).int().tolist()[:count]

    def frame_pixels(self, count: int) -> tuple[Any, Any]:
        return self.pixels

    def video_text(self, indices: list[int], fps: float, frame: str) -> str:
        return frame * (len(indices) // self.depth)

    def _patches(self, frames: Iterator[Image.Image]) -> Iterator[torch.Tensor]:
        """A picture's patches hold it once for each step in time. A video's hold a frame for each."""
        while group := list(islice(frames, self.depth)):
            found = self.library.image_processor(group, do_resize=False, return_tensors="pt", **self.scaling)
            patches = found["pixel_values"].view(self.depth, -1, 3, self.depth, (self.factor // self.merge) ** 2)
            yield patches[:, :, :, 0].permute(1, 2, 0, 3).flatten(1)

    def _part(self, patches: torch.Tensor, height: int, width: int) -> Part:
        inputs = {"pixel_values": patches, "grid": torch.tensor([[1, height, width]])}
        return Part(inputs, len(patches), len(patches) // self.merge**2)


class StampedGrids(Grids):
    """Qwen3-VL: the limits on pixels are for the whole video, and its times are written into the prompt."""

    def replaced(self, modality: str) -> tuple[str, ...]:
        wrapped = [f"<|vision_start|>{self.placeholder(modality)}<|vision_end|>"] * (modality == "video")
        return *wrapped, self.placeholder(modality)

    def sampled(self, video: Video, fps: float) -> list[int]:
        count = min(max(int(video.count / video.fps * fps), self.frame_counts[0]), self.frame_counts[1], video.count)
        return np.linspace(0, video.count - 1, count).round().astype(int).tolist()

    def frame_pixels(self, count: int) -> tuple[Any, Any]:
        return self.pixels[0] / count, self.pixels[1] / count

    def video_text(self, indices: list[int], fps: float, frame: str) -> str:
        pairs = zip(indices[:: self.depth], indices[self.depth - 1 :: self.depth], strict=True)
        times = ((first / fps + last / fps) / 2 for first, last in pairs)
        return "".join(f"<{time:.1f} seconds><|vision_start|>{frame}<|vision_end|>" for time in times)


def _without_video(kind: Any, checkpoint: Checkpoint) -> Any:
    names = [name for name in kind.get_attributes() if name != "video_processor"]
    source, commit = checkpoint.source()
    loaders: dict[str, Any] = {
        "tokenizer": transformers.AutoTokenizer,
        "feature_extractor": transformers.AutoFeatureExtractor,
        "image_processor": transformers.models.auto.image_processing_auto.AutoImageProcessor,
    }
    if kind is transformers.Idefics3Processor and not is_torchvision_available():
        # transformers 5.17 takes this class to need torchvision, and hides it from AutoImageProcessor.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        loaders["image_processor"] = Idefics3ImageProcessorPil
    settings = {"revision": commit, "trust_remote_code": checkpoint.trust_remote_code}
    parts = {name: loaders[name].from_pretrained(source, **settings) for name in names}
    stored = kind.get_processor_dict(source, revision=commit or "main")[0]
    kept = {name: stored[name] for name in ("chat_template", "image_seq_len", "image_seq_length") if stored.get(name)}
    code = kind.__init__.__code__
    kept = {name: value for name, value in kept.items() if name in code.co_varnames[: code.co_argcount]}
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: names)})(**parts, **kept)
