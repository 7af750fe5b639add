"""The `dppca-spark` command: its flags, its job files and its terminal. `commands` does the work.

The summary goes to standard output, and all else to standard error.
"""

import argparse
import csv
import io
import logging
import re
import shlex
import signal
import sys
import threading
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from functools import partial
from typing import Any, Literal, NoReturn

from dppca_spark import __version__, files, options
from dppca_spark.errors import DPPCAError, DPPCAWarning, InputError, OptionError, printable, suggestion
from dppca_spark.options import FIT_OPTIONS, READING, About, Flag, Name, Names, Number, Path, Whole, option

log = logging.getLogger("dppca_spark")

MAX_JOB_BYTES = 2**20  # Far more than any job needs, so a table given by mistake is not read whole.
EXAMPLE = """example:
  dppca-spark plan --rows 1e5 --width 20 --epsilon 1
  dppca-spark fit people.csv --epsilon 1 --standardize
  dppca-spark report release.json --output report.html"""


class Job(options.Options, frozen=True):
    """What a job file holds: the options of a fit, and where it reads, works and writes."""

    input: Path | None = option("a CSV or Parquet file, a folder, glob or URI, or table:name", "")
    output: Path | None = option("where to write (for fit, by default release.json)", "")
    overwrite: Flag = option("replace an existing output", "", False)
    engine: Literal["spark", "local"] | None = option("where to work (default: by the input's size)", READING)


JOB_KEYS = dict(options.described(Job))
# The values of these others are checked by the functions that take them.
FLAGS = JOB_KEYS | {
    "release": About(Path, "a file that fit or merge wrote"),
    "parts": About(Path, "release files, or folders of them"),
    "config": About(Path, "a TOML job file; flags override it"),
    "verbose": About(Flag, "also show the noise of each step"),
    "json": About(Flag, "print JSON"),
    "rows": About(Whole, "how many rows; for a plan with --privacy-unit, people"),
    "width": About(Whole, "columns (default: as in --like)"),
    "releases": About(Whole, "how many releases share the budget"),
    "like": About(Path, "an earlier release, for the expected angle errors"),
    "angle": About(Number, "with --like: find the epsilon for so many degrees"),
    "disjoint": About(Flag, "declare that no person is in two of the parts"),
    "force": About(Flag, "pool parts whose scales differ a thousandfold"),
    "fail_on_change": About(Flag, "exit with status 4 if anything changed"),
    "target": About(Name, "the column to predict"),
    "predictors": About(Names, "the columns to predict from (default: all others)"),
    "seed": About(Whole, "makes the draw repeatable"),
    "partition_by": About(Name, "a column whose values are released one at a time"),
    "unit_spans_partitions": About(Flag, "the default; --no-unit-spans-partitions says no one does"),
    "exist_ok": About(Flag, "accept an existing ledger with the same terms"),
}
FITTING, READS = " ".join(FIT_OPTIONS), " ".join(["engine", *options.READING_OPTIONS])
TERMS = "epsilon! delta privacy_unit neighbors partition_by unit_spans_partitions"

