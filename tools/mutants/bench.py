"""A copy of the checkout to try mutants on, and all that is known of it so far."""

import compileall
import hashlib
import itertools
import os
import pickle
import shutil
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from tools.mutants import checks
from tools.mutants.checks import Check, Survey, Trial
from tools.mutants.edits import Mutant

T = TypeVar("T")
Outcome = Literal["findings", "exploration", "tests", "survived", "unchanged", "invalid"]

ENOUGH_CALLS = 20  # in fewer, outputs can stay the same by chance
_NOT_COPIED = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "turnlog-*", "uv.lock")


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    how: str


class Bench:
    """Its folder is named for the code in it, so what is saved there is never stale."""

    def __init__(self, checkout: Path, within: Path) -> None:
        within.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=within) as scratch:
            new = Path(scratch, "new")
            shutil.copytree(checkout, new / "checkout", ignore=_NOT_COPIED)
            code = b"".join(path.read_bytes() for path in sorted(new.rglob("*.py")))
            self.folder = within.resolve() / hashlib.sha256(code).hexdigest()[:12]
            if not self.folder.exists():
                _install(new / "checkout", new / "site")
                new.rename(self.folder)
        self.checkout, self.site = self.folder / "checkout", self.folder / "site"

    def remembered(self, key: object, make: Callable[[], T]) -> T:
        file = self.folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.pickle"
        if not file.exists():
            file.with_suffix(".part").write_bytes(pickle.dumps(make()))
            file.with_suffix(".part").rename(file)
        return pickle.loads(file.read_bytes())

    def survey(self, suite: str, runs: int) -> Survey:
        job = (
            (checks.survey_tests, self.checkout, suite) if suite.endswith(".py") else (checks.survey_calls, suite, runs)
        )

        def make() -> Survey:
            if (survey := checks.apart(self.site, *job)) is None:
                raise RuntimeError(f"The process that surveyed {suite} died.")
            return survey

        return self.remembered(job[1:], make)

    def try_out(self, mutant: Mutant, calls: list[Check], tests: Callable[[], list[Check]]) -> Verdict:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            site = Path(shutil.copytree(self.site, Path(scratch, "site"), copy_function=os.link))
            path = site / "turnlog" / mutant.file
            source = path.read_text(encoding="utf-8")
            for link in (path, *path.parent.glob(f"__pycache__/{path.stem}.*")):
                link.unlink()
            path.write_text(mutant.applied_to(source), encoding="utf-8")

            trial = checks.apart(site, checks.try_calls, calls) or Trial("exploration", "the process died")
            if trial.caught_by:
                outcomes: dict[str, Outcome] = {"import": "invalid", "findings": "findings"}
                return Verdict(outcomes.get(trial.caught_by, "exploration"), f"{trial.caught_by} {trial.how}")
            evidence = f"{trial.differed} of {len(calls)} calls differ"
            if chosen := tests():
                tested = checks.apart(site, checks.try_tests, self.checkout, chosen) or Trial(
                    "tests", "the process died"
                )
                if tested.caught_by:
                    return Verdict("tests", f"{tested.how}; {evidence}")
        unchanged = len(calls) >= ENOUGH_CALLS and not trial.differed
        return Verdict("unchanged" if unchanged else "survived", f"{evidence}, {len(chosen)} tests pass")


def _install(checkout: Path, site: Path) -> None:
    folders = tomllib.loads((checkout / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in sorted(folders.items()):
        shutil.copytree(checkout / folder, site / package.replace(".", "/"))
    shutil.copy(Path(__file__).with_name("loopback_only.py"), site / "sitecustomize.py")
    compileall.compile_dir(site, quiet=1)


def reaching(mutant: Mutant, survey: Survey) -> list[Check]:
    """The checks that run the mutant's statement. What runs on import reaches all that run code of its folder."""
    places = [place for line in mutant.statement or () if (place := (mutant.file, line)) in survey.ran]
    if not mutant.statement or (places and not any(survey.ran[place] for place in places)):
        folder = mutant.file.rpartition("/")[0]
        places = [place for place in survey.ran if place[0].startswith(f"{folder}/")]
    names = {name for place in places for name in survey.ran.get(place, ())}
    return [check for name, check in survey.checks.items() if name in names]


def in_turn(lists: list[list[T]]) -> Iterator[T]:
    return (one for row in itertools.zip_longest(*lists) for one in row if one is not None)
