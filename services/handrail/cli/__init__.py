"""The `handrail` command. Its modules import what is slow only when a command runs."""

import click

from handrail.cli import services


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="handrail")
def main() -> None:
    """Run LLM agents with durable steps, safe side effects and people in the loop."""


for command in services.COMMANDS:
    main.add_command(command)
