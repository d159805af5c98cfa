"""Where a text gives its final answer. The results are written so that math-verify reads them whole."""

import re

_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")  # an escaped brace is no brace
# A displayed formula counts as a part of one line. The search for its end stops at the next one's start.
_LINE = re.compile(r"(?:\$\$.*?\$\$|\\\[(?:(?!\\\[).)*?\\\]|[^\n])+", re.S)
_MATHEMATICS = re.compile(r"[\d$\\]")
_STATEMENT = re.compile(r"\banswer(?:\**:| is\b:?)[\s*]*", re.I)  # "Answer: " or "the answer is "
_NUMBER_IN_A_STATEMENT = re.compile(r"\banswer is[: *]+-?[\d$\\]", re.I)  # "The answer is 5 pens in all."
_CALCULATION = re.compile(r"[^=\d]*\d[^=]*=")  # "16 - 3 = 13", but not "x = 13"
_NEXT_SENTENCE = re.compile(r"[.!] +(?=[A-Z])")
_TWO_WORDS = re.compile(r"(?<![\\\w])[^\W\d]{2,}\W* +[^\W\d]{2,}")
_WORD = re.compile(r"((?<!\S)[^\W\d]{2,}[,.:;]?(?!\S)(?![^{}]*\}))")  # of prose, and so not in \text{ braces }
_DELIMITER = re.compile(r"(?<!\\)\$|\\[(\[]")
_LATEX = re.compile(r"\\[a-z]{2}|\^|[√π]")
_DRESSING = re.compile(r"^\W*answer\W*:[\s*]*|^\s*\*\*|\*\*(?=\W*$)", re.I)  # a label, or Markdown's bold
_DOLLARS_AND_DELIMITERS = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
# What a number counts, as in "18 eggs". In a formula, it would be a product of variables.
_NOUN = re.compile(r"(?<=\d) +\(?(?!hundred|thousand|[a-z]+illion|squared|cubed)[^\W\d]{3,}\W*$", re.I)
# A dollar sign before a number is a price, unless the next one closes it, as in $2x$.
_PRICE = re.compile(r"(?<![\\$])\$(?=\d)(?![^$\n]*[^\s$=*+/(-]\$(?!\d))")


def answers_in(text: str, may_be_bare: bool = False) -> list[str]:
    """Return the text's final answer, or each of its boxes. `may_be_bare` says that it may be nothing but that."""
    text = _SPECIAL_TOKEN.sub("\n", text)
    if tagged := _ANSWER_TAG.findall(text):
        text, may_be_bare = tagged[-1], True
    last_line = text.rstrip().rpartition("\n")[2]
    if "####" in last_line:  # GSM8K's form. On any other line, it is a heading.
        text, may_be_bare = last_line.rpartition("####")[2], True

    if boxes := _boxes(text):
        return [f"\\boxed{{{content}}}" for content in boxes]
    if may_be_bare and not _TWO_WORDS.search(text):
        return [_boxed(text)]
    return [_conclusion(text)]


def _boxes(text: str) -> list[str]:
    """Return the contents of the outermost boxes, each only once. An empty box just repeats the instruction."""
    contents = []
    start = depth = 0
    for match in _BOX_OR_BRACE.finditer(text):
        if match["box"] and not depth:
            start, depth = match.end(), 1
        elif depth and (match["box"] or match[0] == "{"):
            depth += 1
        elif depth and match[0] == "}":
            depth -= 1
            if not depth:
                contents.append(text[start : match.start()].strip())
    return [content for content in dict.fromkeys(contents) if content]


def _boxed(bare: str) -> str:
    """math-verify finds LaTeX only between delimiters: of a bare 2\\sqrt{3} it would take the 2."""
    bare = _DOLLARS_AND_DELIMITERS.sub("", _DRESSING.sub("", bare)).strip()
    return f"\\boxed{{{_NOUN.sub('', bare).rstrip('.!')}}}"


def _conclusion(text: str) -> str:
    """Return the answer that the text states last, or else its last line of mathematics.

    The working is left out, since math-verify prefers a number after the word "answer", however early it comes.
    """
    lines = [line for line in _LINE.findall(text) if line.strip()]
    for number, line in reversed(list(enumerate(lines))):
        *before, stated = _STATEMENT.split(line)
        following = lines[number + 1 : number + 3]
        # The answer is the rest of the sentence, or else the whole next line.
        stated = _NEXT_SENTENCE.split(stated)[0] if stated or not following else following.pop(0)
        if before and _is_an_answer(stated, is_last=not following):
            return _boxed(stated)
        if "final answer" in line.lower() or _NUMBER_IN_A_STATEMENT.search(line):
            return _delimited("\n".join(lines[number:]))
    return _delimited(next((line for line in reversed(lines) if _MATHEMATICS.search(line)), ""))


def _is_an_answer(stated: str, is_last: bool) -> bool:
    """Say whether what follows "Answer:" is one, and not the start of the working, or a word as in "is wrong"."""
    if _TWO_WORDS.search(stated):
        return False
    if _MATHEMATICS.search(stated):
        return is_last or not _CALCULATION.match(stated)
    return is_last and bool(stated) and not _WORD.search(stated)


def _delimited(prose: str) -> str:
    """Put dollar signs around any LaTeX that stands bare between words."""
    prose = _PRICE.sub("", prose)  # two prices would otherwise enclose a formula
    if _DELIMITER.search(prose):
        return prose
    return "".join(f" ${part.strip(' .,*')}$ " if _LATEX.search(part) else part for part in _WORD.split(prose))
