"""A pytest plug-in that appends each result to a file as it comes, so that none is lost when time runs out."""

import json

import pytest


def pytest_addoption(parser):
    parser.addoption("--append-results", help="File that gets a line of JSON for each result.")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(ReportLog(config.getoption("append_results")))


class ReportLog:
    def __init__(self, path):
        self._path = path

    def _append(self, **line):
        with open(self._path, "a", encoding="utf-8") as file:  # noqa: PTH123
            file.write(json.dumps(line) + "\n")

    def pytest_collection_finish(self, session):
        self._append(collected=[item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._append(collected=list(ids))

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            failure = report.longreprtext if report.failed else ""
            self._append(test=report.nodeid, outcome=report.outcome, failure=failure, output=report.capstderr)
