"""A pytest plugin that prints each failure when it happens, as the run may never reach its end."""

from __future__ import annotations

import pytest


class _Printer:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def _print(self, text: str) -> None:
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(text)
            terminal.flush()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._print(report.longreprtext)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._print(f"ERROR in collecting {report.nodeid}\n{report.longreprtext}")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Printer(config))
