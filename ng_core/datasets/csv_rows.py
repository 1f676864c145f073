"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from ng_core.datasets.columns import Columns, MissingColumn, fold
from ng_core.datasets.options import DatasetOptions, OptionalPrompt
from ng_core.datasets.records import Record, as_utf8, too_long
from ng_core.datasets.tasks import KNOWN_COLUMNS, PARAMS, find_answer, normalise

# Spreadsheets write semicolons where the comma is the decimal mark. They write tabs everywhere, so 1,000 passes there.
_DECIMAL_COMMA = {";": re.compile(r"-?\d[\d.\s]*,\d+"), "\t": re.compile(r"-?(?![1-9]\d{,2},\d{3}$)\d[\d.\s]*,\d+")}
_OPENS_WITH_QUOTATION = re.compile(r'"[^"]+"(?!").*[^"]')
_FIELD_NAME = re.compile(r"[^\W\d][\w .-]*")
_QUOTING = 'put quotes around the whole cell, and write a quote inside it as ""'


def read_table(text: TextIO, head: str, options: DatasetOptions, max_bytes: int) -> Iterator[Record]:
    declared = re.match(r"sep=([,;\t|])\n", head)
    unquoted = re.sub(r'"[^"]*"', "_", head).lstrip().partition("\n")[0]
    delimiter = declared[1] if declared else max("\t,;|" if "\t" in unquoted else ",;|", key=unquoted.count)
    records = _split(text, delimiter, max_bytes)
    if declared:
        next(records)
    for line, titles, source in records:
        header = _header(line, titles, options)
        # A program that quotes every cell quotes the header too.
        may_be_unquoted = delimiter == "\t" and '"' not in source
        break
    else:
        return
    for line, cells, source in records:
        if isinstance(cells, ValueError):
            yield line, cells
        elif len(cells) < len(header) or any(cells[len(header) :]):
            counts = f"the header has {len(header)} cells and this row {len(cells)}"
            fix = f"put quotes around a cell that holds {delimiter!r} or a line break"
            may_be_title = len(header) == 1 and header[0] not in KNOWN_COLUMNS
            yield line, ValueError(f"{counts}; {fix}{', or remove any title above the table' if may_be_title else ''}")
        # Joining files repeats the header.
        elif cells != titles:
            row = dict(zip(header, cells, strict=False))
            answer = find_answer(Columns(row), options) if delimiter in _DECIMAL_COMMA else None
            if answer and _DECIMAL_COMMA[delimiter].fullmatch(answer[1]):
                problem = f"'{answer[0]}' is {answer[1]}, which may have a decimal comma"
                yield line, ValueError(f"{problem}; write 1234.5 for a number, or 1, 2 for a list")
            elif answer and may_be_unquoted and _quotes_may_be_text(answer[1], source):
                problem = f"'{answer[0]}' is \"{answer[1]}\", and in a TSV file those quotes may be part of it"
                yield line, ValueError(f'{problem}; remove them, or write """{answer[1]}""" to keep them')
            else:
                yield line, row


def _quotes_may_be_text(cell: str, source: str) -> bool:
    """Whether a TSV row has quotes around this cell that a program which quotes would not have written."""
    written = [piece.strip() for piece in source.split("\t")]
    if f'"{cell}"' not in written or cell in written:
        return False
    # Spreadsheets also quote the separators of CSV, but they leave no quote in a cell that is not quoted.
    has_bare_quote = any(re.fullmatch(r'[^"]+"[^"]+"[^"]*', piece) for piece in written)
    return has_bare_quote or not re.search(r"[,;]|^ ", cell)


def _unquoted_cells(line: str, delimiter: str) -> list[str] | ValueError:
    """The cells of a line that is not valid as quoted text.

    No program that quotes writes `"Hamlet" is by`, so in a TSV file those quotes are text.
    """
    cells = [cell.strip(" ") for cell in line.lstrip("\ufeff").rstrip("\r\n").split(delimiter)]
    openers = [cell for cell in cells if cell.startswith('"')]
    if delimiter != "\t" or not openers or not all(map(_OPENS_WITH_QUOTATION.fullmatch, openers)):
        return ValueError(f"misplaced quote; {_QUOTING}")
    try:
        as_utf8(line)
    except ValueError as error:
        return error
    return cells