# What each command does, and what it takes: POSITIONAL, required! and optional.
COMMANDS = {
    "fit": ("Release a table's private PCA.", f"INPUT output overwrite config verbose {FITTING} {READS}"),
    "transform": ("Add scores (NOT private).", f"RELEASE INPUT output! overwrite on_invalid {READS}"),
    "plan": ("Forecast a fit.", f"rows! width releases like angle config verbose json {FITTING}"),
    "merge": ("Pool releases into one, at no cost.", "PARTS output! overwrite title disjoint force verbose"),
    "report": ("Write a release as one HTML page.", "RELEASE output! overwrite"),
    "compare": ("Show what changed in the second release, at no cost.", "PARTS fail_on_change json"),
    "regress": ("Solve a linear model from a release, at no cost.", "RELEASE target! predictors k json"),
    "sample": ("Draw synthetic rows from a release, at no cost.", "RELEASE rows! output! overwrite seed"),
    "ledger": ("Keep the total that is spent on a dataset.", ""),
    "ledger init": ("Start a ledger with a total budget.", f"LEDGER {TERMS} exist_ok"),
    "ledger show": ("Show what is spent.", "LEDGER json"),
}
# The options by which `regress` and `transform` mean something else than `fit` and `plan` do.
OTHER_HELP = {"k": "use only K components of the predictors", "on_invalid": "by default, as in the fit"}
# Flags that may be repeated, each time for one key. They add to a job file's table of the same name.
REPEATED = {"categories": "COLUMN[=LABEL,...]", "missing_values": "[COLUMN=]N,...", "reader_options": "KEY=X"}
PLACEHOLDERS = {Whole: "N", Number: "X", Name: "COLUMN", Names: "NAME,...", Path: "PATH"}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. Success returns, since even `sys.exit(0)` fails a Databricks wheel task."""
    with _terminal():
        try:
            given = parse(sys.argv[1:] if argv is None else argv)
            from dppca_spark.commands import execute  # It takes a second to load, which --help is spared.

            return execute(given, lambda text: shown(text, "\n"))
        except DPPCAError as error:
            log.error("Error: %s", error)
            status = error.exit_status
        except (MemoryError, KeyboardInterrupt) as error:
            log.error("Error: Out of memory." if isinstance(error, MemoryError) else "Interrupted.")
            status = 1
    sys.exit(status)


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """What was given, by flags or else by the job file. What was not given is absent."""
    parsed, unknown = _parser("--help-all" in argv).parse_known_args(argv)
    texts = {name: text for name, text in vars(parsed).items() if text is not None}
    job = _job(texts["config"]) if "config" in texts else {}
    given = job | {name: _value(name, text, job.get(name)) for name, text in texts.items()}
    strays = [key for key in job if key not in JOB_KEYS]
    problems = [f'The job file has an unknown key "{key}".{suggestion(key, JOB_KEYS)}' for key in strays]
    known = [flag(name.rstrip("!")) for name in COMMANDS[given["command"]][1].split()]
    for word in [word.partition("=")[0] for word in unknown if word.startswith("-")] or unknown[:1]:
        problems.append(f'{given["command"]} does not take "{word}".{suggestion(word, known)}')
    if given["command"] == "fit":
        if "input" not in given:
            problems.append("fit needs an INPUT, on the command line or as input in the job file.")
        try:
            given["options"] = Job.of({name: given.get(name) for name in JOB_KEYS})
        except OptionError as error:
            problems.append(str(error))
    options.refuse(problems)
    return given


def flag(name: str) -> str:
    return {"k": "-k", "reader_options": "--reader-option"}.get(name, "--" + name.replace("_", "-"))


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=28)
        super().__init__(allow_abbrev=False, formatter_class=layout, **settings)

    def error(self, message: str) -> NoReturn:
        message = message.replace("expected one argument", "needs a value, after = if it starts with -")
        raise OptionError(f"{message}. See {self.prog} --help.")


def _parser(full_help: bool) -> argparse.ArgumentParser:
    top = _Parser(prog="dppca-spark", description="Differentially private PCA.", epilog=EXAMPLE)
    top.add_argument("--version", action="version", version=__version__)
    parents = {"": top.add_subparsers(metavar="COMMAND", required=True)}
    for command, (text, takes) in COMMANDS.items():
        parent, _, last = command.rpartition(" ")
        parser = parents[parent].add_parser(last, help=text, description=text)
        parser.set_defaults(command=command)
        if not takes:
            parents[command] = parser.add_subparsers(metavar="ACTION", required=True)
        groups: dict[str, Any] = {"": parser}
        long = FITTING in takes  # Its help has headings, and leaves out the less common options.
        if long:
            parser.add_argument("--help-all", action="help", help="show every option")
            needs = "INPUT" if command == "fit" else "--rows N --width N"
            parser.usage, parser.epilog = f"%(prog)s {needs} --epsilon X [options]", EXAMPLE
        for word in takes.split():
            about = FLAGS[name := word.rstrip("!").lower()]
            heading = about.heading if long else ""
            if heading not in groups:
                groups[heading] = parser.add_argument_group(heading)
            text = about.help + (f" (default: {about.default})" if about.default else "")
            text = text if long else OTHER_HELP.get(name, text)
            hidden = heading in (options.OTHER, READING) and not full_help
            _add(groups[heading], word, about, argparse.SUPPRESS if hidden else text, command)
    return top


def _add(group: Any, word: str, about: About, text: str, command: str) -> None:
    name, kind = word.rstrip("!").lower(), about.kind
    if word.isupper():
        many = {"parts": 2 if command == "compare" else "+", "input": "?" if command == "fit" else None}
        group.add_argument(name, metavar=word.replace("PARTS", "RELEASE"), nargs=many.get(name), help=text)
    elif kind is Flag:
        switch = partial(group.add_argument, dest=name, default=None)
        switch(flag(name), action="store_true", help=text)
        switch(flag(f"no_{name}"), action="store_false", help=argparse.SUPPRESS)  # It undoes a job file's.
    else:
        spellings = {"output": ["-o", "--output"], "k": ["-k", "--k"]}.get(name, [flag(name)])
        shape = "|".join(about.choices) or REPEATED.get(name) or PLACEHOLDERS.get(kind)
        action, required = "append" if name in REPEATED else "store", word.endswith("!")
        group.add_argument(*spellings, dest=name, action=action, required=required, metavar=shape, help=text)


def _value(name: str, text: Any, in_job: Any) -> Any:
    """A flag's text as Python would give it. Text that does not parse stays text, to be refused with all else."""
    kind = FLAGS[name].kind if name in FLAGS else None
    if kind in (Whole, Number):
        return _number(text)
    if kind in (Names, options.Labels, options.Header):
        return _list(text)
    if kind in (options.Scale, options.Shares):
        # The number follows the last "=", as a label's column is itself named column=label.
        pairs = [item.rpartition("=") for item in _list(text)]
        if "=" not in text:
            return [_number(number) for _, _, number in pairs]
        named = {key.strip(): _number(number) for key, _, number in pairs}
        return named if len(named) == len(pairs) else text
    return _table(name, text, in_job) if name in REPEATED else text


