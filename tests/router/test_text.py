import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from phasewise_engine.simulated.vocabulary import tokenizer_files
from phasewise_router.text import Detokenizer, StopFilter

BYTES = Tokenizer.from_str(tokenizer_files().tokenizer_json)


def sentencepiece():
    """Like Llama 2's: it drops a leading space, and spells rare characters as bytes."""
    pieces = ["▁Hello", "▁world", "<0xC3>", "<0xA9>", "<s>"]
    tokenizer = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def stream(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer.decode, context)
    return [*map(detokenizer.add, tokens), detokenizer.rest()]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_characters="\ufffd", codec="utf-8")))
def test_a_character_that_spans_tokens_is_sent_whole(text):
    pieces = stream(BYTES, BYTES.encode(text).ids)
    assert "".join(pieces) == text


def test_an_answer_that_ends_inside_a_character_says_so():
    assert "".join(stream(BYTES, BYTES.encode("a🙂").ids[:-1])) == "a\ufffd"


def test_a_character_that_the_prompt_begins_is_completed():
    tokens = BYTES.encode("ab🙂c").ids
    assert "".join(stream(BYTES, tokens[2:], context=tokens[:2])).endswith("c")


def test_spaces_survive_a_tokenizer_that_drops_the_leading_one():
    assert stream(sentencepiece(), [0, 4, 1, 2, 3, 1]) == ["Hello", "", " world", "", "é", " world", ""]
    assert stream(sentencepiece(), [1], context=[4, 0]) == [" world", ""]


@pytest.mark.parametrize(
    ("pieces", "stops", "sent"),
    [
        (["one E", "N", "D two"], ["END"], ["one ", "", ""]),
        (["one E", "N", "ough"], ["END"], ["one ", "", "ENough"]),
        (["aaa", "ab"], ["aab"], ["a", "a"]),
        (["x\n\ny."], [".", "\n\n"], ["x"]),
    ],
)
def test_a_stop_string_that_spans_tokens_is_never_sent(pieces, stops, sent):
    assert list(map(StopFilter(stops).add, pieces)) == sent


@settings(derandomize=True)
@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_streamed_text_equals_the_whole_text_cut_at_the_stop(pieces, stop):
    stops, text = StopFilter([stop]), ""
    for piece in pieces:
        text += "" if stops.stopped else stops.add(piece)
    assert text + stops.rest() == "".join(pieces).partition(stop)[0]