def _header(line: int, titles: list[str] | ValueError, options: DatasetOptions) -> list[str]:
    if isinstance(titles, ValueError):
        raise ValueError(f"the header on line {line}: {titles}")
    names = [title.strip() for title in titles]
    while not names[-1]:
        names.pop()
    names = [fold(name) if fold(name) in KNOWN_COLUMNS else name or f"column_{n}" for n, name in enumerate(names, 1)]
    # A stand-in row shows whether the header has the columns that the options need.
    try:
        normalise({name: '{"input": "-"}' if name == PARAMS else "[]" for name in names}, options, 2)
    except MissingColumn as error:
        raise ValueError(f"{error} ({_title_hint(line)})") from None
    except ValueError:
        pass  # The stand-in's values are at fault, and not the header.
    # Without a known column, only the names' form shows that this line is a header.
    if not KNOWN_COLUMNS.intersection(names) and isinstance(options, OptionalPrompt) and not options.prompt_column:
        for name in (name for name in names if not _FIELD_NAME.fullmatch(name)):
            raise ValueError(f"'{name[:80]}' is no name for a task's field ({_title_hint(line)})")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"the header on line {line} has {count} columns named '{name}'; rename one")
    return names


def _title_hint(line: int) -> str:
    return f"line {line} is read as the header: remove any title above the table"


def _split(text: TextIO, delimiter: str, max_bytes: int) -> Iterator[tuple[int, list[str] | ValueError, str]]:
    """Each record that is not empty: the line where it starts, its cells, and its text as written."""
    csv.field_size_limit(max(csv.field_size_limit(), max_bytes))
    newlines = last = size = quotes = 0
    header_tabs = None
    lines: list[str] = []  # Those of the current record.

    def next_line() -> str:
        nonlocal newlines, last, size, quotes
        overlong = False
        while piece := text.readline(max_bytes + 1):
            ended = piece.endswith("\n")
            last = newlines + 1
            newlines += ended
            quotes += piece.count('"')
            size += len(piece.encode(errors="replace"))
            overlong = size - ended > max_bytes
            if not overlong:
                lines.append(piece)
                return piece.lstrip("\ufeff")
            if ended and quotes % 2 == 0:
                break
        if overlong:
            raise csv.Error("too long")
        return ""

    reader = csv.reader(iter(next_line, ""), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        first = newlines + 1
        size = 0
        quotes = 0
        lines.clear()
        try:
            cells = [cell.rstrip(" ") for cell in next(reader)]
            tabs = [line.count("\t") for line in lines]
            # Many programs write TSV without quoting, so there a quote may be text.
            if delimiter == "\t" and last > first and tabs[0] == tabs[-1] == header_tabs:
                break
            if as_utf8("".join(cells).strip()):
                header_tabs = header_tabs or sum(tabs)
                yield first, cells, "".join(lines)
        except StopIteration:
            return
        except csv.Error as error:
            overlong = str(error) == "too long"
            if last > first and not (overlong and quotes % 2 == 0):
                # Going on would read the rest of a cell as rows, and hide the rows that it swallowed.
                raise ValueError(f"a quote in the row on line {first} is not closed properly; {_QUOTING}") from None
            if overlong:
                yield first, too_long(max_bytes), ""
            else:
                yield first, _unquoted_cells("".join(lines), delimiter), ""
        except UnicodeError:
            raise
        except ValueError as error:
            yield first, error, ""
    raise ValueError(
        f"lines {first} to {last} may be one row with a quoted cell, or several rows; "
        f"if a quote there is text, {_QUOTING}, and otherwise save the file as CSV or JSONL"
    )
