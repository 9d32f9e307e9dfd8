"""The command that looks a configuration over before it is deployed."""

import sys
from pathlib import Path
from typing import Any

import click

from handrail.cli.commands.options import (
    config_option,
    fleet_options,
    json_option,
    or_dev_stack,
    read_settings,
)
from handrail.cli.commands.services import public_url_option
from handrail.cli.render.text import echo_json


@click.command(short_help="Validate the configuration and reach the servers it names.")
@click.option("--offline", is_flag=True, help="Reach no server.")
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

    The tools that admins have added or changed in the console count, as they would in a replica.
    No tool is called and no task is changed. The exit code is 1 if there is any problem.
    """
    import logging

    from handrail.cli.check import examine
    from handrail.cli.render.screen import BAD, GOOD, Row, Screen

    if offline and send_test:
        raise click.UsageError("--send-test does not go with --offline")
    fleet = read_settings(**or_dev_stack(settings))
    logging.disable()  # The clients would log what the findings say.
    try:
        findings = examine(config, None if offline else fleet, send_test, public_url)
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
