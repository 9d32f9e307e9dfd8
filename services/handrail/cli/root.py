"""Defines the `handrail` command, which groups all the others."""

import click

from handrail.cli.commands import admin, check, interventions, local, mcp, services, tasks, testing

SECTIONS: dict[str, tuple[click.Command, ...]] = {
    "Get started": local.COMMANDS,
    "Test": testing.COMMANDS,
    "Tasks": tasks.COMMANDS,
    "Interventions": interventions.COMMANDS,
    "Operate": admin.COMMANDS,
    "Deploy": (check.check, mcp.mcp, *services.COMMANDS),
}


class _RootGroup(click.Group):
    """Lists its commands under headings, and reports an incompatible library in one line."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except RuntimeError as error:
            # This is caught for all commands, because importing the AMQP client can raise it.
            # The class is imported late, because its module would slow down `--help`.
            from handrail.util.errors import IncompatibleLibrary

            if isinstance(error, IncompatibleLibrary):
                raise click.ClickException(str(error)) from None
            raise

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{c.name:{width}}", c.get_short_help_str(80)) for c in commands]
                )


@click.group(
    cls=_RootGroup,
    commands=[command for commands in SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="handrail")
def main() -> None:
    """Run LLM agents with durable steps, safe side effects and people in the loop."""
