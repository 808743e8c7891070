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
    ("numeric", "5 + 3 = $8\nSo, Kylar pays $8 for 16 glasses.", "8"),
    ("numeric", "7 + 10 = 17\nFinal Answer: His age 10 years from now is 17.", "17"),
    ("numeric", "Kylar pays **$64** for the 16 glasses.", "64"),
    ("numeric", "**Answer:** After 3 days he has **45** left.", "45"),
    ("numeric", "#### Step 1: Eggs\n16 - 7 = 9\n#### 2. Money\nShe makes $18.", "18"),
    ("numeric", "Let's find the answer:\n\n1. She has 16 eggs.\n2. She makes $18.", "18"),
    ("numeric", "Answer: Janet has 16 eggs.\nShe sells 9.\nSo she makes $18.", "18"),
    ("numeric", "Answer: 16 - 7 = 9\n9 * 2 = 18", "18"),
    ("numeric", "### Final Answer\n\n\\[\n42\n\\]\nin 2 steps", "42"),
    ("numeric", "The answer is 18, since x = 9.", "18"),
    ("numeric", r"The area is \( 24 \text{ cm}^{2} \).", "24"),
    ("numeric", "It takes 2 1/2 hours.", "2.5"),
    ("numeric", r"\boxed{2\frac12}", "2.5"),
    ("numeric", r"\boxed{70,\!000 \text{ in 2 years}}", "70000"),
    ("numeric", r"\boxed{2\sqrt{3}}", r"2\sqrt{3}"),
    ("numeric", "I cannot say.", None),
    ("numeric", "<think>maybe 9", None),
    ("numeric", "<think>maybe 9</think>It is 4", "4"),
    ("boxed", r"\boxed{1} or \boxed{\dfrac{x}{y + 1}}.", r"\frac{x}{y+1}"),
    ("boxed", r"\boxed{\{1\}}", r"\{1\}"),
    ("boxed", r"\boxed{ 2.50 }", "2.5"),
    ("boxed", r"\boxed{12", None),
    ("boxed", r"\boxed {\text{18}}", "18"),
    ("boxed", "12", None),
    ("choice", "B", "B"),
    ("choice", "c)", "C"),
    ("choice", "B. Paris", "B"),
    ("choice", "A dog is not one, so the answer is (C).", "C"),
    ("choice", "Answer: **D**", "D"),
    ("choice", r"\boxed{\text{E}}", "E"),
    ("choice", "Not (A), rather (B)", "B"),
    ("choice", "A. Paris is wrong.\nB. Rome is wrong.\nSo C is correct.", "C"),
    ("choice", "The best choice is option (A), not (B).", "A"),
    ("choice", "Answer: A lot depends on (C).", "C"),
    ("choice", "The answer is A because it floats.", "A"),
    ("choice", r"The answer would be \(D\).", "D"),
    ("choice", "The answer is (b).", "B"),
    ("choice", "### Final Answer\n\n**D. Oslo**", "D"),
    ("choice", r"\boxed{\textbf{C}}", "C"),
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