def _table(name: str, texts: list[str], in_job: Any) -> Any:
    """The value of a repeated flag."""
    if name == "missing_values" and not any("=" in text for text in texts):
        return [_number(code) for text in texts for code in _list(text)]
    entries: list[tuple[str, Any]] = []
    for key, equals, rest in (text.partition("=") for text in texts):
        if name == "categories":
            entries += [(key.strip(), _list(rest))] if equals else [(column, None) for column in _list(key)]
        elif equals:
            entries.append((key, rest if name == "reader_options" else list(map(_number, _list(rest)))))
        else:
            raise OptionError(f"Each `{name}` here needs a name and a value, with = between.")
    if name != "reader_options" and len(dict(entries)) < len(entries):
        raise OptionError(f"`{name}` names a column twice. List its values once, with commas between.")
    if name == "categories" and isinstance(in_job, list):
        in_job = dict.fromkeys(map(str, in_job))
    return (in_job if isinstance(in_job, dict) else {}) | dict(entries)


def _number(text: str) -> Any:
    """A whole number may be written as 1e6."""
    with suppress(ValueError):
        whole = float(text).is_integer() and abs(float(text)) <= options.MOST
        return int(Decimal(text)) if whole else float(text)
    return text


def _list(text: str) -> list[str]:
    """Comma-separated. An item that holds a comma or a line break goes in double quotes."""
    with suppress(csv.Error):
        return [item.strip() for item in next(csv.reader([text], skipinitialspace=True), [])]
    return [text]


def _job(path: str) -> dict[str, Any]:
    data = files.read_bytes(path, MAX_JOB_BYTES)
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if re.search(r"(\.[^.,=\n]+){100}", text):  # The parser's time grows as the square of a dotted key.
            raise RecursionError
        return tomllib.loads(text)
    except (RecursionError, ValueError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f'The job file "{path}" is not valid TOML in UTF-8: {cause}.') from None


def _as_flag(name: str, value: Any) -> str | None:
    """An option as it is typed here."""
    name = "rows" if name == "n" else name  # As `sample_rows` calls it.
    if name not in FLAGS or name in ("input", "release", "parts"):
        return None
    if value is ... or value is None or isinstance(value, bool):
        return f"no {flag(name)}" if value is None else flag(f"no_{name}" if value is False else name)
    if isinstance(value, dict):
        texts = [key if one is None else f"{key}={_joined(one)}" for key, one in value.items()]
        value = texts if name in REPEATED else [",".join(texts)]
    else:
        value = [_joined(value)]
    return " ".join(flag(name) + ("=" if text.startswith("-") else " ") + shlex.quote(text) for text in value)


def _joined(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def shown(text: str, between: str = "\n  ") -> str:
    """Text for the terminal: options as flags, and no control character. A message's further lines are indented."""
    return between.join(map(printable, options.reword(text, _as_flag).split("\n")))


class _Lines(logging.StreamHandler):
    def format(self, record: logging.LogRecord) -> str:
        return shown(record.getMessage())


@contextmanager
def _terminal() -> Iterator[None]:
    """Progress and warnings go to standard error as plain lines, and SIGTERM unwinds as Ctrl-C does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with ExitStack() as undo, warnings.catch_warnings():
        # With a handler on the root, py4j's stack trace of an interrupted call goes nowhere.
        for logger, handler in ((log, _Lines()), (logging.getLogger(), logging.NullHandler())):
            logger.addHandler(handler)
            undo.callback(logger.removeHandler, handler)
        undo.callback(log.setLevel, log.level)
        undo.callback(setattr, log, "propagate", log.propagate)
        log.setLevel(logging.INFO)
        log.propagate = False
        warnings.simplefilter("always", DPPCAWarning)
        warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            undo.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield
