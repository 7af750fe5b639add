"""What each command does with the values that `cli` has parsed."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from dppca_spark import api, files, run
from dppca_spark.backends import failures, session
from dppca_spark.errors import DPPCAError, InputError, OptionError, RunError
from dppca_spark.ledger.accounts import Ledger
from dppca_spark.options import FIT_OPTIONS, READING_OPTIONS, Options, Reading
from dppca_spark.progress import log
from dppca_spark.release import score, synthetic
from dppca_spark.report.summary import summary
from dppca_spark.result import Release, refuse_own_table
from dppca_spark.tables import outputs

Given = dict[str, Any]


class Changed(DPPCAError):
    """`compare --fail-on-change` found a change. No other failure has this status, so a scheduler can tell."""

    exit_status = 4


def execute(given: Given, shown: Callable[[str], str]) -> None:
    """Run a command. `shown` makes text fit for the terminal."""

    def say(result: Any) -> None:
        _print(json.dumps(result, indent=2) if isinstance(result, dict) else shown(result))

    try:
        if _yarn_attempt():
            session.current()  # YARN fails an application that has not started Spark after 100 s, or at its end.
        with failures.process_failures():
            COMMANDS[given["command"]](given, say)
    finally:
        session.stop_own()


def fit(given: Given, say: Callable[[Any], None]) -> None:
    options: Options = given["options"]
    output, overwrite = _output(given)
    if options.private and not options.release_id and _yarn_attempt() > 1:
        way = "See its log. With `ledger` and `release_id`, a restart gets the release that was paid for."
        raise RunError(f"YARN has restarted this job, and its first attempt may have spent the budget. {way}")
    try:
        files.check_writable(output, overwrite)
    except InputError:
        if not _holds_own_release(output, options):
            raise
    release = run.fit(given["input"], options, given.get("engine"))
    try:
        release.save(output, overwrite)
    except (DPPCAError, MemoryError, KeyboardInterrupt) as error:
        if not options.private:
            raise
        if not _holds_own_release(output, options):
            raise _not_saved(error, release, options) from None
    with suppress(RunError, MemoryError):  # To fail now would only make a scheduler spend the budget again.
        say(summary(release, given.get("verbose", False), warnings=False))
    log.info("The release is in %s", output)


def transform(given: Given, say: Callable[[Any], None]) -> None:
    reading = Reading.of(_only(given, *READING_OPTIONS))
    release, output, overwrite = _release_and_output(given)
    engine = outputs.check_table_output(output, overwrite, given.get("engine"), given["input"])
    scored = score.transform(release, given["input"], given.get("on_invalid"), engine, reading, "lazy")
    outputs.write_table(scored, output, overwrite)
    say(f"The scores are in {output}. They are not private: they are as sensitive as the rows.")


def plan(given: Given, say: Callable[[Any], None]) -> None:
    planned = api.plan(**_only(given, "rows", "width", "releases", "like", "angle", *FIT_OPTIONS))
    say(planned.to_dict() if given.get("json") else planned.summary(given.get("verbose", False)))


def merge(given: Given, say: Callable[[Any], None]) -> None:
    output, overwrite = _output(given)
    files.check_writable(output, overwrite)
    release = api.merge(given["parts"], **_only(given, "title", "disjoint", "force"))
    release.save(output, overwrite)
    say(summary(release, given.get("verbose", False), warnings=False))
    log.info("The release is in %s", output)


def report(given: Given, say: Callable[[Any], None]) -> None:
    from dppca_spark.report.page import render

    release, output, overwrite = _release_and_output(given)
    files.write_whole(output, render(release).encode(), overwrite)
    say(f"The report is in {output}")


def compare(given: Given, say: Callable[[Any], None]) -> None:
    found = api.compare(*given["parts"])
    say(found.to_dict() if given.get("json") else found.describe())
    if given.get("fail_on_change") and found.changed:
        raise Changed("The releases differ.")


def regress(given: Given, say: Callable[[Any], None]) -> None:
    model = Release.load(given["release"]).regress(**_only(given, "target", "k", "predictors"))
    say(model.to_dict() if given.get("json") else model.describe())


def sample(given: Given, say: Callable[[Any], None]) -> None:
    release, output, overwrite = _release_and_output(given)
    if outputs.check_table_output(output, overwrite, None, None) == "spark":
        raise OptionError("sample runs without Spark. Give the path of one CSV or Parquet file.")
    outputs.write_table(synthetic.batches(release, given["rows"], given.get("seed")), output, overwrite)
    say(f"The synthetic rows are in {output}")


def ledger(given: Given, say: Callable[[Any], None]) -> None:
    if given["command"] == "ledger init":
        terms = ("epsilon", "delta", "privacy_unit", "neighbors", "partition_by", "unit_spans_partitions")
        Ledger.init(given["ledger"], **_only(given, *terms, "exist_ok"))
    book = Ledger(given["ledger"])
    say(book.summary() if given.get("json") else book.describe())


COMMANDS = {one.__name__: one for one in (fit, transform, plan, merge, report, compare, regress, sample)}
COMMANDS |= {"ledger init": ledger, "ledger show": ledger}


def _only(given: Given, *names: str) -> Given:
    return {name: given[name] for name in names if name in given}


def _output(given: Given) -> tuple[str, bool]:
    """The output and whether to overwrite it. It may not be, hold, or lie in anything that the command reads."""
    output = given.get("output", "release.json")
    place = files.canonical(output)
    named = _only(given, "input", "release", "config", "items", "start_from", "align_to", "ledger")
    inputs = [path for path in (*named.values(), *given.get("parts", ())) if isinstance(path, str)]
    inputs += [f"{given['ledger']}.releases"] if "ledger" in given else []
    for other in map(files.canonical, inputs):
        # A glob's * stays within a folder, so the two are compared folder by folder.
        pairs = zip(place.split("/")[:-1], other.split("/")[:-1], strict=False)
        alike = all(name == pattern or fnmatchcase(name, pattern) for name, pattern in pairs)
        if alike and (place.count("/") >= other.count("/") or files.names_in(output) is not None):
            raise OptionError(f'"{output}" would change an input or the ledger. Choose another `output`.')
    return output, given.get("overwrite", False)


def _release_and_output(given: Given) -> tuple[Release, str, bool]:
    """The release's table is never replaced. An input of that name is taken to be it, and is kept as an input."""
    release, (output, overwrite) = Release.load(given["release"]), _output(given)
    if overwrite and os.path.basename(given.get("input", "").rstrip("/")) != release.provenance["source"]:
        refuse_own_table(release, output)
    return release, output, overwrite


