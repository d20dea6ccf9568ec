"""Chooses the native family that a port starts from, and edits its code for as long as that helps."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from transformers import CONFIG_MAPPING

from tritium.errors import InputError, unknown_name
from tritium.models.choice import choose_task
from tritium.models.decoder import Decoder
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.versions import missing_release, require_release
from tritium.models.port.edits import Edit, certain_edits, guesses, transformers_code, with_own_field_names
from tritium.models.port.fit import Subject, Trial, try_family
from tritium.models.port.source import Source
from tritium.models.registry import families, is_native, split_name

# A family whose config has one of these fields is no starting point for a model without it, however many tensors fit.
_MECHANISMS = ("kv_lora_rank", "index_topk", "linear_num_key_heads", "mamba_n_heads", "hc_mult", "zero_expert_num")
_SHORTLIST = 3  # how many families each of two rankings proposes for editing


class Draft(NamedTuple):
    """A family's code, as far as it has been edited, and how well it fits."""

    family: type[Decoder]
    source: Source
    trial: Trial
    edits: tuple[str, ...] = ()

    def leftovers(self) -> list[str]:
        """Return a line for each thing that the user still has to look at."""
        lines = self.trial.tensor_problems() + self.trial.field_problems()
        if self.trial.fit is None:
            lines.insert(0, "no tensors were checked: there are no weights, and transformers does not know this model")
        for module in self.source.private_modules():
            lines.append(f"{module} is not public, and may change in any release")
        return lines

    def text(self, architecture: str) -> str:
        """Return the model file: a title, a TODO for each leftover, and the code."""
        title = f'"""A port that began as tritium\'s {self.family.__name__}. Check it with `tritium verify`."""\n'
        notes = "".join(f"# TODO: {line}\n" for line in self.leftovers())
        return "\n".join(filter(None, [title, notes, self.source.text(architecture)]))


def draft_port(checkpoint: Checkpoint, family_name: str | None = None) -> Draft:
    """Return a draft that starts from the named family, or else from the one that comes nearest to the checkpoint."""
    require_release(checkpoint.settings["model_type"])  # otherwise a distant family would be offered for its own
    candidates = [_named_family(family_name)] if family_name else None
    task, _ = choose_task(checkpoint, False)
    subject = Subject.of(checkpoint, task)

    drafts = list(_copies(subject, candidates or _candidates(subject)))
    ancestors = re.findall(r"^from \.\.(\w+)\.modeling_", transformers_code(subject, "modular"), re.MULTILINE)

    def distance(draft: Draft) -> tuple[int, ...]:
        """Return how far a draft is from the checkpoint, with the weightiest criterion first."""
        model_type = checkpoint.settings["model_type"]
        has_experts = any("expert" in tensor.name for tensor in subject.tensors or ())
        return (
            (draft.trial.model.expert_load is not None) != has_experts,
            draft.trial.num_misfits,
            draft.family.model_type != model_type,
            model_type not in draft.family.model_type,  # as "roberta" is in "xlm-roberta"
            len(draft.trial.field_problems()),
            draft.family.model_type not in ancestors,
            len(draft.edits),
        )

    nearest = sorted(drafts, key=distance)
    if not nearest[0].trial.num_misfits and nearest[0].family.model_type == checkpoint.settings["model_type"]:
        return nearest[0]
    # A family with many misfits may lack only one block, which an edit adds. It then has few leftovers.
    simplest = sorted(drafts, key=lambda draft: len(draft.leftovers()))
    shortlist = {draft.family: draft for draft in nearest[:_SHORTLIST] + simplest[:_SHORTLIST]}
    return min((_improved(draft, subject) for draft in shortlist.values()), key=distance)


def _native_families() -> list[type[Decoder]]:
    return [family for family in dict.fromkeys(families().values()) if is_native(family)]


def _named_family(name: str) -> type[Decoder]:
    """Return the native family with this class name, model type or architecture, in any case."""
    by_name = {family.model_type: family for family in reversed(_native_families())}
    by_name |= {architecture.lower(): family for architecture, family in families().items() if is_native(family)}
    by_name |= {family.__name__.lower(): family for family in _native_families()}
    if name.lower() not in by_name:
        raise unknown_name("family", name.lower(), by_name)
    family = by_name[name.lower()]
    require_release(family.model_type)
    return family


def _candidates(subject: Subject) -> list[type[Decoder]]:
    """Return the families that a port could start from, with those of the checkpoint's own model type first."""
    absent_mechanisms = {name for name in _MECHANISMS if name not in subject.fields}
    same_type = []
    other_types = []
    for family in _native_families():
        if missing_release(family.model_type) or subject.task not in family.tasks:
            continue
        if family.model_type == subject.checkpoint.settings["model_type"]:
            same_type.append(family)
        elif not family.towers and absent_mechanisms.isdisjoint(vars(CONFIG_MAPPING[family.model_type]())):
            other_types.append(family)
    return same_type + other_types


def _copies(subject: Subject, candidates: list[type[Decoder]]) -> Iterator[Draft]:
    """Yield a draft of each family that can be built from the config. One that fits its own model type is the last."""
    stem, _ = split_name(subject.checkpoint.architecture)
    class_name = re.sub(r"\W", "", stem, flags=re.ASCII) + "Port"
    if not class_name.isidentifier():
        class_name = f"Model{class_name}"

    errors = []
    for family in candidates:
        is_same_type = family.model_type == subject.checkpoint.settings["model_type"]
        source = Source.of(family, class_name)
        if not is_same_type:
            source = with_own_field_names(source, subject)
        try:
            trial = try_family(subject, source.load())
        except Exception as error:  # a family that cannot read this config is not near
            errors.append(f"{family.__name__}: {error}")
            continue
        yield Draft(family, source, trial)
        if is_same_type and not trial.num_misfits:
            return
    if len(errors) == len(candidates):
        which = "that family cannot" if len(errors) == 1 else "no native family can"
        raise InputError(f"{which} be built from the config of {subject.checkpoint.name} ({errors[0]})")


def _improved(draft: Draft, subject: Subject) -> Draft:
    """Make the edits that are certain, and then each guess after which fewer tensors are left over."""
    for edit in certain_edits(draft.source, subject):
        draft = _edited(draft, edit, subject) or draft

    tried = set()
    while draft.trial.num_misfits:
        guess = next((edit for edit in guesses(draft.trial) if edit.description not in tried), None)
        if guess is None:
            break
        tried.add(guess.description)
        edited = _edited(draft, guess, subject)
        if edited is None:
            continue
        gain = draft.trial.num_misfits - edited.trial.num_misfits
        if gain > 0 or (gain == 0 and guess.prepares_others):
            draft = edited
    return draft


def _edited(draft: Draft, edit: Edit, subject: Subject) -> Draft | None:
    """Return the draft after an edit, or None if that changes nothing or the model can then not be built."""
    source = edit.apply(draft.source)
    if source == draft.source:
        return None
    source = with_own_field_names(source, subject)
    try:
        trial = try_family(subject, source.load())
    except Exception:
        return None
    return Draft(draft.family, source, trial, (*draft.edits, edit.description))
