"""Provides a tool that tells the time by the fleet's clock."""

from zoneinfo import ZoneInfo

import handrail


@handrail.tool(level="read")
async def current_time(ctx: handrail.Context, zone: str = "UTC") -> dict[str, str]:
    """The date and time now.

    Args:
        zone: A time zone such as Asia/Shanghai or Europe/Berlin.
    """
    try:
        now = ctx.now().astimezone(ZoneInfo(zone))
    except (KeyError, ValueError, OSError):
        raise handrail.ToolError(f"{zone!r} is not a time zone such as Asia/Shanghai") from None
    return {"time": now.isoformat(timespec="seconds"), "weekday": f"{now:%A}"}
