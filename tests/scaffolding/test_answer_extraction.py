import pytest

from framework_scaffolding import MajorityVote

CASES = [
    ("numeric", "She makes 9 * 2 = $18.", "18"),
    ("numeric", "It costs $1,250.00 in all", "1250"),
    ("numeric", "The options are 1,2,3", "3"),
    ("numeric", "So 16-3", "3"),
    ("numeric", "It falls to -$4.50", "-4.5"),
    ("numeric", "It is \u22120.0", "0"),
    ("numeric", "100", "100"),
    ("numeric", "about .5 of it", "0.5"),
    ("numeric", "That leaves 3/4.", "0.75"),
    ("numeric", "The answer is 12 eggs, over 3 days.", "12"),
    ("numeric", "**Answer:** 6 * 7 = 42\nCheck it in 2 ways.", "42"),
    ("numeric", "5 + 2\n#### 7\nQuestion 2", "7"),
    ("numeric", r"\boxed{\frac{1}{2}} after 3 steps", "0.5"),
    ("numeric", r"\boxed{10{,}000}", "10000"),
    ("numeric", "9" * 5000, "9" * 5000),
    ("numeric", "I cannot say.", None),
    ("numeric", "<think>maybe 9", None),
    ("numeric", "<think>maybe 9</think>It is 4", "4"),
    ("boxed", r"\boxed{1} or \boxed{\dfrac{x}{y + 1}}.", r"\frac{x}{y+1}"),
    ("boxed", r"\boxed{\{1\}}", r"\{1\}"),
    ("boxed", r"\boxed{ 2.50 }", "2.5"),
    ("boxed", r"\boxed{12", None),
    ("boxed", "12", None),
    ("choice", "B", "B"),
    ("choice", "c)", "C"),
    ("choice", "B. Paris", "B"),
    ("choice", "A dog is not one, so the answer is (C).", "C"),
    ("choice", "Answer: **D**", "D"),
    ("choice", r"\boxed{\text{E}}", "E"),
    ("choice", "Not (A), rather (B)", "B"),
    ("choice", "A dog barks.", None),
    ("choice", "The answer is a dog.", None),
    ("choice", "My answer: I do not know.", None),
    ("text", "  The  Nile.\n", "the nile"),
    ("text", " ", None),
]


@pytest.mark.parametrize(("extract", "text", "answer"), CASES, ids=[f"{way}-{text[:24]}" for way, text, _ in CASES])
def test_what_a_text_votes_for(extract, text, answer):
    assert MajorityVote(extract=extract).answer_of(text) == answer


def test_a_pattern_or_a_function_may_find_the_answer():
    assert MajorityVote(pattern=r"is (\w+)").answer_of("It is red, no, it is blue.") == "blue"
    assert MajorityVote(extract=len).answer_of("four") == 4
    assert MajorityVote(extract="builtins:len").answer_of("four") == 4
