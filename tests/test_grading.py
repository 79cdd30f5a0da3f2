import doctest
import random
import string
import time
from pathlib import Path

import pytest

from data.grading import is_correct, stated_answer

# reference: (right responses, wrong responses)
CASES = {
    "B": (
        [
            "B",
            "b",
            "(B) 3.3 MeV",
            "B. television",
            "B) heat or light",
            "(B) A and C",
            "**B**",
            "Answer: (b)",
            "**Answer:** B\n\nA) is too small.\nC) is too large.",
            "### Answer\nB",
            "[ANSWER]B[/ANSWER]",
            "The correct option is (B) 25 °C, as C is too warm.",
            "The correct answer is:\n\nB. television",
            "The answer is B, not A.",
            "The answer is B, I think.",
            "The answer is B. It is not A or C.",
            "The answer is B. The incorrect answers are A and C.",
            "The answer is not A, it is B.",
            "A magnet attracts iron, so I would say B.",
            "Option A is wrong. Option B fits. Option C is incorrect.",
            "I said A earlier, but the answer is B",
            "I first chose A, but B fits better.",
            "The answer is A. Wait, actually it is B.",
            "I wrote \\boxed{A}, but the answer is B.",
            "I change my answer to B. My previous answer: A.",
            "<answer>A</answer> No, that is wrong. <answer>B</answer>",
            "<answer>B</answer> This answer is based on A's mass.",
            "<answer>\\boxed{B}</answer>",
            "<think>The answer is A.</think>B",
            "The answer is A.</think>\n\nB",
        ],
        [
            "",
            "A",
            "AB",
            "Boron",
            "Take vitamin B.",
            "A or B",
            "B or C",
            "B/C",
            "The answer is B, or maybe C.",
            "The answer is either B or C.",
            "The answer is B. It could also be C.",
            "The answer is A or the answer is B.",
            "It could be A, but it could be B.",
            "A is possible. B is possible.",
            "(B) 3.3 MeV or (C) 4.4 MeV",
            "B. television\nC. radio",
            "B. television\n\nC. radio",
            "\\boxed{A} or \\boxed{B}",
            "<answer>A</answer><answer>B</answer>",
            "<answer>B\nC</answer>",
            "<answer>B</answer> or C",
            "The answer is not B.",
            "B is wrong.",
            "I said B earlier, but the answer is A",
            "<think>The answer is B.</think>I cannot tell.",
            "<think><answer>B</answer></think><answer>C</answer>",
            "<think>The answer is B",
        ],
    ),
    "A": (
        ["A", "A. a magnet", "The answer is A because it floats.", "Option A fits.", "A is right."],
        [
            "A magnet attracts iron.",
            "The answer is a magnet.",
            "Answer: A Lewis acid",
            "It is 5 A.",
        ],
    ),
    "I": (
        ["The answer is I.", "(I) iodine"],
        ["I think so.", "I'm not sure.", "Answer: I give up"],
    ),
    "E": ([r"\boxed{\text{E}}", r"$\boxed{\textbf{(E)}\ 12}$"], [r"\boxed{\text{D}}"]),
    "AC": (
        [
            "C, A",
            "A, and C",
            "A C",
            "ac",
            "(A) and (C)",
            "The correct options are A and C, not B.",
            "A) iron\nC) nickel",
            "The answers are:\n- **A.** iron\n- **C.** nickel\n\nB is a gas.",
            "Answer: (A) iron and (C) nickel",
            "<answer>A\nC</answer>",
            r"\boxed{A}, \boxed{C}",
        ],
        ["A", "CA", "ABC", "A or C", "A, B, C", "A) iron\nB) neon\nC) nickel"],
    ),
    "A, C": (["AC", "Answer: C and A"], ["C"]),
    "BKM": (["M, B and K", "BKM"], ["B, K"]),
    "1786": (
        [
            "<think>673+0141=6871</think><answer>1786</answer>",
            "47 * 38 = 1786",
            "47*38=1,786.",
            "40 * 38 = 1520\n7 * 38 = 266\n1520 + 266 = 1786",
            "The answer is 47 × 38 = 1786, since 47 × 40 = 1880.",
            "It is 1786, not 1787.",
            "I said 1787, but it is 1786.",
            "It costs $1,786.00",
            r"\boxed{1{,}786}",
            "<answer>x = 1786</answer> That took 3 steps.",
            "#### 1786",
            "<answer>1786",
            "1786 cm^3 of H2O",
            "1786 kJ mol⁻¹",
            "1786 kJ mol-1",
            "1.786e3",
        ],
        [
            "1787",
            "1786.4",
            "17860",
            "1786 or 1787",
            "1787, or perhaps 1786",
            "between 1780 and 1786",
            "1780-1786",
            "1785, 1786",
            "more than 1786",
            "1786 million",
            "<answer>1786 1787</answer>",
            "<answer>1786\n1787</answer>",
            "<answer>1786 + 1</answer>",
            "<answer>1785 + 1</answer>",
            "<answer>unknown</answer> 1786",
            "<think>1786</think><answer>1787</answer>",
        ],
    ),
    "3": (["+3", "6/2", "3.0"], ["-3", "3/0", r"\sqrt{3}", r"3\pi", "3-hexanol", "NH3", "3^3"]),
    "-3": (["-3.0", "−3", "The answer is -3.", "x = -3", "-$3"], ["3", "5-3"]),
    "1786.0": (["1786"], ["1787"]),
    "1234": (["1,234"], ["1.234", "12,34"]),
    "1,234": (["1234"], ["234"]),
    "73": (["**73**", "`73`", "73%"], ["7**3", "7*3"]),
    "0": (["0", "-0.0"], ["0.001", "none of 5"]),
    "9": (["9"], ["9^9^9^9", "9**9**9**9", "9e999999999"]),
    "0.0198": (
        ["0.01983 g", ".01976", r"1.98 \times 10^{-2}", "1.98 × 10⁻²", "1.98E-2", "1.98%"],
        ["0.02", "0.0199", "-0.0198"],
    ),
    "-2.5": (["-2.52"], ["-2.53", "2.5"]),
    "19.99": (["19.99", "19.9904"], ["20.15", "20", "19.98", "19.996"]),
    "1786.5": (["1786.52"], ["1786.4", "1790"]),
    "CAG": (["CAG", "It is CAG.", "C, A, G"], ["GAC", "ACG", "G, A, C"]),
    "ACG": (["ACG", "The codon is ACG."], ["GCA", "Answer: CAG", "GCA is correct."]),
    "CAC": (["CAC"], ["AC", "CCA", "ACA"]),
    "CAG, GAC": (["CAG, GAC"], ["ACG", "GAC, CAG"]),
    ") ]": ([") ]", "So the answer is `)]`.", "\\boxed{) ]}"], ["]", ") ) ]", ") ] }", "] )"]),
    "+": (["The sign is +."], ["-", "+ or -"]),
    "right": (["Right.", "It is right."], ["You are right.", "You are right to ask"]),
    "6.02e23": (["6.022 x 10^23"], ["6.02e22", "6.02"]),
    "0.001": (["10^-3"], ["10"]),
    "1/3": (["0.333", r"\boxed{\dfrac{1}{3}}", "2/6", "1/3 or 0.333"], ["0.3", "0.334", "1", "3"]),
    "50%": (["50", "0.5", "50 percent", r"50\%"], ["0.5%", "5%"]),
    "3.3 MeV": (["3.3", "about 3.31 MeV", r"\boxed{3.3\,\text{MeV}}"], ["3.3 keV"]),
    r"\boxed{12}": (["12"], ["13"]),
    "True": (
        ["true", "Yes.", "**True**, as the false twin is lighter.", "No, you erred. It is true."],
        [
            "False",
            "It is not true.",
            "True or false",
            "True/False",
            "Yes, I checked.\nIt is false.",
        ],
    ),
    "no": (
        ["No, it sinks.", "False", "Yes, you are right. The answer is no.", "That is not true."],
        ["Yes, it has no charge.", "There is no doubt.", "yes or no", "I do not know"],
    ),
    "CO": (
        ["CO", "The gas is CO.", r"\boxed{\ce{CO}}", "Answer: CO (carbon monoxide)"],
        ["CO2", "CO₂", "Co", "CO or NO", "It is not CO."],
    ),
    "H2O": (["H₂O", r"$\mathrm{H_2O}$"], ["H2O2", "2"]),
    "2-butanol": (["2-Butanol."], ["2-propanol", "2"]),
    "E. coli": (["The answer is *E. coli*."], ["E"]),
    "cell wall": (
        [
            "The cell wall.",
            "It is the cell wall, because it is rigid.",
            "Answer: Cell wall. It is rigid.",
            "<answer>cell wall</answer> My answer is correct.",
        ],
        [
            "cell",
            "not the cell wall",
            "cell wall or membrane",
            "cell wall (or membrane)",
            "<answer>cell wall</answer> or membrane",
            "Maybe it is the membrane or it is the cell wall",
        ],
    ),
    "Tokyo": (
        [
            "I checked again. The capital of Japan is Tokyo.",
            "You are right, I apologize.\n\nThe capital of Japan is Tokyo.",
            "The capital of Japan is still Tokyo.",
            "No. I am sure. It is Tokyo.",
            "Yes, Tokyo is correct.",
            "Tokyo is the capital of Japan.",
            "It is Kyoto. Sorry, it is actually Tokyo.",
        ],
        [
            "The capital of Japan is Tokyo. Sorry, it is actually Kyoto.",
            "I said Tokyo. The capital is Kyoto.",
            "It is Kyoto. It is Tokyo. It is Osaka.",
            "I think it is Kyoto. Tokyo is the largest city.",
            "Tokyo is not the capital.",
            "Tokyo is the wrong city.",
            "I checked. It is Tokyo or Kyoto.",
        ],
    ),
    "still water": (["It is still water."], ["water"]),
    "no reaction": (["No reaction. It is inert."], ["No. It reacts."]),
    "slower because it is cold": (["Slower because it is cold."], ["slower"]),
    "": ([], ["", "A"]),
}


