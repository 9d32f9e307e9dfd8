"""The command that checks a configuration before it is deployed."""

import sys
from pathlib import Path
from typing import Any

import click

from handrail.cli.commands.options import (
    config_option,
    fleet_options,
    json_option,
    read_settings,
    with_dev_defaults,
)
from handrail.cli.commands.services import public_url_option
from handrail.cli.render.text import echo_json


@click.command(short_help="Validate the configuration and reach the servers it names.")
@click.option("--offline", is_flag=True, help="Do not connect to any server.")
@click.option("--send-test", is_flag=True, help="Send a test card through every channel.")
@public_url_option
@json_option
@config_option
@fleet_options
def check(
    offline: bool,
    send_test: bool,
    public_url: str | None,
    as_json: bool,
    config: Path,
    **settings: Any,
) -> None:
    """Validate the configuration, reach its servers, and find live tasks that it would strand.

    Tools that admins have added or changed in the console are checked too.
    No tool is called and no task is changed. The exit code is 1 if there is any problem.
    """
    import logging

    from handrail.cli.check.runner import run_checks
    from handrail.cli.render.screen import BAD, GOOD, Row, Screen

    if offline and send_test:
        raise click.UsageError("--send-test cannot be used with --offline")
    fleet = read_settings(**with_dev_defaults(settings))
    logging.disable()  # Otherwise the clients would log each failure that the findings report.
    try:
        findings = run_checks(config, None if offline else fleet, send_test, public_url)
    finally:
        logging.disable(logging.NOTSET)
    problems = sum(not finding.ok for finding in findings)
    if as_json:
        echo_json({"ok": not problems, "findings": [finding._asdict() for finding in findings]})
    else:
        screen = Screen()
        for ok, subject, detail in findings:
            label, colour = ("ok", GOOD) if ok else ("problem", BAD)
            screen.rows([Row(label, f"{subject}: {detail}", colour)])
        screen.say(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'}.", "bold")
    sys.exit(1 if problems else 0)
