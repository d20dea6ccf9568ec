"""One device's side of weight updates and memory release."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, assert_never

import torch

from tritium.engine.config.options import Options
from tritium.engine.kv_transfer.identity import hash_weights
from tritium.engine.weight_update.commands import (
    CaptureGraphs,
    Commit,
    Discard,
    ExpectTensors,
    FinishStaging,
    JoinGroup,
    LeaveGroup,
    PrepareRelease,
    Release,
    Resume,
    StageBroadcasts,
    StageCheckpoint,
    StageTensor,
    TensorSpec,
    UpdateCommand,
)
from tritium.engine.weight_update.disk import KV_SCALES_REFUSAL, open_successor, successor_tensors
from tritium.engine.weight_update.matching import Matcher
from tritium.engine.weight_update.member import Member
from tritium.engine.weight_update.memory_release import MemoryRelease, trim_heap
from tritium.engine.weight_update.pending import PendingUpdate, WeightsIdentity
from tritium.engine.weight_update.relay import Relay
from tritium.engine.worker.runner import Runner
from tritium.errors import EngineError, InputError
from tritium.models.choice import ModelChoice
from tritium.models.drafters.nextn import NextN
from tritium.models.layers.linear import Linear
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import list_names, reading
from tritium.models.loading.kv_scales import has_kv_scales
from tritium.models.loading.loader import match_dense_module
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.stored import Stored, stored_tensors


class ExpertMover(Protocol):
    """Something that moves experts between ranks, as `enable_eplb` does."""

    def at_home(self) -> AbstractContextManager[None]:
        """Return a context within which every expert is where the loader put it."""


class WeightUpdateWorker:
    """Executes the `Updater`'s commands on one device."""

    def __init__(
        self,
        options: Options,
        choice: ModelChoice,
        runner: Runner,
        identity: dict[str, WeightsIdentity] | None,
        balancer: ExpertMover | None = None,
    ) -> None:
        """`identity` is what stored KV pages are named after, if any leave the process."""
        self.options = options
        self.choice = choice
        self.runner = runner
        self.balancer = balancer
        self.weights_identity: WeightsIdentity = identity["weights"] if identity else []
        self.memory_release = MemoryRelease(options, runner)
        self.groups: dict[str, Member | Relay] = {}
        self.pending: PendingUpdate | None = None
        self.failure: str | None = None  # why the tensors that a trainer sent were refused

        drafter = runner.models.drafter
        text_config = choice.family.text_config(choice.config)
        num_stored_heads = getattr(text_config, "num_nextn_predict_layers", 0) or 0
        self.matcher = Matcher(runner.model, drafter if isinstance(drafter, NextN) else None, num_stored_heads)

    def execute(self, command: UpdateCommand) -> WeightsIdentity | None:
        """Execute a command. After an `InputError` the old weights can go on serving; after any other, nothing can."""
        device = self.runner.kernels.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            with torch.inference_mode():
                return self._dispatch(command)
        except Exception as error:
            if isinstance(command, Commit | Release | CaptureGraphs):
                raise EngineError(f"it was left halfway through `{type(command).__name__}` by {error!r}") from error
            raise InputError(str(error) if isinstance(error, InputError) else repr(error)[:400]) from error

    def close(self) -> None:
        """Leave every trainer's group."""
        for name in list(self.groups):
            self._leave_group(name)

    def _dispatch(self, command: UpdateCommand) -> WeightsIdentity | None:
        """Call the method for a command. Only `FinishStaging` has an answer."""
        match command:
            case JoinGroup():
                self._join_group(command)
            case LeaveGroup():
                self._leave_group(command.name)
            case StageCheckpoint():
                self._stage_checkpoint(command.model_path)
            case StageBroadcasts():
                self._stage_broadcasts(command.group_name, command.tensors)
            case ExpectTensors():
                self._expect(command.tensors)
            case StageTensor():
                assert self.pending is not None
                self.pending.take_tensor(command.name, command.values, command.is_borrowed)
            case FinishStaging():
                return self._finish_staging()
            case Commit():
                self._commit()
            case Discard():
                self._discard()
            case PrepareRelease():
                self.memory_release.prepare(command.tags)
            case Release():
                self.memory_release.release()
            case Resume():
                self.memory_release.resume(command.tag)
            case CaptureGraphs():
                self.memory_release.capture_graphs()
            case _:
                assert_never(command)
        return None

    def _join_group(self, group: JoinGroup) -> None:
        self._leave_group(group.name)
        kernels = self.runner.kernels
        member = Member(kernels.device) if group.uses_nccl else Relay()
        self.groups[group.name] = member  # before it joins, so that `close` can end the wait
        rank = group.rank_offset + kernels.ranks.world.rank
        member.join(group.host, group.port, rank, group.world_size, group.name, self.options.dist_timeout)

    def _leave_group(self, name: str) -> None:
        member = self.groups.pop(name, None)
        if member is not None:
            member.leave()

    def _begin(self, tensors: list[Stored], scheme: Scheme | None = None) -> PendingUpdate:
        """Begin an update of these tensors, if all of them fit the model."""
        if "weights" in self.memory_release.released:
            raise InputError("the weights are released; first call resume_memory_occupation(tags=['weights'])")
        if any(model is not None and has_kv_scales(model) for model in (self.matcher.model, self.matcher.head)):
            raise InputError(KV_SCALES_REFUSAL)
        self.pending = PendingUpdate(self.matcher.match(tensors, scheme), self.weights_identity)
        return self.pending

    def _expect(self, tensors: list[TensorSpec]) -> PendingUpdate:
        return self._begin([Stored(tensor.name, tuple(tensor.shape)) for tensor in tensors])

    def _stage_broadcasts(self, group_name: str, tensors: list[TensorSpec]) -> None:
        """Receive every tensor, even after one is refused, to stay in step with the trainer. Staging then fails."""
        try:
            pending = self._expect(tensors)
        except InputError as error:
            self.failure = str(error)
        for tensor in tensors:
            values = self.groups[group_name].receive(tensor.name, tensor.dtype, tensor.shape)
            if self.failure is not None:
                continue
            try:
                pending.take_tensor(tensor.name, values, is_borrowed=False)
            except InputError as error:
                self.failure = str(error)

    def _stage_checkpoint(self, model_path: str) -> None:
        """Stage a whole checkpoint, which must have every tensor of the model."""
        checkpoint = open_successor(self.choice, model_path)
        kernels = self.runner.kernels
        tensors = successor_tensors(self.choice, checkpoint, kernels.dtype, kernels.fp8_cache)
        pending = self._begin(tensors, checkpoint.scheme)
        missing = [name for match in pending.matches for name in match.missing]
        if missing:
            raise InputError(
                f"the tensors of {model_path} do not fit the model that is running; missing: {list_names(missing)}"
            )

        with reading(f"the weights of {model_path}"):
            for tensor in tensors:
                pending.take_stored(tensor)
            self._stage_embedder(pending, checkpoint)
            if self.weights_identity:
                pending.file_hashes = hash_weights(checkpoint)
        checkpoint.files.require_unchanged()

    def _stage_embedder(self, pending: PendingUpdate, checkpoint: Checkpoint) -> None:
        """Stage an embedder's Dense modules. sentence-transformers keeps each one's weights in a folder of its own."""
        embedder = self.runner.model.embedder
        if embedder is None:
            return
        stages = [stage for stage in self.choice.pooling.stages if stage]
        for stage, linear in zip(stages, embedder.dense, strict=True):
            assert isinstance(linear, Linear)
            assignments = match_dense_module(linear, stored_tensors(checkpoint.weight_files(stage.folder)))
            if assignments is None:
                raise InputError(f"{stage.folder}: its tensors do not fit the model that is running")
            for slot, tensor in assignments:
                pending.staging.take(tensor, [slot])

    def _finish_staging(self) -> WeightsIdentity:
        if self.failure is not None:
            raise InputError(self.failure)
        assert self.pending is not None
        self.pending.staging.prepare()
        return self.pending.new_identity()

    def _commit(self) -> None:
        """Write the staged update, once the device has finished every step."""
        pending = self.pending
        assert pending is not None
        self.runner.stream.record().synchronize()
        # The slots say where the loader put each expert.
        with self.balancer.at_home() if self.balancer and pending.touches_experts else nullcontext():
            pending.staging.write()
        self.runner.stream.record().synchronize()
        if pending.staging.changes_addresses and self.memory_release.records_lazily and self.runner.graphs:
            self.memory_release.capture_graphs()
        self.weights_identity = pending.new_identity()

    def _discard(self) -> None:
        self.pending = None
        self.failure = None
        self.memory_release.cancel()
        trim_heap()