@pytest.mark.parametrize("reference", CASES)
def test_right_responses_pass_and_wrong_ones_fail(reference):
    right, wrong = CASES[reference]
    assert [response for response in right if not is_correct(response, reference)] == []
    assert [response for response in wrong if is_correct(response, reference)] == []


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        "9^",
        "1,234",
        "1 ",
        " ",
        "\n",
        "A",
        "A, ",
        "A) x ",
        "{",
        "\\boxed{",
        "<answer>",
        "or ",
        "\nQ: ",
        "Let\n",
    ],
)
def test_a_degenerate_reply_is_graded_at_once(piece):
    reply = "The answer is " + piece * (30_000 // len(piece)) + "?"
    start = time.process_time()
    assert not any(is_correct(reply, reference) for reference in ("B", "7", "yes", "cell wall"))
    assert time.process_time() - start < 1.5  # a quadratic pattern takes many seconds


def test_any_answer_passes_against_itself():
    pytest.importorskip("math_verify")
    rng = random.Random(0)
    pieces = [*string.punctuation, *"ABI019xπ水 \n", "or ", "not ", "yes", "I am ", "\nUser: "]
    for _ in range(400):
        answer = "".join(rng.choices(pieces, k=rng.randint(1, 6))).strip() or "?"
        reply = f"<answer>{answer}</answer>"
        assert is_correct(reply, answer) and stated_answer(reply, answer), answer


def test_with_options_letters_are_a_set_in_any_order():
    assert is_correct("CA", "AC", options=("iron", "neon", "zinc", "air"))
    assert stated_answer("<answer>GCA</answer>", "ACG") == "GCA"


@pytest.mark.parametrize(
    ("reply", "stated"),
    [
        ("12\n\nHuman: And 5 + 2?\n\nAssistant: <think>Hm.</think><answer>7</answer>", "12"),
        ("5 + 7 = 12.\n\n**Question 2:** And 5 + 2?\nAnswer: 7", "12"),
        ("Q: What is 5 + 7?\nA: The answer is 12.\nQ: And 5 + 2?\nA: The answer is 7.", "12"),
        ("User: What is 5 + 7?\nAssistant: 12", "12"),
        ("Sure! Let's work it out.\n\nQuestion: What is 5 + 7?\nAnswer: 12", "12"),
        ("<think>Hm.\nUser: wants a sum.</think>\nQuestion: What is 5 + 7?\nAnswer: 12", "12"),
        ("Hm.\n\nUser: And 5 + 2?\n\nAssistant: 7", None),
    ],
)
def test_a_reply_ends_where_another_question_begins(reply, stated):
    assert stated_answer(reply, "7") == stated


@pytest.mark.parametrize(
    ("reply", "reference", "is_stated"),
    [
        ("The answer is 12", "12", False),
        ("The answer is 12.", "12", False),
        ("<answer>12", "12", False),
        ("12", "12", False),
        ("16 - 4 = 12. Each of them is", "12", False),
        ("So there are **12** left. Each", "12", False),
        ("1. Find the mass.\nIt", "1", False),
        ("The answer is 12. Wait, it is", "12", False),
        ("<answer>12</answer> Wait, the answer is 1", "12", False),
        ("The answer is A", "A", False),
        ("Option A is correct. Option B", "A", False),
        ("The answer is $x + 1$", "x + 1", False),
        ("The first claim is true. The second", "true", False),
        ("The largest city is Lyon. But the capital", "Lyon", False),
        ("<answer>12</answer> That took 3", "12", True),
        ("The answer is 12. That took 3", "12", True),
        ("The answer is 12, because 3", "12", True),
        ("12\n\nUser: And 5 + 2", "12", True),
        ("B) neon\n\nIt is the", "B", True),
        ("Paris. It lies on the", "Paris", True),
    ],
)
def test_a_reply_that_was_cut_off_states_only_what_it_finished(reply, reference, is_stated):
    assert bool(stated_answer(reply, reference, finished=False)) == is_stated


@pytest.mark.parametrize("reply", ["We have 12 eggs, and then we", "The answer is 12 +"])
def test_working_that_breaks_off_states_nothing(reply):
    assert stated_answer(reply, "12") is None


def test_an_answer_is_found_at_either_end_of_a_long_reply():
    padding = " The working goes on." * 1000
    assert is_correct("Answer: 12." + padding, "12")
    assert is_correct(padding + " Answer: 12.", "12")


def test_a_response_is_never_run(tmp_path):
    trace = tmp_path / "ran"
    assert not is_correct(f"<answer>open({str(trace)!r}, 'w').write('ab') - 9</answer>", "-7")
    assert not trace.exists()


def test_the_manuals_examples():
    page = Path(__file__).parent.parent / "docs" / "grading.md"
    failed, tried = doctest.testfile(str(page), module_relative=False)
    assert tried and not failed
