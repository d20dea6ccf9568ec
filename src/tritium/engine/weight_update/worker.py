"""What one device does for an update or a loan. Its arguments and answers can cross a rank's link."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tritium.engine.config.options import Options
from tritium.engine.kv_transfer.settings import digest, hash_tensor, hash_weights
from tritium.engine.weight_update.disk import open_successor, versions
from tritium.engine.weight_update.matching import Match, Matcher, Place, Shapes
from tritium.engine.weight_update.member import Member
from tritium.engine.weight_update.memory_release import MemoryRelease, trim_heap
from tritium.engine.weight_update.relay import Relay
from tritium.engine.weight_update.staging import Staging
from tritium.engine.worker.runner import Runner
from tritium.errors import EngineError, InputError, located
from tritium.models.choice import Choice
from tritium.models.decoder import Decoder
from tritium.models.drafters.nextn import NextN
from tritium.models.fallback.transformers_model import load_network
from tritium.models.loading.checkpoint import Checkpoint, reading, some
from tritium.models.loading.stored import Stored, stored_tensors

if TYPE_CHECKING:
    from tritium.engine.distributed.expert_balancer import Balancer

# These run between steps, and in order with them. The other actions run on a thread of their own, while steps go on.
BETWEEN_STEPS = "commit", "offer", "lend", "take_back", "capture"


class WeightUpdateWorker:
    def __init__(
        self,
        options: Options,
        choice: Choice,
        runner: Runner,
        identity: dict[str, Any] | None,
        balancer: "Balancer | None" = None,
    ) -> None:
        self.options, self.choice, self.runner, self.balancer = options, choice, runner, balancer
        drafter = runner.models.drafter
        self.head = drafter if isinstance(drafter, NextN) else None  # the only drafter that is a part of its target
        self.memory_release, self.members = MemoryRelease(options, runner), dict[str, Member | Relay]()
        # The identity of the target's weights and of any drafter's. It is empty unless pages leave the process.
        self.weights: list[Any] = identity["weights"] if identity else []
        self._reset()

    def do(self, action: str, **arguments: Any) -> Any:
        """After an `InputError` the old weights can go on serving. After any other error nothing can."""
        if (device := self.runner.kernels.device).type == "cuda":
            torch.cuda.set_device(device)
        owner = self.memory_release if action in ("offer", "lend", "take_back", "capture") else self
        try:
            with torch.inference_mode():
                return getattr(owner, action)(**arguments)
        except Exception as error:
            if action in ("commit", "lend", "capture"):
                raise EngineError(f"it was left halfway through `{action}` by {error!r}") from error
            raise InputError(str(error) if isinstance(error, InputError) else repr(error)[:400]) from error

    def join(self, host: str, port: int, rank_offset: int, size: int, name: str, uses_nccl: bool) -> None:
        self._check_format()
        self.leave(name)
        kernels = self.runner.kernels
        self.members[name] = member = Member(kernels.device) if uses_nccl else Relay()
        member.join(host, port, rank_offset + kernels.ranks.world.rank, size, name, self.options.dist_timeout)

    def leave(self, name: str) -> None:
        if member := self.members.pop(name, None):
            member.leave()

    def close(self) -> None:
        for name in list(self.members):
            self.leave(name)

    def expect(self, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
        """Begin an update of these tensors. `take` each, then `finish`, then `commit`."""
        self._begin(self._match(dict(zip(names, map(tuple, shapes), strict=True))))

    def take(self, name: str, tensor: Tensor, is_lent: bool = False) -> None:
        assert self.staging
        self.staging.take(Stored(name, tuple(tensor.shape), loaded=tensor), self.places.get(name, []), is_lent)
        if self.weights and name in self.places:
            self.hashes[name] = hash_tensor(tensor)

    def receive(self, group: str, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
        """Tensors that do not fit are received all the same, to stay in step with the trainer. `finish` then fails."""
        self._unless_failed(self.expect, names, shapes)
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            self._unless_failed(self.take, name, self.members[group].receive(name, dtype, shape))

    def read(self, model_path: str) -> None:
        """Begin an update with a whole checkpoint, and take its tensors."""
        self._check_format()
        checkpoint = open_successor(self.choice, model_path)
        before = versions(paths := checkpoint.weight_files())
        tensors = self._stored(checkpoint)
        matches = self._match({each.name: each.shape for each in tensors})
        if missing := [name for match in matches for name in match.missing]:
            raise InputError(
                f"the tensors of {model_path} do not fit the model that is running; missing: {some(missing)}"
            )
        staging = self._begin(matches)
        with reading(f"the weights of {model_path}"):
            for each in tensors:
                staging.take(each, self.places.get(each.name, []), is_lent=each.loaded is not None)
            # sentence-transformers keeps each Dense module's weights in a folder of its own.
            for i, stage in enumerate(filter(None, self.choice.pooling.stages)):
                stored = list(stored_tensors(checkpoint.weight_files(stage.folder)))
                with located(stage.folder):
                    places = self._matcher.match_dense(i, {each.name: each.shape for each in stored})
                for each in stored:
                    staging.take(each, places[each.name])
            self.file_hashes: list[str] = hash_weights(checkpoint) if self.weights else []
        if versions(paths) != before:
            raise InputError(f"the files of {model_path} changed while they were read")

    def finish(self) -> list[Any]:
        """The identity that the weights will have."""
        if self.failure:
            raise InputError(self.failure)
        assert self.staging
        self.staging.pack()
        self.successor = list(self.weights)
        for i, match in enumerate(self.matches if self.weights else ()):
            if self.file_hashes:
                self.successor[i] = self.file_hashes
            elif match.places:
                hashes = {name: self.hashes[name] for name in match.places}
                self.successor[i] = digest([self.weights[i] if match.missing else None, hashes])
        return self.successor

    def commit(self) -> None:
        assert self.staging
        self.runner.stream.record().synchronize()
        at_home: AbstractContextManager[None] = nullcontext()
        if self.balancer and any("experts." in each.slot.name for own in self.places.values() for each in own):
            at_home = self.balancer.at_home()
        with at_home:
            has_moved = self.staging.write()
        self.runner.stream.record().synchronize()
        if has_moved and self.memory_release.records_lazily and self.runner.graphs:
            self.memory_release.capture()
        self.weights = self.successor

    def discard(self) -> None:
        """What is left of an update or a release, whether or not it went through."""
        self._reset()
        trim_heap()

    def _reset(self) -> None:
        self.staging: Staging | None = None
        self.matches: list[Match] = []  # the target's, and any for its prediction head
        self.places: dict[str, list[Place]] = {}
        self.hashes: dict[str, str] = {}
        self.file_hashes = []
        self.failure: str | None = None
        self.memory_release.offered = {}

    @cached_property
    def _matcher(self) -> Matcher:
        choice, model = self.choice, self.runner.model
        may_tie = isinstance(model, Decoder) and model.task == "generate"
        return Matcher(model, may_tie and choice.family.text_config(choice.config).tie_word_embeddings)

    def _check_format(self) -> None:
        for model in self.runner.model, self.head:
            if getattr(model, "quantisation", None):
                raise InputError("weight updates exclude a quantised model; serve it unquantised, or restart it")

    def _match(self, shapes: Shapes) -> list[Match]:
        self._check_format()
        if "weights" in self.memory_release.lent:
            raise InputError("the weights are released; first call resume_memory_occupation(tags=['weights'])")
        if not isinstance(model := self.runner.model, Decoder):
            return [self._matcher.match(shapes)]
        # An update may have only some of a prediction head's tensors, so they are known by their place alone.
        heads = getattr(self.choice.family.text_config(self.choice.config), "num_nextn_predict_layers", 0)
        layers = range(len(model.layers), len(model.layers) + max(heads or 0, self.head is not None))
        prefixes = ["mtp.", *(f"layers.{index}." for index in layers)]
        in_head = {name for name in shapes if name.removeprefix("model.").startswith(tuple(prefixes))}
        matches = [self._matcher.match({name: shape for name, shape in shapes.items() if name not in in_head})]
        if self.head is not None and (own := _head_names(self.head, model, in_head, prefixes[:2])):
            matches.append(Matcher(self.head).match({name: shapes[name] for name in own}, own))
        return matches

    def _begin(self, matches: list[Match]) -> Staging:
        self.matches, self.staging = matches, Staging(self.runner.kernels)
        self.places = {name: places for each in matches for name, places in each.places.items()}
        return self.staging

    def _stored(self, checkpoint: Checkpoint) -> list[Stored]:
        if isinstance(self.runner.model, Decoder):
            return list(stored_tensors(checkpoint.weight_files()))
        old, folder = self.choice.checkpoint, checkpoint.weight_files()[0].parent
        network = load_network(
            old.changed(old.settings, folder), self.choice.config, "generate", self.runner.model.dtype
        )
        return [Stored(name, tuple(each.shape), loaded=each) for name, each in network.state_dict().items()]

    def _unless_failed(self, work: Any, *arguments: Any) -> None:
        try:
            if not self.failure:
                work(*arguments)
        except InputError as error:
            self.failure = str(error)


def _head_names(head: NextN, target: Decoder, names: set[str], prefixes: list[str]) -> Mapping[str, str]:
    """As `NextN.tensors` gives them, without the copy of an embedding that the head borrows."""
    pattern = r"(model\.)?(" + "|".join(map(re.escape, prefixes)) + ")"
    own = {name: head.own_name(name[found.end() :]) for name in names if (found := re.match(pattern, name))}
    own = {name: target.own_name(each) if each.startswith("layers.") else each for name, each in own.items()}
    return {
        name: each for name, each in own.items() if each != "embed_tokens.weight" or "embed_tokens" in head._modules
    }
