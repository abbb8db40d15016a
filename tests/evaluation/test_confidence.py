import math
import re

import pytest

from nanoground.evaluation.confidence import box_scores, item_scores


def scored(text):
    """Tokens stand between bars, each with its probability after an @, or else 1."""
    tokens = [re.fullmatch(r"(.*?)(?:@(.*))?", token, re.DOTALL).groups() for token in text.split("|")]
    return box_scores([piece for piece, _ in tokens], [math.log(float(p or 1)) for _, p in tokens])


def test_a_box_has_the_odds_of_being_written_times_its_digits_mean():
    first = '[{@0.5|"label": "|cat2@0.8|", "bbox": [|1@0.25|, |2|, |3@0.25|, |4'
    second = ']},@0.1| {"bbox": [|5|, |6|, |7|, |8|], "label": "|dog@0.5|"|}]@0.001|<end>@0.001'
    assert scored(f"{first}|{second}") == pytest.approx([0.5 * 0.8 * 0.5, 0.1 * 0.5])


def test_reasoning_and_fences_do_not_lower_a_score_and_none_is_zero():
    assert scored('<think>hm@0.01|</think>|```json\n@0.1|[|{"bbox": [|1|,|2|,|3|,|4|]}|]') == [1]
    assert scored('[{@1e-300|"bbox": [@1e-300|1, 2, 3, 4]}]')[0] > 0 and scored("[]") == []


def test_scores_go_to_the_answers_own_items():
    answer, items = (
        '[{"bbox": [1, 2, 3, 4]}, "junk", {"bbox": [5, 6, 7, 8]}]',
        [{"bbox": [1] * 4}, "junk", {"bbox": [2] * 4}],
    )
    assert item_scores(items, f"<think>[9, 9, 9, 9]</think>{answer}", answer, [0.1, 0.2, 0.3]) == [0.2, None, 0.3]
    assert item_scores([{"bbox": [1] * 4, "score": 0.7}, {"bbox": [1] * 4}], "", "", None) == [0.7, None]
    assert item_scores([{"bbox": [1] * 4, "score": s} for s in ("0.75", "high", True)], "", "", None) == [
        0.75,
        None,
        None,
    ]
    assert item_scores(items[:1], "[1, 2, 3, 4,]", "[1, 2, 3, 4,]", [])[0] > 0  # a repaired box has a score too
