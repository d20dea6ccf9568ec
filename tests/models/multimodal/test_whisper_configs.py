"""Whisper's prompt under the generation configs that older checkpoints and fine-tunes have."""

import json
import shutil

import pytest
import transformers

from support import Bench
from support.media import sound
from tritium import InputError
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.prompt.transcription import UNKNOWN_LANGUAGE

NEWER_FIELDS = "lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id", "prev_sot_token_id"
GERMAN = ["<|de|>", "<|transcribe|>", "<|notimestamps|>"]


class Whisper:
    """A copy of the tiny Whisper with `forced_decoder_ids` in one file, and perhaps without the newer fields."""

    def __init__(self, source, folder, forced, file="generation_config.json", is_old=True, **fields):
        shutil.copytree(source, folder, dirs_exist_ok=True)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if is_old:
            generation = json.loads((folder / "generation_config.json").read_text())
            kept = {name: value for name, value in generation.items() if name not in NEWER_FIELDS}
            (folder / "generation_config.json").write_text(json.dumps(kept | {"forced_decoder_ids": None}))
        ids = [token and self.tokenizer.convert_tokens_to_ids(token) for token in forced]
        fields["forced_decoder_ids"] = list(enumerate(ids, 1))
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))
        self.reader = Bench(str(folder)).input_processor.reader

    def prompt(self, text="", **params):
        """Return the decoder's prompt as text, with `?` where the language is still to be found."""
        ids = self.reader.read(Arguments(text, params, audio_data=sound(0))).tokens.tolist()
        return "".join("?" if token == UNKNOWN_LANGUAGE else self.tokenizer.decode([token]) for token in ids)


@pytest.mark.parametrize(
    ("file", "is_old"), [("generation_config.json", False), ("generation_config.json", True), ("config.json", True)]
)
def test_a_forced_language_is_the_default_in_every_mode(tiny_family, tmp_path, file, is_old):
    whisper = Whisper(tiny_family("Whisper"), tmp_path, GERMAN, file, is_old)
    german = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    assert whisper.prompt() == german
    assert whisper.prompt("Names") == f"<|startofprev|> Names{german}"
    assert whisper.prompt(language="en") == german.replace("<|de|>", "<|en|>")
    assert whisper.prompt(task="translate") == german.replace("<|transcribe|>", "<|translate|>")


def test_a_forced_task_leaves_the_language_to_be_found(tiny_family, tmp_path):
    whisper = Whisper(tiny_family("Whisper"), tmp_path, [None, "<|translate|>"])
    assert whisper.prompt() == "<|startoftranscript|>?<|translate|><|notimestamps|>"


def test_the_newer_language_field_overrules_forced_ids(tiny_family, tmp_path):
    whisper = Whisper(tiny_family("Whisper"), tmp_path, GERMAN, language="english")
    assert whisper.prompt() == "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def test_an_older_english_only_model_gets_no_language_token(tiny_family, tmp_path):
    whisper = Whisper(tiny_family("Whisper"), tmp_path, ["<|notimestamps|>"])
    assert whisper.prompt() == "<|startoftranscript|><|notimestamps|>"
    with pytest.raises(InputError, match="only transcribes English"):
        whisper.prompt(language="de")
