import pytest

from opd_jax.grading import Attempt
from opd_jax.grading.extraction import final_answer, reference_answer

BOX = r"Put the answer in \boxed{}."
LABEL = 'Put your answer on its own line after "Answer:".'
HASHES = "End with #### and the number."


@pytest.mark.parametrize(
    ("prompt", "response", "expected"),
    [
        (BOX, r"\boxed{1} or rather \boxed{2}.", "2"),
        (BOX, r"\boxed {\frac{1}{\sqrt{2}}}", r"\frac{1}{\sqrt{2}}"),
        (BOX, r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (BOX, r"\boxed{\boxed{3}}", "3"),
        (BOX, r"\fbox{3}", "3"),
        (BOX, r"$\boxed 12$", "12"),
        (BOX, r"\boxed{4}, in \boxed{} as asked", "4"),
        (BOX, r"\boxed{4} and \boxed{\frac{1}{", "4"),
        (BOX, "It is 4.", None),
        (BOX, "Answer: 4\n#### 4", None),
        (BOX, r"<think>\boxed{1}</think>\boxed{2}", "2"),
        (BOX, r"<think>\boxed{1}</think>So there.", None),
        (BOX, r"<think>\boxed{1}", None),
        (BOX, r"<think></think>\boxed{1}<think>Wait", None),
        (BOX, r"\boxed{1}</think>", None),
        ("", r"\boxed{5}", "5"),
        (LABEL, "Answer: 1\nNo.\nAnswer: 34\nDone.", "34"),
        (LABEL, "**Answer:** 34", "34"),
        (LABEL, "**Final answer**: **34**\r\n", "34"),
        (LABEL, "Answer:\n\n\\[\n34\n\\]", "\\[\n34\n\\]"),
        (LABEL, r"Answer: $\boxed{34}$", "34"),
        (LABEL, "\\boxed{3} is a step.\nAnswer: 34", "34"),
        (LABEL, r"\boxed{34}", "34"),
        (LABEL, "Answer: $34$. I hope it is correct.", "$34$"),
        (LABEL, "Answer:", None),
        (LABEL, "#### 34", None),
        (LABEL, r"\boxed{Answer: 18}", "18"),
        (LABEL, r"So \boxed{\text{Answer: } 18} it is.", "18"),
        (BOX, r"\boxed{\text{Answer: 18}}", "18"),
        (LABEL, r"\text{Answer: } 18", "18"),
        (LABEL, r"\textbf{Answer}: \frac{1}{2}", r"\frac{1}{2}"),
        (LABEL, r"\text{Answer: 2}\sqrt{3}", r"2\sqrt{3}"),
        (LABEL, "Answer: 18\nI double-checked the answer: it works.", "18"),
        (LABEL, "\\boxed{18}\nLet me check the answer: it fits.", "18"),
        (LABEL, "Answer: 17\nNo. Final answer: 18", "18"),
        (LABEL, "This gives the answer: 18", "18"),
        (HASHES, "\\boxed{18}\n#### Verification", "18"),
        (HASHES, "#### 18\n#### 2. Check it\nFine.", "18"),
        (HASHES, "#### Final Answer\n18", "18"),
        (HASHES, "#### **Final Answer:** 18", "18"),
        (HASHES, "#### 18 ####", "18"),
        (HASHES, "9 + 9 = 18 #### 18", "18"),
        (HASHES, "#### 18 eggs\nDone.", "18 eggs"),
        (HASHES, "#### Step 1\nAdd them.", None),
        (HASHES, "#### Step 1\nLook it up.\n#### Paris\n", "Paris"),
        (HASHES, "3 + 4 = 7\n#### 7", "7"),
        (HASHES, "#### Step 1\n\\boxed{7}", "7"),
        (f"Final answer: 3. {BOX}", "\\boxed{7}\nFinal answer: as above", "7"),
    ],
)
def test_final_answer(prompt, response, expected):
    assert final_answer(Attempt(prompt, response, "")) == expected


def test_a_template_can_open_the_reasoning():
    assert final_answer(Attempt(BOX, r"\boxed{1}", "", thinking=True)) is None
    assert final_answer(Attempt(BOX, r"\boxed{1}</think>\boxed{2}", "", thinking=True)) == "2"


def test_a_cut_off_line_is_no_answer():
    assert final_answer(Attempt(LABEL, "Answer: 12", "", truncated=True)) is None
    assert final_answer(Attempt(LABEL, "Answer: 12\nAnd so", "", truncated=True)) == "12"
    assert final_answer(Attempt(LABEL, r"\boxed{12} and so", "", truncated=True)) == "12"


def test_a_heading_before_the_cut_is_no_answer():
    assert final_answer(Attempt(HASHES, "#### Step 2\nWe", "", truncated=True)) is None


def test_boxes_side_by_side_are_a_list_only_against_several_parts():
    response = r"From \boxed{7} we get $\boxed{2}$ and $\boxed{1}$."
    assert final_answer(Attempt(BOX, response, r"\boxed{1}, \boxed{2}")) == "2, 1"
    assert final_answer(Attempt(BOX, response, r"\boxed{1}")) == "1"


@pytest.mark.parametrize(
    "unit", ["Answer: \\[", "\n#### Step", "#### ", "\\text{", ". ", "\n", "}", "\\boxed{1}, "]
)
def test_labels_and_separators_that_loop(unit):
    text = unit * 100_000 + "\nSo \\boxed{1}"
    assert final_answer(Attempt(LABEL + HASHES, text, text)) == "1"


@pytest.mark.parametrize("unit", ["\\boxed{", "{", "\\boxed{}", "#", "Answer: *", " ", "\\"])
def test_a_response_that_loops(unit):
    # Long enough that a quadratic search would not end.
    attempt = Attempt(LABEL + HASHES, r"\boxed{1} " + unit * 100_000, "")
    assert final_answer(attempt) == "1"


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        (" 070\n", "070"),
        (r"$\frac{1}{2}$", r"$\frac{1}{2}$"),
        ("2 * 600 = <<2*600=1200>>1200\n#### 1,200", "1,200"),
        (r"First \boxed{1}, so $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        ("#### Solution\nIt is \\boxed{3}.", "3"),
        (r"\boxed{1}, \boxed{2}", "1, 2"),
        (r"$\boxed{1}$ and $\boxed{2} \text{ or } \boxed{3}$.", "1 or 2 or 3"),
        (r"The steps give \boxed{1}, \boxed{2}", "1, 2"),
        ("#### Solution\nAdd them.\nAnswer: 7", "7"),
        ("Add them.\nAnswer: 7", "7"),
    ],
)
def test_reference_answer(reference, expected):
    assert reference_answer(reference) == expected
