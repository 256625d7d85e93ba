"""The tables `calls`, `turns` and `tools`, in DuckDB. Rows go through a temporary file, and never all into memory."""

import gzip
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from turnlog.core.errors import ConfigError, UsageError
from turnlog.core.log.values import Json

try:
    import duckdb
except ImportError:
    raise ConfigError("--sql and --parquet need an extra: pip install 'turnlog[stats]'.") from None

_COLUMNS = {
    "log": "VARCHAR",
    "started_at": "TIMESTAMP",
    "model": "VARCHAR",
    "metadata": "JSON",
    "seconds": "DOUBLE",
    "outcome": "VARCHAR",
    "error": "VARCHAR",
    "drops": "BIGINT",
    "outage_seconds": "DOUBLE",
    "silent_seconds": "DOUBLE",
    "longest_silence": "DOUBLE",
    "silence_start": "DOUBLE",
    "silence_stage": "VARCHAR",
    "silence_cause": "VARCHAR",
    "silence_ended": "VARCHAR",
    "input_tokens": "BIGINT",
    "output_tokens": "BIGINT",
    "cost": "DOUBLE",
    "cost_is_whole": "BOOLEAN",
    "turns": "STRUCT(id TEXT, kind TEXT, start DOUBLE, status TEXT, latency DOUBLE, silence DOUBLE, error TEXT)[]",
    "tools": "STRUCT(id TEXT, name TEXT, start DOUBLE, status TEXT, seconds DOUBLE)[]",
}
_TABLES = {
    "calls": "SELECT * EXCLUDE (turns, tools), len(turns) AS turns, len(tools) AS tools FROM summaries",
    "turns": "SELECT log, unnest(turns, recursive := true) FROM summaries",
    "tools": "SELECT log, unnest(tools, recursive := true) FROM summaries",
}
_PAGE_ROWS = 1000


class Tables:
    """Add every call, and then ask."""

    def __init__(self, stack: ExitStack, query: str | None) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="turnlog-stats-")))
        self._rows = stack.enter_context(gzip.GzipFile(self._folder / "summaries.jsonl.gz", "wb", compresslevel=1))
        self._database: duckdb.DuckDBPyConnection | None = None
        if query is not None:  # before the logs are read, which may take minutes
            with _explained("The query failed"), duckdb.connect() as parser:
                if not parser.extract_statements(query):
                    raise UsageError("--sql needs a query, such as 'SELECT * FROM calls LIMIT 5'.")

    def add(self, row: Json) -> None:
        self._rows.write(msgspec.json.encode(row) + b"\n")

    def write_parquet(self, folder: Path) -> None:
        """Each file is its owner's alone, as a log is, and takes an earlier one's place only when it is whole."""
        with _explained(f"Cannot write to {folder}"), tempfile.TemporaryDirectory(dir=folder, prefix=".") as drafts:
            for name in _TABLES:
                self._connected().table(name).write_parquet(draft := os.path.abspath(Path(drafts, name)))
                os.chmod(draft, 0o600)
            for name in _TABLES:
                os.replace(Path(drafts, name), folder / f"{name}.parquet")

    def texts(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        """Pages of rows. The first begins with the columns' names."""
        with _explained("The query failed"):
            if (result := self._connected().sql(query)) is not None:
                result.create_view("turnlog_result")
                texts = self._connected().execute("SELECT COLUMNS(*)::VARCHAR FROM turnlog_result")
                yield [tuple(result.columns), *texts.fetchmany(_PAGE_ROWS)]
                yield from iter(lambda: texts.fetchmany(_PAGE_ROWS), [])

    def objects(self, query: str) -> list[Json]:
        with _explained("The query failed"):
            if (result := self._connected().sql(query)) is None:
                return []
            rows = itertools.chain(*result.set_alias("turnlog_row").project("to_json(turnlog_row)").fetchall())
        return [json.loads(row, parse_constant=lambda _: None) for row in rows]

    def _connected(self) -> duckdb.DuckDBPyConnection:
        """Not before the readers have been forked, since DuckDB has threads."""
        if self._database is None:
            self._rows.close()
            settings: Json = {
                "threads": 1,  # more would only buffer more rows, since one gzipped file feeds them all
                "temp_directory": str(self._folder / "spilled"),
                "autoinstall_known_extensions": False,  # nothing is fetched unless the query says INSTALL
                "python_enable_replacements": False,  # or a misspelled table could be one of our variables
            }
            self._database = database = self._stack.enter_context(duckdb.connect(config=settings))
            database.execute("SET enable_progress_bar = false")
            database.read_json(self._rows.name, columns=_COLUMNS, format="newline_delimited").create_view("summaries")
            for name, query in _TABLES.items():
                database.execute(f"CREATE VIEW {name} AS {query}")
        return self._database


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise UsageError(f"{what}: {str(error).partition(chr(10) + chr(10) + 'LINE ')[0]}") from None
    except RuntimeError as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