def _holds_own_release(output: str, options: Options) -> bool:
    """Whether an earlier or parallel run of this release ID has written the output already."""
    if options.ledger and options.release_id:
        with suppress(InputError):
            provenance = Release.load(output).provenance
            return provenance["release_id"] == options.release_id and Ledger(options.ledger).holds(provenance)
    return False


def _not_saved(error: BaseException, release: Release, options: Options) -> DPPCAError:
    """Keep a paid release in two places, as a job's disk may go with its cluster while its log stays."""
    said = [str(error) if isinstance(error, DPPCAError) else f"Writing stopped ({type(error).__name__})."]
    with suppress(OSError, MemoryError):
        with tempfile.NamedTemporaryFile(prefix="dppca-release-", suffix=".json", delete=False) as file:
            file.write(release.to_bytes())
        said.append(f'The release is paid for, so it was saved as "{file.name}".')
    with suppress(RunError, MemoryError):
        _print(json.dumps(release.to_dict()))
        said.append("It was printed on standard output.")
    if options.ledger:
        retry = "with the same `release_id` is free" if options.release_id else "would be charged again"
        said.append(f"The ledger's charge stands, and a retry {retry}.")
    # Without a ledger a retry would spend again unseen, so the status tells a scheduler not to.
    return (InputError if isinstance(error, InputError) and not options.ledger else RunError)(" ".join(said))


def _yarn_attempt() -> int:
    """Which attempt of a YARN application this driver is, counted from 1. Elsewhere it is 0."""
    container = re.fullmatch(r"container_.*_(\d+)_\d+", os.environ.get("CONTAINER_ID", ""))
    return int(container[1]) if container and "PYSPARK_GATEWAY_PORT" in os.environ else 0


def _print(text: str) -> None:
    """A reader that has left, as `head` does, is no error."""
    try:
        print(text, flush=True)
    except OSError as error:
        # Or Python would fail again, as it flushes at exit.
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise RunError(f"Cannot write to standard output: {error.strerror}.") from None
