"""A pytest plugin for CI, where a skip hides a missing install: only a missing GPU excuses one."""

import pytest


def fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "GPU" not in reason:
            report.outcome = "failed"
            report.longrepr = f"{reason}\nIn CI, only a missing GPU is a reason to skip."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
