"""The commands for MCP servers."""

from pathlib import Path

import click

from handrail.cli.commands.options import config_option, json_option
from handrail.cli.render.text import CommandError, echo_json


@click.group()
def mcp() -> None:
    """Work with the MCP servers of a configuration."""


@mcp.command()
@json_option
@config_option
def pull(as_json: bool, config: Path) -> None:
    """Save the servers' descriptions of the chosen tools beside the configuration."""
    import asyncio

    from handrail.config import ConfigError
    from handrail.config.sources import catalog_path
    from handrail.executor import mcp_catalog

    try:
        pulled = asyncio.run(mcp_catalog.pull(config))
    except ConfigError as error:
        raise CommandError(str(error)) from None
    if as_json:
        echo_json(pulled)
    else:
        names = ", ".join(name for tools in pulled.values() for name in tools)
        click.echo(f"{catalog_path(config)} now describes {names}. Review it and commit it.")
